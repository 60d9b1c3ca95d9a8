#include "transport/backends/rdma/protection_domain.h"

#include <sys/mman.h>

#include "runtime/log.h"
#include "transport/memory/pool.h"

namespace cqpoll::detail {

ProtectionDomain::ProtectionDomain(std::unique_ptr<nic::Port> port, std::string device_name, std::uint64_t device_id,
                                   TransportOptions options, PollerHandle background)
    : port_(std::move(port)),
      device_name_(std::move(device_name)),
      device_id_(device_id),
      options_(std::move(options)),
      background_(std::move(background)) {}

ProtectionDomain::PoolRegion& ProtectionDomain::region_at(std::uint32_t index) {
  if (index >= regions_.size()) regions_.resize(index + 1);
  return regions_[index];
}

ProtectionDomain::PoolKey ProtectionDomain::pool_key(std::uint32_t region) {
  const std::lock_guard lock(mutex_);
  PoolKey& key = region_at(region).key;
  if (key.state != PoolKey::State::unknown) return key;
  key.state = PoolKey::State::pending;
  background_.post([weak = weak_from_this(), region] {
    if (const auto self = weak.lock()) self->register_in_background(region);
  });
  return key;
}

void ProtectionDomain::register_in_background(std::uint32_t region) try {
  register_region(region, true);
} catch (const Error& error) {
  if (has_warned_) return;
  has_warned_ = true;
  log_warning(device_name_ + ": " + error.what() + "; messages beyond what is registered will be copied");
}

// A region that only saves copies must not take the last of the locked memory, which new links need. To prove that
// there is headroom, such a region is registered a second time for a moment.
void ProtectionDomain::register_region(std::uint32_t region, bool leave_headroom) try {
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

BlockRef ProtectionDomain::reserve_block(std::size_t bytes) {
  BlockRef block = allocate_reserved_block(bytes);
  register_region(block->region, false);
  return block;
}

}  // namespace cqpoll::detail
