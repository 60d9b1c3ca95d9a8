#include "transport/backends/rdma/rdma_device.h"

#include <algorithm>

#include "runtime/process.h"
#include "runtime/random.h"
#include "transport/backends/rdma/rdma_link.h"

namespace cqpoll::detail {

RdmaDevice::RdmaDevice(const Provider& provider, OpenedPort opened, const TransportOptions& options,
                       PollerHandle background)
    : Device(provider, {opened.device, opened.port->number(), random_bits()}),
      domain_(std::make_shared<ProtectionDomain>(std::move(opened.port), name(), id(), options, std::move(background))),
      was_named_(opened.was_named),
      explanation_(describe()) {
  register_exit_handler_for(domain_->port().device());
}

std::string RdmaDevice::describe() const {
  return name() + " port " + std::to_string(port_number()) + (was_named_ ? " (as asked), " : " (it is active), ") +
         domain_->port().explain();
}

std::string RdmaDevice::explain() const {
  const std::lock_guard lock(explanation_mutex_);
  return explanation_;
}

std::optional<MemoryRegion> RdmaDevice::register_memory(std::span<std::byte> bytes, std::optional<Access> remote) {
  struct Handle {
    std::shared_ptr<ProtectionDomain> domain;  // declared first, so that it outlives the region
    std::unique_ptr<nic::MemoryRegion> region;
  };
  const auto handle = std::make_shared<Handle>(Handle{domain_, domain_->port().register_memory(bytes, remote)});
  if (!handle->region) return std::nullopt;
  return MemoryRegion{id(), handle->region->key(), handle};
}

void RdmaDevice::check() try {
  if (is_dead()) throw Error(Errc::no_device, "it has failed or been removed");
  domain_->port().refresh();
  const std::lock_guard lock(explanation_mutex_);
  explanation_ = describe();
} catch (const Error& error) {
  if (error.code() == std::errc::io_error || error.code() == std::errc::no_such_device) is_dead_.store(true);
  throw;
}

void RdmaDevice::prepare(std::size_t shard, const PollerHandle& poller) {
  if (shard >= pollers_.size()) pollers_.resize(shard + 1);
  if (pollers_[shard] && !pollers_[shard]->refuses_new_links()) return;
  pollers_[shard] = std::make_shared<RdmaPoller>(domain_, poller);
  std::erase_if(living_pollers_, [](const auto& each) { return each.expired(); });
  living_pollers_.emplace_back(pollers_[shard]);
}

std::unique_ptr<Link> RdmaDevice::make_link(std::size_t shard) { return std::make_unique<RdmaLink>(pollers_[shard]); }

bool RdmaDevice::handle_events() noexcept {
  constexpr auto kFatal = nic::AsyncEvent::Kind::device_fatal;
  std::vector<nic::AsyncEvent> events;
  const bool is_readable = domain_->port().read_async_events(events);
  if (!is_readable || is_dead()) events.push_back({kFatal, "it has failed or been removed"});
  if (std::ranges::count(events, kFatal, &nic::AsyncEvent::kind) != 0) is_dead_.store(true);

  for (const auto& each : living_pollers_) {
    const std::shared_ptr<RdmaPoller> poller = each.lock();
    if (!poller) continue;
    for (const nic::AsyncEvent& event : events) poller->post_event(event);
  }
  return is_readable;
}

}  // namespace cqpoll::detail
