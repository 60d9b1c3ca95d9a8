#pragma once

#include <optional>
#include <vector>

#include "transport/backends/rdma/protection_domain.h"
#include "transport/memory/registered_memory.h"

namespace cqpoll::detail {

// One data poller's cache of the local keys of blocks, so that the data path takes no lock. Only that poller may call
// it.
class LocalKeys {
 public:
  explicit LocalKeys(ProtectionDomain& domain) : domain_(domain) {}

  // Returns nothing if the block is not registered on the device.
  std::optional<MemoryKey> find(const Block& block) {
    if (is_cached(block)) return keys_[block.region].key;
    return look_up(block, false);
  }

  // For a block that is known to be registered, because it came from allocate() or ProtectionDomain::reserve_block().
  MemoryKey of(const Block& block) {
    if (is_cached(block)) return keys_[block.region].key;
    return look_up(block, true).value_or(0);
  }

  // Returns null unless the pool has a free block that is registered already.
  BlockRef allocate(std::size_t bytes) {
    BlockRef block(allocate_pooled_block(bytes));
    return block && find(*block) ? std::move(block) : nullptr;
  }

 private:
  using State = ProtectionDomain::PoolKey::State;

  bool is_cached(const Block& block) const {
    return block.region < keys_.size() && keys_[block.region].state == State::known;
  }

  [[gnu::noinline]] std::optional<MemoryKey> look_up(const Block& block, bool even_if_refused) {
    if (!block.is_pooled()) {
      const auto& memory = static_cast<const UnpooledBlock&>(block).memory;
      return memory ? memory->key_on(domain_.device_id()) : std::nullopt;
    }
    if (block.region >= keys_.size()) keys_.resize(block.region + 1);
    ProtectionDomain::PoolKey& key = keys_[block.region];
    if (key.state != State::refused || even_if_refused) key = domain_.pool_key(block.region);
    return key.state == State::known ? std::optional(key.key) : std::nullopt;
  }

  ProtectionDomain& domain_;
  std::vector<ProtectionDomain::PoolKey> keys_;  // by region
};

}  // namespace cqpoll::detail
