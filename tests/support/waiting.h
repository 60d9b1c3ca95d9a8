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

// Only guards against a hang: no passing test waits this long.
inline constexpr std::chrono::seconds kPatience{30};

// Hands values from callbacks to the test, or back.
template <class T>
class Mailbox {
 public:
  void put(T value) {
    const std::lock_guard lock(mutex_);
    values_.push_back(std::move(value));
    changed_.notify_all();
  }

  // Ends the process if nothing comes, as other threads are then in no state to be unwound.
  T take() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kPatience, [this] { return !values_.empty(); })) {
      std::fputs("a test waited in vain for something to happen\n", stderr);
      std::abort();
    }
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

// The Error that `action` throws, or none.
template <class Action>
Error error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return {};
}

inline testing::AssertionResult says(const Error& error, std::error_code code, std::string_view words) {
  if (error.code() == code && std::string_view(error.what()).find(words) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the error is [" << error.code().message() << "] " << error.what();
}

}  // namespace cqpoll::test
