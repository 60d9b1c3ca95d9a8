#include "mock_verbs/engine/heap.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace cqpoll::mock {
namespace {

// A block of this size or more consists of whole pages on every architecture, so its memory goes back to the kernel
// when the block is freed.
constexpr std::size_t kLargeBlock = 64 * 1024;

}  // namespace

Heap::Block Heap::allocate(std::size_t bytes) {
  const std::size_t size = std::bit_ceil(std::max(bytes, 2 * kCacheLine));
  Block block;
  block.order_ = static_cast<unsigned>(std::countr_zero(size));
  if (std::vector<Offset>& free = free_by_order_[block.order_]; !free.empty()) {
    block.offset_ = free.back();
    free.pop_back();
  } else {
    const std::size_t alignment = std::min(size, kLargeBlock);
    block.offset_ = (unused_from_ + alignment - 1) & ~(alignment - 1);
    const std::size_t left_in_extent = kExtentBytes - block.offset_ % kExtentBytes;
    if (size > left_in_extent) block.offset_ += left_in_extent;
    if (block.offset_ + size > kArenaBytes) refuse(ENOMEM, "this process's queues fill the mock's 512 GiB");
    arena_.at<std::byte>(block.offset_);  // If the extent cannot be mapped, let this call fail and no later one.
    unused_from_ = block.offset_ + size;
  }
  block.heap_ = this;
  return block;
}

void Heap::release(Offset offset, unsigned order) {
  const std::size_t size = std::size_t{1} << order;
  auto* memory = arena_.at<std::byte>(offset);
  if (size < kLargeBlock || ::madvise(memory, size, MADV_REMOVE) != 0) std::memset(memory, 0, size);
  free_by_order_[order].push_back(offset);
}

}  // namespace cqpoll::mock
