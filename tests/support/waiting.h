#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#include "cqpoll/poller_group.h"

namespace cqpoll::test {

// This deadline only guards against a hang: no passing test waits this long.
inline constexpr std::chrono::seconds kPatience{30};

inline bool is_exhaustive() { return std::getenv("CQPOLL_EXHAUSTIVE") != nullptr; }

// A test that hangs cannot be unwound, because other threads still use its objects. So the process ends.
[[noreturn]] inline void abort_hung_test() {
  const testing::TestInfo* test = testing::UnitTest::GetInstance()->current_test_info();
  const std::string name = test != nullptr ? std::string(test->test_suite_name()) + "." + test->name() : "a test";
  std::fflush(stdout);  // GoogleTest prints failures there, and an earlier failure may explain the hang
  std::fprintf(stderr, "%s hangs: what it waits for did not happen before the deadline\n", name.c_str());
  std::abort();
}

// Hands values from callbacks to the test, or back.
template <class T>
class Mailbox {
 public:
  void put(T value) {
    const std::lock_guard lock(mutex_);
    values_.push_back(std::move(value));
    changed_.notify_all();
  }

  // Waits for the next value. Aborts the process if no value comes within kPatience.
  T take() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kPatience, [this] { return !values_.empty(); })) abort_hung_test();
    T value = std::move(values_.front());
    values_.pop_front();
    return value;
  }

  bool empty() const {
    const std::lock_guard lock(mutex_);
    return values_.empty();
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> values_;
};

// Each raise() lets one wait() return.
class Signal {
 public:
  void raise() { box_.put(true); }
  void wait() { box_.take(); }
  bool is_raised() const { return !box_.empty(); }

 private:
  Mailbox<bool> box_;
};

// Keeps a poller inside a callback, from construction until release().
class Blockade {
 public:
  explicit Blockade(const PollerHandle& poller) {
    poller.post([state = state_] {
      state->entered.raise();
      state->released.wait();
    });
    state_->entered.wait();
  }
  ~Blockade() { release(); }
  void release() { state_->released.raise(); }

 private:
  struct State {
    Signal entered;
    Signal released;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Polls `condition`. Returns false if the condition is still false after kPatience.
template <class Condition>
bool comes_true(Condition condition) {
  for (const auto deadline = std::chrono::steady_clock::now() + kPatience; !condition();) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

enum class Waiting { polling, event, adaptive };

inline PollerGroupOptions group_options(Waiting waiting) {
  PollerGroupOptions options;
  options.poller.use_polling = waiting == Waiting::polling;
  options.poller.stuck_timeout = kPatience;
  options.spin_for = std::chrono::microseconds(waiting == Waiting::event ? 0 : 50);
  options.yield = true;  // tests have more threads than a small machine has CPUs
  return options;
}

inline std::string name_of_mode(const testing::TestParamInfo<Waiting>& info) {
  return info.param == Waiting::polling ? "Polling" : info.param == Waiting::event ? "Event" : "Adaptive";
}

#define IN_EVERY_WAITING_MODE(suite)                                                                          \
  INSTANTIATE_TEST_SUITE_P(Mode, suite, testing::Values(Waiting::polling, Waiting::event, Waiting::adaptive), \
                           name_of_mode)

// Returns the Error that `action` throws, or an empty Error if `action` returns.
template <class Action>
Error error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return {};
}

// Succeeds if `error` has the given code and its text contains `words`.
inline testing::AssertionResult says(const Error& error, std::error_code code, std::string_view words) {
  if (error.code() == code && std::string_view(error.what()).find(words) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the error is [" << error.code().message() << "] " << error.what();
}

}  // namespace cqpoll::test
