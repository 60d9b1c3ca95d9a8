#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "cqpoll/poller.h"
#include "runtime/processor.h"

namespace cqpoll::detail {

// A poller's task queue, its run state and its "asleep" flag, all in one word: the flags are the low bits of the
// pointer to the newest task. A push checks the run state, enqueues the task and learns whether to wake the poller in a
// single compare-and-swap. So no task can be queued after the stop that should have refused it, and no wake-up can be
// lost between the poller's last look at the queue and its sleep.
class Inbox {
 public:
  enum class Push : std::uint8_t { refused, queued, queued_for_sleeper };
  enum class Admit : std::uint8_t { while_running, until_stopped };

  // Any thread. A push clears the "asleep" flag, so only one caller is told to wake the poller.
  Push push(Task& task, Admit admit) noexcept {
    const std::uintptr_t closed = admit == Admit::while_running ? kStopping : kStopped;
    std::uintptr_t word = word_.load();
    while ((word & closed) == 0) {
      task.next_ = head_of(word);
      if (word_.compare_exchange_weak(word, reinterpret_cast<std::uintptr_t>(&task) | (word & kStopping))) {
        return (word & kAsleep) != 0 ? Push::queued_for_sleeper : Push::queued;
      }
    }
    return Push::refused;
  }

  // Any thread. Returns whether the poller must be woken.
  bool begin_stop() noexcept { return (word_.fetch_or(kStopping) & (kAsleep | kStopping)) == kAsleep; }

  // Any thread. Goes straight to the stopped state, and leaves queued tasks where they are. Returns whether the poller
  // must be woken.
  bool abandon() noexcept { return (word_.fetch_or(kStopping | kStopped) & kAsleep) != 0; }

  RunState state() const noexcept {
    const std::uintptr_t word = word_.load();
    if ((word & kStopping) == 0) return RunState::running;
    return (word & kStopped) != 0 ? RunState::stopped : RunState::stopping;
  }

  // Only the poller may call the remaining functions.

  // Whether the poller is running and awake, and has no task to run.
  bool is_idle() const noexcept { return word_.load() == 0 && oldest_ == nullptr; }

  // Returns the oldest task that collect() has taken, or null if no such task is left.
  Task* pop() noexcept {
    Task* task = oldest_;
    if (task != nullptr) oldest_ = task->next_;
    return task;
  }

  // Takes the pushed tasks and puts them oldest first, unless tasks from the previous call are still left. Returns
  // whether pop() has a task to return.
  bool collect() noexcept {
    if (oldest_ != nullptr) return true;
    Task* task = head_of(word_.fetch_and(kFlags));
    while (task != nullptr) {
      Task* earlier = task->next_;
      task->next_ = oldest_;
      oldest_ = task;
      task = earlier;
    }
    return oldest_ != nullptr;
  }

  // For an abandoned inbox. Runs the queued tasks that are `wanted`, in order, and leaves the others queued.
  template <class Predicate>
  void run_only(Predicate wanted) noexcept {
    Task* left = nullptr;
    while (collect()) {
      Task* task = pop();
      if (wanted(*task)) {
        task->run();
      } else {
        task->next_ = std::exchange(left, task);
      }
    }
    oldest_ = left;
  }

  // Both return false if a task is waiting to run.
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

  alignas(kFalseSharingBytes) std::atomic<std::uintptr_t> word_{0};
  alignas(kFalseSharingBytes) Task* oldest_ = nullptr;
};

}  // namespace cqpoll::detail
