#include "runtime/poller_counters.h"

#include <utility>

namespace cqpoll::detail {
namespace {

using std::chrono::nanoseconds;

std::int64_t twice(std::chrono::steady_clock::time_point time) {
  return 2 * nanoseconds(time.time_since_epoch()).count();
}

}  // namespace

// Divides the time since the last clock reading between spinning and busy. If the period had both kinds of turn, each
// idle turn is assumed to have lasted as long as in the last period that was wholly idle.
void PollerCounters::account_time() noexcept {
  const Clock::time_point now = Clock::now();
  const Clock::duration elapsed = now - std::exchange(last_reading_, now);
  // The estimate at most doubles, so that being descheduled once is not taken for the cost of idle turns.
  if (idle_turns_ == kTurnsPerReading) {
    idle_period_ = idle_period_.count() != 0 ? std::min(elapsed, 2 * idle_period_) : elapsed;
  }
  const auto spinning =
      idle_turns_ == turns_ ? elapsed : std::min(elapsed, idle_period_ * idle_turns_ / kTurnsPerReading);
  spinning_ns_.add(static_cast<std::uint64_t>(nanoseconds(spinning).count()));
  busy_ns_.add(static_cast<std::uint64_t>(nanoseconds(elapsed - spinning).count()));
  turns_ = 0;
  idle_turns_ = 0;
}

void PollerCounters::begin_sleep() noexcept {
  account_time();
  asleep_ += 1 - twice(last_reading_);
}

void PollerCounters::end_sleep() noexcept {
  start_timing();
  asleep_ += twice(last_reading_) - 1;
}

PollerStats PollerCounters::read() const noexcept {
  // A reader may read the clock just after the poller has woken, and so count a little too much sleep. The largest
  // value reported is remembered, so that the figure never goes down.
  const std::int64_t word = asleep_.load();
  const std::int64_t asleep = (word % 2 != 0 ? word - 1 + twice(Clock::now()) : word) / 2;
  std::int64_t reported = max_asleep_reported_.load();
  while (reported < asleep) {
    if (max_asleep_reported_.compare_exchange_weak(reported, asleep)) break;
  }
  PollerStats stats{.busy = nanoseconds(busy_ns_.get()),
                    .spinning = nanoseconds(spinning_ns_.get()),
                    .asleep = nanoseconds(std::max(reported, asleep)),
                    .sleeps = sleeps_.get(),
                    .completions = completions_.get(),
                    .stalls = stalls_.load()};
  std::ranges::transform(batches_, stats.batches.begin(), &Counter::get);
  return stats;
}

}  // namespace cqpoll::detail
