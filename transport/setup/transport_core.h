#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "cqpoll/transport.h"
#include "runtime/fd_watcher.h"
#include "runtime/process.h"
#include "transport/connection/connection_registry.h"
#include "transport/memory/exposure.h"
#include "transport/setup/device_set.h"

namespace cqpoll::detail {

class Shard;
class TcpQueue;

// The state behind a Transport, shared by its listeners and connections. Any thread, unless noted.
class TransportCore {
 public:
  TransportCore(PollerHandle background, const std::vector<PollerHandle>& pollers, TransportOptions options);

  const TransportOptions& options() const { return options_; }
  bool takes_tcp() const { return options_.backend == Backend::automatic || options_.backend == Backend::tcp; }
  const PollerHandle& background() const { return background_; }
  DeviceSet& devices() { return devices_; }
  Backend first_backend() const { return first_backend_; }
  const std::string& first_device() const { return first_device_; }
  const std::shared_ptr<ExposureTable>& exposures() const { return exposures_; }
  Ledger& ledger() { return ledger_; }
  TransportStats stats() const;

  // On the background poller only.
  Reactor& reactor() const { return *reactor_; }
  std::shared_ptr<TcpQueue> tcp_queue(std::size_t shard);

  const std::vector<std::shared_ptr<Shard>>& shards() const { return shards_; }
  Shard& next_shard() { return *shards_[next_shard_.fetch_add(1) % shards_.size()]; }

  // Throws Error, which begins with `what`, unless every poller is running.
  void require_running(const char* what) const;
  std::string describe_timeout() const;

  // Runs `action` on the endpoint's poller after `delay`, if the endpoint is still there.
  void call_later(std::chrono::nanoseconds delay, std::weak_ptr<Endpoint> endpoint,
                  std::function<void(Endpoint&)> action) const;
  // On the background poller.
  void call_after(std::chrono::nanoseconds delay, std::function<void()> action) const;
  // Lets go of it on the background poller, as destroying device objects is slow.
  void dispose(std::shared_ptr<void> remains) const;

 private:
  const ForkGeneration generation_;
  const TransportOptions options_;
  const PollerHandle background_;
  const PoolGrower pool_grower_;
  const std::shared_ptr<Reactor> reactor_;
  DeviceSet devices_;
  Backend first_backend_ = Backend::tcp;
  std::string first_device_ = "tcp";
  const std::shared_ptr<ExposureTable> exposures_ = std::make_shared<ExposureTable>();
  Ledger ledger_;
  std::vector<std::shared_ptr<TcpQueue>> tcp_queues_;
  std::vector<std::shared_ptr<Shard>> shards_;
  std::atomic<std::size_t> next_shard_{0};
  std::vector<Registration> registrations_;
};

// Throws Error.
void check_range(const char* name, std::size_t value, std::size_t least, std::size_t most);

}  // namespace cqpoll::detail
