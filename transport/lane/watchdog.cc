#include "transport/lane/watchdog.h"

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "transport/connection/endpoint.h"
#include "transport/lane/shard.h"

namespace cqpoll::detail {
namespace {

void repeat(Reactor& reactor, std::chrono::nanoseconds interval, std::function<void()> action) {
  reactor.call_after(interval, [&reactor, interval, action = std::move(action)]() mutable {
    action();
    repeat(reactor, interval, std::move(action));
  });
}

}  // namespace

void start_watchdog(Reactor& reactor, const std::vector<std::shared_ptr<Shard>>& shards,
                    const TransportOptions& options) {
  repeat(reactor, std::chrono::nanoseconds(options.peer_timeout) / Endpoint::kTicks, [shards] {
    for (const auto& shard : shards) Shard::post_tick(shard);
  });

  constexpr int kLooks = 2;  // in `stall_after`
  const std::chrono::milliseconds limit = options.stall_after;
  std::vector<std::pair<std::uint32_t, int>> seen(shards.size());  // a busy mark, and how often again
  repeat(reactor, std::chrono::nanoseconds(limit) / kLooks, [shards, seen, limit]() mutable {
    for (const auto& shard : shards) {
      auto& [mark, again] = seen[shard->index()];
      const std::uint32_t now = shard->busy_mark();
      again = std::exchange(mark, now) == now ? std::min(again + 1, kLooks + 1) : 0;
      if (now % 2 == 0 || again != kLooks) continue;
      PollerCore::note_stall(shard->poller());
      log_traffic_warning("handlers have kept poller " + std::to_string(shard->index()) + " for over " +
                          std::to_string(limit.count()) +
                          " ms, which holds up its other connections; move slow work to another thread");
    }
  });
}

}  // namespace cqpoll::detail
