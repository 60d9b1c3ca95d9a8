#include "runtime/poller_counters.h"

#include <utility>

namespace cqpoll::detail {
namespace {

using std::chrono::nanoseconds;

std::int64_t twice(std::chrono::steady_clock::time_point time) {
  return 2 * nanoseconds(time.time_since_epoch()).count();
}

}  // namespace

// Where idle and busy turns are mixed, the idle ones are taken to last as long as they did when there were no others.
void PollerCounters::share_out_time() noexcept {
  const Clock::time_point now = Clock::now();
  const Clock::duration elapsed = now - std::exchange(last_reading_, now);
  // It rises slowly, so that being descheduled once does not count as the price of a turn.
  if (idle_turns_ == kTurnsPerReading)
    idle_stretch_ = idle_stretch_.count() != 0 ? std::min(elapsed, 2 * idle_stretch_) : elapsed;
  const auto spinning =
      idle_turns_ == turns_ ? elapsed : std::min(elapsed, idle_stretch_ * idle_turns_ / kTurnsPerReading);
  spinning_ns_.add(static_cast<std::uint64_t>(nanoseconds(spinning).count()));
  busy_ns_.add(static_cast<std::uint64_t>(nanoseconds(elapsed - spinning).count()));
  turns_ = idle_turns_ = 0;
}

void PollerCounters::fall_asleep() noexcept {
  share_out_time();
  asleep_ += 1 - twice(last_reading_);
}

void PollerCounters::wake_up() noexcept {
  start();
  asleep_ += twice(last_reading_) - 1;
}

PollerStats PollerCounters::read() const noexcept {
  // A reader may look at the clock a moment after the sleeper has, so no later reader is told less.
  const std::int64_t word = asleep_.load();
  const std::int64_t asleep = (word % 2 != 0 ? word - 1 + twice(Clock::now()) : word) / 2;
  std::int64_t told = most_asleep_told_.load();
  while (told < asleep && !most_asleep_told_.compare_exchange_weak(told, asleep)) {
  }
  PollerStats stats{.busy = nanoseconds(busy_ns_.get()),
                    .spinning = nanoseconds(spinning_ns_.get()),
                    .asleep = nanoseconds(std::max(told, asleep)),
                    .sleeps = sleeps_.get(),
                    .completions = completions_.get(),
                    .stalls = stalls_.load()};
  std::ranges::transform(batches_, stats.batches.begin(), &Counter::get);
  return stats;
}

}  // namespace cqpoll::detail
