#include "transport/backends/rdma/rdma_device.h"

#include <sys/mman.h>

#include <algorithm>

#include "runtime/log.h"
#include "runtime/process.h"
#include "runtime/random.h"
#include "transport/backends/rdma/rdma_link.h"

namespace cqpoll::detail {

Device::Device(Backend backend, TransportOptions options, PollerHandle background, OpenedPort opened)
    : backend_(backend),
      options_(std::move(options)),
      background_(std::move(background)),
      port_(std::move(opened.port)),
      name_(std::move(opened.device)),
      was_named_(opened.was_named),
      id_(random_bits()),
      explanation_(describe()) {
  register_exit_handler_for(port_->device());
}

std::string Device::describe() const {
  return name_ + " port " + std::to_string(port_->number()) + (was_named_ ? " (as asked), " : " (it is active), ") +
         port_->explain();
}

std::string Device::explain() const {
  const std::lock_guard lock(mutex_);
  return explanation_;
}

Device::Memory Device::register_memory(std::span<std::byte> bytes, std::optional<Access> remote) {
  return {shared_from_this(), port_->register_memory(bytes, remote)};
}

void Device::check() try {
  if (is_dead_) throw Error(Errc::no_device, "it has failed or been removed");
  port_->refresh();
  const std::lock_guard lock(mutex_);
  explanation_ = describe();
} catch (const Error& error) {
  is_dead_ = is_dead_ || error.code() == std::errc::io_error || error.code() == std::errc::no_such_device;
  throw;
}

void Device::prepare(std::size_t index, const PollerHandle& poller) {
  if (index < queues_.size() && queues_[index] && !queues_[index]->is_spent()) return;
  auto queue = std::make_shared<RdmaQueue>(shared_from_this(), poller);
  const std::lock_guard lock(mutex_);
  std::erase_if(listeners_, [](const auto& listener) { return listener.expired(); });
  listeners_.emplace_back(queue);
  queues_.resize(std::max(queues_.size(), index + 1));
  queues_[index].swap(queue);
}

std::unique_ptr<Link> Device::make_link(std::size_t index) { return std::make_unique<RdmaLink>(queues_[index]); }

void Device::retire() noexcept {
  std::vector<std::shared_ptr<RdmaQueue>> queues;
  const std::lock_guard lock(mutex_);
  queues.swap(queues_);
}

Device::Region& Device::region_at(std::uint32_t index) {
  if (index >= regions_.size()) regions_.resize(index + 1);
  return regions_[index];
}

Device::PoolKey Device::pool_key(std::uint32_t region) {
  const std::lock_guard lock(mutex_);
  PoolKey& key = region_at(region).key;
  if (key.state != PoolKey::State::unknown) return key;
  key.state = PoolKey::State::pending;
  background_.post([weak = weak_from_this(), region] {
    const auto self = weak.lock();
    try {
      if (self) self->register_region(region, true);
    } catch (const Error& error) {
      if (std::exchange(self->is_out_of_locked_memory_, true)) return;
      log_warning(self->name_ + ": " + error.what() + "; messages beyond what is registered will be copied");
    }
  });
  return key;
}

// With headroom, a region that only saves copies is registered a second time for a moment. So it never takes the last
// of the locked memory, which new links need.
void Device::register_region(std::uint32_t region, bool leave_headroom) try {
  if (const std::lock_guard lock(mutex_); region_at(region).registration) return;
  const std::span<std::byte> memory = pool_region(region);
  if (port_->needs_dontfork()) ::madvise(memory.data(), memory.size(), MADV_DONTFORK);
  auto registration = port_->register_memory(memory, std::nullopt);
  if (leave_headroom) port_->register_memory(memory, std::nullopt);

  const PoolKey key{PoolKey::State::known, registration->key()};
  const std::lock_guard lock(mutex_);
  region_at(region) = {key, std::move(registration)};
} catch (const Error&) {
  const std::lock_guard lock(mutex_);
  region_at(region).key = {PoolKey::State::refused};
  throw;
}

BlockRef Device::reserve_block(std::size_t bytes) {
  BlockRef block = allocate_reserved_block(bytes);
  register_region(block->region, false);
  return block;
}

bool Device::handle_events() noexcept {
  std::vector<nic::AsyncEvent> news;
  const bool is_readable = port_->read_async_events(news);
  if (!is_readable || is_dead_) news.push_back({nic::AsyncEvent::Kind::device_fatal, "it has failed or been removed"});
  if (std::ranges::count(news, nic::AsyncEvent::Kind::device_fatal, &nic::AsyncEvent::kind) != 0) is_dead_.store(true);

  std::unique_lock lock(mutex_);
  const auto queues = listeners_;
  lock.unlock();
  for (const auto& queue : queues) {
    if (const auto alive = queue.lock())
      std::ranges::for_each(news, [&](const nic::AsyncEvent& each) { alive->tell(each); });
  }
  return is_readable;
}

}  // namespace cqpoll::detail
