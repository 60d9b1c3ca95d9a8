#pragma once

#include <gtest/gtest.h>

#include "cqpoll/mock.h"

namespace cqpoll::mock {

// A GoogleTest fixture with a private, strict fabric for each test. When the members of your own fixture have been
// destroyed, it fails the test for each misuse that the test did not take, and each fault that never fired.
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
