#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace cqpoll::detail {

// Memory that a user registers or exposes.
struct MemoryRange {
  // Under these addresses the devices know the memory. Those of a dma-buf are its offsets.
  std::span<std::byte> bytes;
  bool is_on_gpu = false;  // so the CPU must not touch it
  int dma_buf = -1;        // valid only during the registration
  std::optional<int> numa_node{};
};

}  // namespace cqpoll::detail
