#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/fd_watcher.h"
#include "runtime/process.h"
#include "runtime/timer_queue.h"
#include "transport/connection/connection_context.h"
#include "transport/lane/shard.h"
#include "transport/memory/pool.h"
#include "transport/setup/device_set.h"
#include "transport/setup/stop_observers.h"

namespace cqpoll::detail {

// The state behind a Transport: everything from which listeners and connections are set up. They share its ownership.
class TransportCore : public ConnectionContext {
 public:
  // Throws Error.
  TransportCore(Providers providers, const Runtime& runtime, const std::vector<PollerHandle>& pollers,
                TransportOptions given_options);

  // Any thread may call this group.
  DeviceSet& devices() { return *devices_; }
  const BlockingPool& blocking() const { return blocking_; }
  const BlockingPool& name_lookups() const { return name_lookups_; }
  TimerQueue& timers() const { return *timers_; }
  const std::vector<std::shared_ptr<Shard>>& shards() const { return shards_; }
  // New connections go to the shards in turn.
  Shard& next_shard() { return *shards_[next_shard_.fetch_add(1) % shards_.size()]; }
  // Throws Error, whose text begins with `what`, unless every poller is running.
  void require_running(const char* what) const;
  bool is_inherited() const { return generation_.is_inherited(); }
  TransportStats stats() const;

  // Only the background poller may use these two.
  FdWatcher& watcher() const { return *watcher_; }
  StopObservers& stop_observers() const { return *stop_observers_; }

 private:
  void stop_shards_with_the_background();
  void trim_regularly();

  const ForkGeneration generation_;
  const BlockingPool blocking_;
  const BlockingPool name_lookups_;
  const PoolGrower pool_grower_;
  const std::shared_ptr<StopObservers> stop_observers_ = std::make_shared<StopObservers>();
  const std::shared_ptr<FdWatcher> watcher_;
  const std::shared_ptr<TimerQueue> timers_;
  const std::shared_ptr<DeviceSet> devices_;
  std::vector<std::shared_ptr<Shard>> shards_;
  std::atomic<std::size_t> next_shard_{0};
  std::vector<Registration> registrations_;  // declared last, so that the pollers stop calling before the rest goes
};

}  // namespace cqpoll::detail
