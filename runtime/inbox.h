#pragma once

#include <atomic>
#include <cstdint>

#include "cqpoll/poller.h"

namespace cqpoll::detail {

// A poller's task queue, its running-state gate and its "asleep" flag, all in one word: the low bits of the list's
// head. A push checks the gate, enqueues and learns whether to wake the poller in a single compare-and-swap, so no
// task can slip in between a check and the queue, and no wake-up can be lost between the queue and the sleep.
class Inbox {
 public:
  enum class Push : std::uint8_t { refused, queued, queued_for_sleeper };
  enum class Admit : std::uint8_t { while_running, until_stopped };

  // Any thread.
  Push push(Task& task, Admit admit) noexcept {
    const std::uintptr_t closed = admit == Admit::while_running ? kStopping : kStopped;
    for (std::uintptr_t word = word_.load(); (word & closed) == 0;) {
      task.next_ = head_of(word);
      if (word_.compare_exchange_weak(word, reinterpret_cast<std::uintptr_t>(&task) | (word & kStopping))) {
        return (word & kAsleep) != 0 ? Push::queued_for_sleeper : Push::queued;
      }
    }
    return Push::refused;
  }

  // Any thread. Returns whether the poller must be woken.
  bool begin_stop() noexcept { return (word_.fetch_or(kStopping) & (kAsleep | kStopping)) == kAsleep; }

  // Any thread. Stopped at once, with whatever is queued left there. Returns whether the poller must be woken.
  bool abandon() noexcept { return (word_.fetch_or(kStopping | kStopped) & kAsleep) != 0; }

  RunState state() const noexcept {
    const std::uintptr_t word = word_.load();
    if ((word & kStopping) == 0) return RunState::running;
    return (word & kStopped) != 0 ? RunState::stopped : RunState::stopping;
  }

  // The rest is for the poller alone.

  // Running, with nothing to do.
  bool is_quiet() const noexcept { return oldest_ == nullptr && word_.load() == 0; }

  // Null when the tasks that collect() last found are used up.
  Task* pop() noexcept {
    Task* task = oldest_;
    if (task != nullptr) oldest_ = task->next_;
    return task;
  }

  // Takes over what has been pushed, once the tasks taken before are used up. Returns whether there is any to pop.
  bool collect() noexcept {
    if (oldest_ != nullptr) return true;
    for (Task* task = head_of(word_.fetch_and(kFlags)); task != nullptr;) {
      Task* earlier = task->next_;
      task->next_ = oldest_;
      oldest_ = task;
      task = earlier;
    }
    return oldest_ != nullptr;
  }

  // Both fail if a task waits.
  bool try_fall_asleep() noexcept { return oldest_ == nullptr && try_change(0, kAsleep); }
  bool try_finish_stop() noexcept { return oldest_ == nullptr && try_change(kStopping, kStopping | kStopped); }

  void wake_up() noexcept { word_.fetch_and(~kAsleep); }

 private:
  static constexpr std::uintptr_t kStopping = 1;
  static constexpr std::uintptr_t kStopped = 2;
  static constexpr std::uintptr_t kAsleep = 4;
  static constexpr std::uintptr_t kFlags = kStopping | kStopped | kAsleep;
  static_assert(alignof(Task) > kFlags);

  static Task* head_of(std::uintptr_t word) noexcept { return reinterpret_cast<Task*>(word & ~kFlags); }
  bool try_change(std::uintptr_t from, std::uintptr_t to) noexcept { return word_.compare_exchange_strong(from, to); }

  alignas(64) std::atomic<std::uintptr_t> word_{0};
  alignas(64) Task* oldest_ = nullptr;
};

}  // namespace cqpoll::detail
