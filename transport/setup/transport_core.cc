#include "transport/setup/transport_core.h"

#include <algorithm>

#include "runtime/poller_access.h"
#include "transport/lane/watchdog.h"
#include "transport/setup/option_ranges.h"
#include "transport/setup/rail_links.h"

namespace cqpoll::detail {
namespace {

void check_fabric_settings(const TransportOptions& options) {
  const FabricSettings& fabric = options.fabric;
  in_range("traffic_class", fabric.traffic_class, kTrafficClasses);
  if (fabric.service_level) in_range("service_level", *fabric.service_level, kServiceLevels);
  if (fabric.pkey) checked_pkey("pkey", *fabric.pkey);
  if (fabric.mtu) checked_mtu("mtu", *fabric.mtu);
  if (fabric.ack_timeout) in_range("ack_timeout (us)", fabric.ack_timeout->count(), kAckTimeoutsUs);
  if (options.urma.priority) in_range("priority", *options.urma.priority, kPriorities);
}

TransportOptions checked(TransportOptions options, const std::vector<PollerHandle>& pollers) {
  if (pollers.empty()) throw Error(Errc::invalid_option, "a transport needs at least one poller");
  in_range("sq_size", options.sq_size, kQueueSizes);
  in_range("rq_size", options.rq_size, kQueueSizes);
  in_range("buffer_size", options.buffer_size, kBufferSizes);
  in_range("max_message_size", options.max_message_size, kMessageSizes);
  in_range("send_queue_bytes", options.send_queue_bytes, kSendQueueSizes);
  in_range("peer_timeout (ms)", options.peer_timeout.count(), kTimeoutsMs);
  in_range("stall_after (ms)", options.stall_after.count(), kTimeoutsMs);
  in_range("linger (ms)", options.linger.count(), kLingerTimesMs);
  in_range("in_place_bytes", options.shm.in_place_bytes, kInPlaceSizes);
  in_range("max_rails", options.max_rails, kRailCounts);
  in_range("rail_timeout (ms)", options.rail_timeout.count(), kTimeoutsMs);
  in_range("stream_window", options.stream_window, kStreamWindows);
  check_fabric_settings(options);
  if (std::ranges::count(options.backends, Backend::automatic) != 0) {
    throw Error(Errc::invalid_option, "backends lists what `automatic` may take, so it cannot hold `automatic`");
  }
  options.reassembly_bytes = std::max(options.reassembly_bytes, options.max_message_size);
  return options;
}

}  // namespace

TransportCore::TransportCore(Providers providers, const Runtime& runtime, const std::vector<PollerHandle>& pollers,
                             TransportOptions given_options)
    : ConnectionContext{checked(std::move(given_options), pollers), runtime.background()},
      blocking_(runtime, BlockingThreads::Purpose::device_calls),
      name_lookups_(runtime, BlockingThreads::Purpose::name_lookups),
      pool_grower_(blocking_),
      watcher_(std::make_shared<FdWatcher>([observers = stop_observers_] { observers->notify(); })),
      timers_(std::make_shared<TimerQueue>(background)),
      devices_(std::make_shared<DeviceSet>(std::move(providers), options, blocking_, watcher_, pollers.front())) {
  link_maker = std::make_unique<RailLinks>(*devices_);
  const auto on_shard_stopped = [poller = background, observers = stop_observers_] {
    poller.post([observers] { observers->notify(); });
  };
  const OutsideAnyScope parts_of_the_transport;
  for (const PollerHandle& poller : pollers) {
    shards_.push_back(std::make_shared<Shard>(shards_.size(), poller, blocking_, *timers_, options, on_shard_stopped));
  }
  // This adds an observer, so it must come before the first registration, after which the background may read them.
  stop_shards_with_the_background();
  for (const auto& shard : shards_) registrations_.push_back(shard->poller().add(shard));
  // The sockets come first, so that a hello which has arrived in time is read before its deadline is looked at.
  registrations_.push_back(background.add(watcher_));
  registrations_.push_back(background.add(timers_));
  start_watchdog(*timers_, shards_, options);
  trim_regularly();
}

// Without timers and hang-ups a connection could wait for ever, so a poller that the host drives must not carry on.
void TransportCore::stop_shards_with_the_background() {
  const std::vector<std::weak_ptr<Shard>> shards(shards_.begin(), shards_.end());
  stop_observers_->add(this, [shards, poller = background] {
    if (poller.state() == RunState::running) return;
    for (const auto& weak : shards) {
      if (const std::shared_ptr<Shard> shard = weak.lock()) shard->post_stop();
    }
  });
}

void TransportCore::trim_regularly() {
  timers_->repeat(kTrimInterval, [blocking = blocking_, weak = std::weak_ptr(devices_)] {
    trim_pool(blocking);
    if (const std::shared_ptr<DeviceSet> devices = weak.lock()) devices->drop_retired_regions();
  });
}

TransportStats TransportCore::stats() const {
  if (generation_.is_inherited()) return {};  // the fork may have copied a lock while it was held
  TransportStats stats = registry.read();
  for (const auto& shard : shards_) stats.pollers.push_back(shard->poller().stats());
  stats.pool = pool_usage();
  if (!PollerHandle::is_any_current()) stats.ports = devices_->read_counters();
  return stats;
}

void TransportCore::require_running(const char* what) const {
  if (background.state() != RunState::running) throw refusal_of(background, what);
  for (const auto& shard : shards_) {
    if (shard->poller().state() != RunState::running) throw refusal_of(shard->poller(), what);
  }
}

}  // namespace cqpoll::detail
