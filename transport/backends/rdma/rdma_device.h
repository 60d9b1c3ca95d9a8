#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/backend_api/provider.h"
#include "transport/backends/rdma/rdma_poller.h"

namespace cqpoll::detail {

struct OpenedPort {
  std::string device;
  std::unique_ptr<nic::Port> port;
  bool was_named = false;  // the options asked for this device by name
  bool is_standby = false;
};

// One port of a verbs or URMA device, with an RdmaPoller for each shard that has used the port.
class RdmaDevice final : public Device {
 public:
  // Throws Error.
  RdmaDevice(const Provider& provider, OpenedPort opened, const TransportOptions& options, BlockingPool blocking);

  std::string explain() const override;
  bool is_dead() const noexcept override { return is_dead_.load(); }
  std::optional<MemoryRegion> register_memory(const MemoryRange& range, std::optional<Access> remote) override;

  void check() override;
  std::vector<Path> paths_to(const Destination& destination) const override {
    return domain_->port().paths_to(destination);
  }
  void prepare(std::size_t shard, const PollerHandle& poller) override;
  std::unique_ptr<Link> make_link(std::size_t shard, const Path& path) override;
  std::unique_ptr<Link> make_unframed_link(std::size_t shard, const PollerHandle& poller, const Path& path) override;
  std::optional<PortStats> read_counters() const override;
  void drop_retired_regions() override { domain_->drop_retired_regions(); }
  int event_descriptor() const noexcept override { return domain_->port().event_descriptor(); }
  bool handle_events() noexcept override;

  const nic::Port& port() const { return domain_->port(); }

 private:
  using Clock = std::chrono::steady_clock;

  bool is_idle() const { return is_standby() && !was_prepared_.load(); }
  std::string describe() const;
  std::shared_ptr<RdmaPoller> poller_of(std::size_t shard, RdmaPoller::Links links) const;
  std::shared_ptr<RdmaPoller> prepared_poller(std::size_t shard, const PollerHandle& poller, RdmaPoller::Links links);

  const std::shared_ptr<ProtectionDomain> domain_;
  const bool was_named_;
  std::atomic<bool> is_dead_{false};
  std::atomic<bool> was_prepared_{false};
  std::atomic<Clock::time_point> checked_at_{Clock::now()};  // the latest check that passed

  std::mutex prepare_mutex_;  // held while an RdmaPoller is made

  mutable std::mutex mutex_;  // guards the remaining members, and is never held during a call to the device
  std::string explanation_;
  std::map<std::pair<std::size_t, RdmaPoller::Links>, std::shared_ptr<RdmaPoller>> pollers_;  // by shard
  // Asynchronous events go to all of these, which include replaced pollers that only their links keep alive.
  std::vector<std::weak_ptr<RdmaPoller>> living_pollers_;
};

}  // namespace cqpoll::detail
