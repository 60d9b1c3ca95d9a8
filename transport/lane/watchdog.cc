#include "transport/lane/watchdog.h"

#include "runtime/log.h"
#include "runtime/poller_access.h"

namespace cqpoll::detail {
namespace {

void end_slice_if_busy(Shard& shard) {
  if (shard.busy_mark() % 2 != 0) shard.time_slice().expire();
}

// Finds a stall by seeing the same odd busy mark in several checks in a row.
class StallDetector {
 public:
  StallDetector(std::shared_ptr<Shard> shard, std::chrono::milliseconds limit, std::chrono::nanoseconds check_interval)
      : shard_(std::move(shard)),
        limit_(limit),
        checks_per_limit_((limit - std::chrono::nanoseconds(1)) / check_interval + 1) {}

  void check() {
    const std::uint32_t mark = shard_->busy_mark();
    // The count stops just above the threshold, so that one stall is reported once.
    repeats_ = mark == last_mark_ ? std::min(repeats_ + 1, checks_per_limit_ + 1) : 0;
    last_mark_ = mark;
    if (mark % 2 == 0 || repeats_ != checks_per_limit_) return;
    count_stall(shard_->poller());
    log_traffic_warning("handlers have kept poller " + std::to_string(shard_->index()) + " for over " +
                        std::to_string(limit_.count()) +
                        " ms, which holds up its other connections; move slow work to another thread");
  }

 private:
  std::shared_ptr<Shard> shard_;
  std::chrono::milliseconds limit_;
  std::int64_t checks_per_limit_;
  std::uint32_t last_mark_ = 0;
  std::int64_t repeats_ = 0;
};

}  // namespace

void start_watchdog(TimerQueue& timers, const std::vector<std::shared_ptr<Shard>>& shards,
                    const TransportOptions& options) {
  constexpr std::chrono::nanoseconds kLongestSlice = std::chrono::milliseconds(50);
  const auto tick_interval = std::chrono::nanoseconds(options.peer_timeout) / kTicksPerPeerTimeout;
  timers.repeat(tick_interval, [shards] {
    for (const auto& shard : shards) {
      end_slice_if_busy(*shard);
      shard->post_tick();
    }
  });

  timers.repeat(check_interval_of(options), [shards] {
    for (const auto& shard : shards) shard->post_check();
  });

  std::vector<StallDetector> detectors;
  detectors.reserve(shards.size());
  const auto interval = std::min(std::chrono::nanoseconds(options.stall_after) / 2, kLongestSlice);
  for (const auto& shard : shards) detectors.emplace_back(shard, options.stall_after, interval);
  timers.repeat(interval, [shards, detectors]() mutable {
    for (const auto& shard : shards) end_slice_if_busy(*shard);
    for (StallDetector& detector : detectors) detector.check();
  });
}

}  // namespace cqpoll::detail
