#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>

#include "cqpoll/poller.h"
#include "runtime/counter.h"

namespace cqpoll::detail {

// A poller's statistics. Only the thread that drives the poller may call these functions, unless a comment says
// otherwise.
class PollerCounters {
 public:
  void note_batch(std::size_t completions) noexcept {
    completions_.add(completions);
    batches_[std::min<std::size_t>(std::bit_width(completions - 1), batches_.size() - 1)].add(1);
  }
  void note_sleep() noexcept { sleeps_.add(1); }

  // The next four functions measure time, and are called only for a poller that has a thread of its own. The clock is
  // read once in kTurnsPerReading turns, and around each sleep.
  void start_timing() noexcept { last_reading_ = Clock::now(); }
  void note_turn(bool was_idle) noexcept {
    idle_turns_ += was_idle ? 1 : 0;
    if (++turns_ == kTurnsPerReading) [[unlikely]] {
      account_time();
    }
  }
  void begin_sleep() noexcept;
  void end_sleep() noexcept;

  // Any thread.
  void note_stall() noexcept { ++stalls_; }
  PollerStats read() const noexcept;

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::uint32_t kTurnsPerReading = 128;

  [[gnu::noinline]] void account_time() noexcept;

  std::uint32_t turns_ = 0;
  std::uint32_t idle_turns_ = 0;
  Counter completions_;
  std::array<Counter, PollerStats().batches.size()> batches_;
  Clock::time_point last_reading_;
  Clock::duration idle_period_{};  // how long kTurnsPerReading idle turns take
  Counter busy_ns_;
  Counter spinning_ns_;
  Counter sleeps_;
  // Twice the nanoseconds spent asleep. During a sleep the value is odd, and twice the clock's time at the start of the
  // sleep has been subtracted from it. A reader adds twice the current time, and so counts the sleep so far.
  std::atomic<std::int64_t> asleep_{0};
  mutable std::atomic<std::int64_t> max_asleep_reported_{0};
  std::atomic<std::uint64_t> stalls_{0};
};

}  // namespace cqpoll::detail
