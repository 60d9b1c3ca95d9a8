#pragma once

#include <cqpoll/mock_gtest.h>

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <string>
#include <system_error>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {

inline testing::AssertionResult mentions(const std::string& text, std::initializer_list<const char*> words) {
  const auto is_there = [&](const char* word) { return text.find(word) != std::string::npos; };
  return testing::AssertionResult(std::all_of(words.begin(), words.end(), is_there)) << "it says: " << text;
}

// The words of the std::system_error that `action` throws.
template <class Action>
std::string refusal_of(Action action) {
  try {
    action();
  } catch (const std::system_error& error) {
    return error.what();
  }
  return "nothing was refused";
}

// VerbsTest on a private fabric.
struct Instrumented : mock::MockTest {
  explicit Instrumented(const mock::FabricOptions& options = {}) : MockTest(options) {
    source.store(pattern(source.size()));
  }

  // Whether strict mode has reported one misuse since the last call, in a sentence with these words.
  testing::AssertionResult diagnosed(std::initializer_list<const char*> words) {
    const std::vector<std::string> sentences = fabric.take_misuses();
    if (sentences.size() != 1) return testing::AssertionFailure() << "it says: " << testing::PrintToString(sentences);
    return mentions(sentences[0], words);
  }

  Send write(std::uint64_t id = 0) const { return {IBV_WR_RDMA_WRITE, id, {source.sge(0, 64)}, sink.remote()}; }
  // Waits for the last byte of write(), which is placed last.
  bool has_arrived(std::chrono::milliseconds wait = kDeadline) const {
    return eventually([this] { return std::atomic_ref(sink.data()[63]).load() != 0; }, wait);
  }

  Device device;
  Buffer& source = device.add_buffer(4096);
  Buffer& sink = device.add_buffer(4096);
};

}  // namespace cqpoll::test
