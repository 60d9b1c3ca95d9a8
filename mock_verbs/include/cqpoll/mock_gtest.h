#pragma once

#include <gtest/gtest.h>

#include "cqpoll/mock.h"

namespace cqpoll::mock {

// A GoogleTest fixture that gives each test a private, strict fabric. Its destructor runs after the members of your own
// fixture have been destroyed. It then fails the test for each misuse that the test did not collect with
// take_misuses(), and for each fault that never fired.
class MockTest : public testing::Test {
 protected:
  explicit MockTest(const FabricOptions& options = {}) : fabric(options) {}

  ~MockTest() override {
    for (const std::string& misuse : fabric.take_misuses()) ADD_FAILURE() << misuse;
    for (const std::string& spec : fabric.unfired_faults()) ADD_FAILURE() << "the fault " << spec << " never fired";
  }

  TestFabric fabric;
};

}  // namespace cqpoll::mock
