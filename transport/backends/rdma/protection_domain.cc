#include "transport/backends/rdma/protection_domain.h"

#include <sys/mman.h>

#include "runtime/log.h"

namespace cqpoll::detail {

ProtectionDomain::ProtectionDomain(std::unique_ptr<nic::Port> port, std::string device_name, std::uint64_t device_id,
                                   TransportOptions options, BlockingPool blocking)
    : port_(std::move(port)),
      device_name_(std::move(device_name)),
      device_id_(device_id),
      options_(std::move(options)),
      blocking_(std::move(blocking)) {}

// The caller must hold the mutex. An entry of an older generation is for a region that has been retired, and is reset.
ProtectionDomain::PoolRegion& ProtectionDomain::region_at(RegionId id) {
  if (id.index >= regions_.size()) regions_.resize(id.index + 1);
  PoolRegion& entry = regions_[id.index];
  if (entry.key.generation >= id.generation) return entry;
  if (entry.registration) retired_.push_back(entry.registration);
  entry = {};
  return entry;
}

ProtectionDomain::PoolKey ProtectionDomain::pool_key(RegionId region) {
  const std::lock_guard lock(mutex_);
  PoolKey& key = region_at(region).key;
  if (key.generation == region.generation) return key;
  blocking_.post([weak = weak_from_this(), region] {
    if (const auto self = weak.lock()) self->register_in_background(region);
  });
  key.generation = region.generation;
  return key;
}

void ProtectionDomain::register_in_background(RegionId id) try {
  register_region(id, true);
} catch (const Error& error) {
  if (has_warned_.exchange(true)) return;
  log_warning(device_name_ + ": " + error.what() + "; messages beyond what is registered will be copied");
}

// A region that only saves copies must not take the last of the locked memory, which new links need. To prove that
// there is headroom, such a region is registered a second time for a moment.
void ProtectionDomain::register_region(RegionId id, bool leave_headroom) {
  const auto is_registered = [&] {
    const std::lock_guard lock(mutex_);
    return region_at(id).registration != nullptr;
  };
  if (is_registered()) return;
  const std::lock_guard registering(registration_mutex_);
  const auto registration = std::make_shared<Registration>(Registration{pool_region(id)});
  if (!registration->region || is_registered()) return;
  const auto note = [&](PoolKey::State state, MemoryKey key) {
    const std::lock_guard lock(mutex_);
    PoolRegion& entry = region_at(id);
    if (entry.key.generation > id.generation) return;
    entry = {{id.generation, state, key}, state == PoolKey::State::known ? registration : nullptr};
  };

  const std::span<std::byte> memory = registration->region->bytes();
  if (port_->needs_dontfork()) ::madvise(memory.data(), memory.size(), MADV_DONTFORK);
  try {
    registration->handle = port_->register_pool(memory);
    if (leave_headroom) port_->register_pool(memory);
  } catch (const Error&) {
    note(PoolKey::State::refused, 0);
    throw;
  }
  note(PoolKey::State::known, registration->handle->key());
}

// The job keeps this object, because the port must outlive its registrations.
void ProtectionDomain::drop_retired_regions() {
  const std::lock_guard lock(mutex_);
  for (PoolRegion& entry : regions_) {
    if (!entry.registration || !entry.registration->region->is_retired()) continue;
    retired_.push_back(entry.registration);
    entry.registration.reset();
  }
  if (retired_.empty()) return;
  blocking_.post([self = shared_from_this()] {
    std::vector<std::shared_ptr<Registration>> dropped;  // declared first, so that it is destroyed without the lock
    const std::lock_guard held(self->mutex_);
    dropped.swap(self->retired_);
  });
}

BlockRef ProtectionDomain::reserve_block(std::size_t bytes) {
  BlockRef block = allocate_reserved_block(bytes);
  register_region(block->region, false);
  return block;
}

}  // namespace cqpoll::detail
