#pragma once

#include <optional>
#include <vector>

#include "transport/backends/rdma/rdma_device.h"
#include "transport/memory/registered_memory.h"

namespace cqpoll::detail {

// Which blocks one poller can hand to a device, and under which key. That poller's alone.
class LocalKeys {
 public:
  explicit LocalKeys(Device& device) : device_(device) {}

  std::optional<MemoryKey> find(const Block& block) {
    if (block.region < keys_.size() && keys_[block.region].state == State::known) return keys_[block.region].key;
    return look_up(block, false);
  }

  // For a block that find() has passed, or that the device reserved.
  MemoryKey of(const Block& block) {
    if (block.region < keys_.size() && keys_[block.region].state == State::known) return keys_[block.region].key;
    return look_up(block, true).value_or(0);
  }

  // Null unless the pool has one that is registered already.
  BlockRef allocate(std::size_t bytes) {
    BlockRef block(allocate_pooled_block(bytes));
    return block && find(*block) ? std::move(block) : nullptr;
  }

 private:
  using State = Device::PoolKey::State;

  [[gnu::noinline]] std::optional<MemoryKey> look_up(const Block& block, bool even_if_refused) {
    if (!block.is_pooled()) {
      const auto& memory = static_cast<const UnpooledBlock&>(block).memory;
      return memory ? memory->key_on(device_.id()) : std::nullopt;
    }
    if (block.region >= keys_.size()) keys_.resize(block.region + 1);
    Device::PoolKey& key = keys_[block.region];
    if (key.state != State::refused || even_if_refused) key = device_.pool_key(block.region);
    return key.state == State::known ? std::optional(key.key) : std::nullopt;
  }

  Device& device_;
  std::vector<Device::PoolKey> keys_;
};

}  // namespace cqpoll::detail
