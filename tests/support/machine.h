#pragma once

#include "tests/support/on_mock.h"

namespace cqpoll::test {

// An OnMock as a local variable, for a test that describes its own machine or needs several machines in turn.
struct Machine final : OnMock {
  explicit Machine(const std::string& text, std::optional<std::uint64_t> chaos_seed = {})
      : OnMock({.machine = text, .chaos_seed = chaos_seed}) {}
  void TestBody() override {}
  using OnMock::fabric;
};

inline bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

}  // namespace cqpoll::test
