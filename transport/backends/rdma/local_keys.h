#pragma once

#include <optional>
#include <vector>

#include "runtime/out_of_memory.h"
#include "transport/backends/rdma/protection_domain.h"
#include "transport/memory/registered_memory.h"

namespace cqpoll::detail {

// One data poller's cache of the local keys of blocks, so that the data path takes no lock. Only that poller may call
// it.
class LocalKeys {
 public:
  explicit LocalKeys(ProtectionDomain& domain) : domain_(domain) {}

  // Returns nothing if the block is not registered on the device.
  std::optional<MemoryKey> find(const Block& block) noexcept {
    if (is_cached(block)) return keys_[block.region.index].key;
    return look_up(block, false);
  }

  // For a block that is known to be registered, because it came from allocate() or ProtectionDomain::reserve_block().
  MemoryKey of(const Block& block) noexcept {
    if (is_cached(block)) return keys_[block.region.index].key;
    return look_up(block, true).value_or(0);
  }

  // Returns null unless the pool has a free block that is registered already.
  BlockRef allocate(std::size_t bytes) {
    BlockRef block(allocate_pooled_block(bytes));
    return block && find(*block) ? std::move(block) : nullptr;
  }

 private:
  using State = ProtectionDomain::PoolKey::State;

  // Each field holds the generation of the region that it is true of.
  struct Entry {
    std::uint32_t known = 0;
    std::uint32_t refused = 0;
    MemoryKey key = 0;
  };

  bool is_cached(const Block& block) const {
    return block.region.index < keys_.size() && keys_[block.region.index].known == block.region.generation;
  }

  [[gnu::noinline]] std::optional<MemoryKey> look_up(const Block& block, bool even_if_refused) noexcept try {
    if (block.is_borrowed()) {
      const auto& memory = static_cast<const BorrowedBlock&>(block).memory;
      return memory ? memory->key_on(domain_.device_id()) : std::nullopt;
    }
    if (!block.is_pooled()) return std::nullopt;
    const RegionId region = block.region;
    if (region.index < keys_.size() && keys_[region.index].refused == region.generation && !even_if_refused) {
      return std::nullopt;
    }
    const ProtectionDomain::PoolKey key = domain_.pool_key(region);
    if (key.state == State::pending) return std::nullopt;
    const bool is_known = key.state == State::known;
    unless_out_of_memory([&] {
      if (region.index >= keys_.size()) keys_.resize(region.index + 1);
      keys_[region.index] = {is_known ? region.generation : 0, is_known ? 0 : region.generation, key.key};
    });
    return is_known ? std::optional(key.key) : std::nullopt;
  } catch (const std::bad_alloc&) {
    return std::nullopt;
  }

  ProtectionDomain& domain_;
  std::vector<Entry> keys_;  // by region index
};

}  // namespace cqpoll::detail
