#include "transport/lane/watchdog.h"

#include "runtime/log.h"
#include "runtime/poller_access.h"

namespace cqpoll::detail {
namespace {

void repeat(TimerQueue& timers, std::chrono::nanoseconds interval, std::function<void()> action) {
  timers.start_detached(interval, [&timers, interval, action = std::move(action)](std::error_code stopped) mutable {
    if (stopped) return;
    action();
    repeat(timers, interval, std::move(action));
  });
}

// Finds a stall by seeing the same odd busy mark in several checks in a row.
class StallDetector {
 public:
  static constexpr int kChecksPerLimit = 2;

  StallDetector(std::shared_ptr<Shard> shard, std::chrono::milliseconds limit)
      : shard_(std::move(shard)), limit_(limit) {}

  void check() {
    const std::uint32_t mark = shard_->busy_mark();
    // The count stops just above the threshold, so that one stall is reported once.
    repeats_ = mark == last_mark_ ? std::min(repeats_ + 1, kChecksPerLimit + 1) : 0;
    last_mark_ = mark;
    if (mark % 2 == 0 || repeats_ != kChecksPerLimit) return;
    count_stall(shard_->poller());
    log_traffic_warning("handlers have kept poller " + std::to_string(shard_->index()) + " for over " +
                        std::to_string(limit_.count()) +
                        " ms, which holds up its other connections; move slow work to another thread");
  }

 private:
  std::shared_ptr<Shard> shard_;
  std::chrono::milliseconds limit_;
  std::uint32_t last_mark_ = 0;
  int repeats_ = 0;
};

}  // namespace

void start_watchdog(TimerQueue& timers, const std::vector<std::shared_ptr<Shard>>& shards,
                    const TransportOptions& options) {
  repeat(timers, std::chrono::nanoseconds(options.peer_timeout) / kTicksPerPeerTimeout, [shards] {
    for (const auto& shard : shards) shard->post_tick();
  });

  std::vector<StallDetector> detectors;
  detectors.reserve(shards.size());
  for (const auto& shard : shards) detectors.emplace_back(shard, options.stall_after);
  repeat(timers, std::chrono::nanoseconds(options.stall_after) / StallDetector::kChecksPerLimit, [detectors]() mutable {
    for (StallDetector& detector : detectors) detector.check();
  });
}

}  // namespace cqpoll::detail
