#include "transport/backends/rdma/rdma_device.h"

#include <algorithm>

#include "runtime/process.h"
#include "runtime/random.h"
#include "runtime/topology.h"
#include "transport/backends/rdma/memory_limits.h"
#include "transport/backends/rdma/port_counters.h"
#include "transport/backends/rdma/rdma_link.h"

namespace cqpoll::detail {

RdmaDevice::RdmaDevice(const Provider& provider, OpenedPort opened, const TransportOptions& options,
                       BlockingPool blocking)
    : Device(provider, {opened.device, opened.port->number(), random_bits(), opened.is_standby,
                        numa_node_of_sysfs_device(opened.port->sysfs_path())}),
      domain_(std::make_shared<ProtectionDomain>(std::move(opened.port), name(), id(), options, std::move(blocking))),
      was_named_(opened.was_named),
      explanation_(describe()) {
  register_exit_handler_for(domain_->port().device());
}

std::string RdmaDevice::describe() const {
  return name() + " port " + std::to_string(port_number()) + (was_named_ ? " (as asked), " : " (it is active), ") +
         domain_->port().explain();
}

std::string RdmaDevice::explain() const {
  const std::lock_guard lock(mutex_);
  return explanation_;
}

// Each registration counts against the limit on locked memory, so a device that may never be used takes none of that.
std::optional<MemoryRegion> RdmaDevice::register_memory(const MemoryRange& range, std::optional<Access> remote) try {
  if (is_idle() && !range.is_on_gpu && nic::locked_memory_limit()) return std::nullopt;
  struct Handle {
    std::shared_ptr<ProtectionDomain> domain;  // declared first, so that it outlives the region
    std::unique_ptr<nic::MemoryRegion> region;
  };
  const auto handle = std::make_shared<Handle>(Handle{domain_, domain_->port().register_memory(range, remote)});
  if (!handle->region) return std::nullopt;
  return MemoryRegion{id(), handle->region->key(), handle};
} catch (const Error&) {
  if (is_idle()) return std::nullopt;
  throw;
}

// A check may wait for firmware, and a host may have many devices that no connection uses.
void RdmaDevice::check() try {
  if (is_dead()) throw Error(Errc::no_device, "it has failed or been removed");
  if (is_idle() && !domain_->is_port_down() && Clock::now() - checked_at_.load() < std::chrono::seconds(1)) return;
  domain_->port().refresh();
  checked_at_.store(Clock::now());
  domain_->set_port_down(false);
  std::string explanation = describe();
  const std::lock_guard lock(mutex_);
  explanation_.swap(explanation);
} catch (const Error& error) {
  if (error.code() == std::errc::io_error || error.code() == std::errc::no_such_device) is_dead_.store(true);
  throw;
}

std::shared_ptr<RdmaPoller> RdmaDevice::poller_of(std::size_t shard, RdmaPoller::Links links) const {
  const std::lock_guard lock(mutex_);
  const auto found = pollers_.find({shard, links});
  return found != pollers_.end() ? found->second : nullptr;
}

std::shared_ptr<RdmaPoller> RdmaDevice::prepared_poller(std::size_t shard, const PollerHandle& poller,
                                                        RdmaPoller::Links links) {
  const std::lock_guard preparing(prepare_mutex_);
  std::shared_ptr<RdmaPoller> present = poller_of(shard, links);
  if (present && !present->refuses_new_links()) return present;
  auto made = std::make_shared<RdmaPoller>(domain_, poller, links);
  const std::lock_guard lock(mutex_);
  std::erase_if(living_pollers_, [](const auto& each) { return each.expired(); });
  living_pollers_.emplace_back(made);
  pollers_[{shard, links}] = made;
  was_prepared_.store(true);
  return made;
}

void RdmaDevice::prepare(std::size_t shard, const PollerHandle& poller) {
  prepared_poller(shard, poller, RdmaPoller::Links::framed);
}

std::unique_ptr<Link> RdmaDevice::make_link(std::size_t shard, const Path& path) {
  return std::make_unique<RdmaLink>(poller_of(shard, RdmaPoller::Links::framed), path);
}

std::unique_ptr<Link> RdmaDevice::make_unframed_link(std::size_t shard, const PollerHandle& poller, const Path& path) {
  return std::make_unique<RdmaLink>(prepared_poller(shard, poller, RdmaPoller::Links::unframed), path);
}

std::optional<PortStats> RdmaDevice::read_counters() const {
  const std::filesystem::path folder = port().sysfs_path();
  if (is_idle() || folder.empty()) return std::nullopt;
  PortStats stats{name(), port_number(), read_port_counters(folder / "ports" / std::to_string(port_number()))};
  return stats.counters.empty() ? std::nullopt : std::optional(std::move(stats));
}

// An event that is lost for want of memory only delays an ending until a timeout.
bool RdmaDevice::handle_events() noexcept try {
  using Kind = nic::AsyncEvent::Kind;
  std::vector<nic::AsyncEvent> events;
  const bool is_readable = domain_->port().read_async_events(events);
  if (!is_readable || is_dead()) events.push_back({Kind::device_fatal, "it has failed or been removed"});

  std::unique_lock lock(mutex_);
  const std::vector<std::weak_ptr<RdmaPoller>> pollers = living_pollers_;
  lock.unlock();
  for (const nic::AsyncEvent& event : events) {
    if (event.kind == Kind::port_down || event.kind == Kind::port_up) {
      domain_->set_port_down(event.kind == Kind::port_down);
      continue;
    }
    if (event.kind == Kind::device_fatal) is_dead_.store(true);
    for (const auto& each : pollers) {
      if (const std::shared_ptr<RdmaPoller> poller = each.lock()) poller->post_event(event);
    }
  }
  return is_readable;
} catch (const std::bad_alloc&) {
  return true;
}

}  // namespace cqpoll::detail
