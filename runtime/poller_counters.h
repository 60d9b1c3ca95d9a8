#pragma once

#include <algorithm>
#include <bit>
#include <chrono>

#include "cqpoll/poller.h"
#include "runtime/counter.h"

namespace cqpoll::detail {

// A poller's statistics. For the thread that drives it, unless noted.
class PollerCounters {
 public:
  void note_batch(std::size_t completions) noexcept {
    completions_.add(completions);
    batches_[std::min<std::size_t>(std::bit_width(completions - 1), batches_.size() - 1)].add(1);
  }
  void note_sleep() noexcept { sleeps_.add(1); }

  // The rest of these only for a poller with a thread of its own. The clock is read once in many turns.
  void start() noexcept { last_reading_ = Clock::now(); }
  void note_turn(bool was_idle) noexcept {
    idle_turns_ += was_idle ? 1 : 0;
    if (++turns_ == kTurnsPerReading) [[unlikely]] {
      share_out_time();
    }
  }
  void fall_asleep() noexcept;
  void wake_up() noexcept;

  // Any thread.
  void note_stall() noexcept { ++stalls_; }
  PollerStats read() const noexcept;

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::uint32_t kTurnsPerReading = 128;

  [[gnu::noinline]] void share_out_time() noexcept;

  std::uint32_t turns_ = 0;
  std::uint32_t idle_turns_ = 0;
  Counter completions_;
  std::array<Counter, PollerStats().batches.size()> batches_;
  Clock::time_point last_reading_;
  Clock::duration idle_stretch_{};  // how long kTurnsPerReading idle turns take
  Counter busy_ns_;
  Counter spinning_ns_;
  Counter sleeps_;
  // Twice the nanoseconds asleep. During a sleep it is odd, and lacks the time of the clock, which a reader adds.
  std::atomic<std::int64_t> asleep_{0};
  mutable std::atomic<std::int64_t> most_asleep_told_{0};
  std::atomic<std::uint64_t> stalls_{0};
};

}  // namespace cqpoll::detail
