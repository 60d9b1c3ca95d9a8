#pragma once

#include <sanitizer/asan_interface.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "cqpoll/poller.h"

// The process's buffer pool: regions that devices register, carved into blocks of power-of-two sizes, with a cache for
// each thread. It is never destroyed, so a message may outlive everything else. All of it is safe on any thread.
namespace cqpoll::detail {

class RegisteredMemory;

inline constexpr std::size_t kRegionBytes = std::size_t{2} << 20;
inline constexpr std::size_t kSmallestBlock = 128;
inline constexpr std::size_t kLargestBlock = kRegionBytes / 2;
inline constexpr std::size_t kSizeClasses = std::bit_width(kLargestBlock / kSmallestBlock);

struct Block {
  static constexpr std::uint32_t kNoRegion = ~0U;

  std::atomic<std::uint32_t> references{1};  // a free block rests at 1, ready for its next owner
  std::uint32_t capacity = 0;
  std::uint32_t region = kNoRegion;
  std::uint32_t size_class = kSizeClasses;
  std::byte* data = nullptr;
  Block* next_free = nullptr;

  bool is_pooled() const { return region != kNoRegion; }
  // Acquire: what earlier holders did with the bytes is over before the last one changes them.
  bool has_one_holder() const { return references.load(std::memory_order_acquire) == 1; }
  // Relaxed: the caller holds a reference already.
  void hold() { references.fetch_add(1, std::memory_order_relaxed); }
};

// Every block that is not pooled: bytes on the heap, or a user's own. The latter have no capacity, so nothing appends
// there.
struct UnpooledBlock : Block {
  std::unique_ptr<std::byte[]> heap;
  std::shared_ptr<const RegisteredMemory> memory;
  std::function<void()> on_release;
};

struct BlockCache {
  Block* top = nullptr;
  std::uint32_t room = 0;  // none before the thread's first use of the pool, and none again once it is ending
};

// Trivially destructible, so it still works in the destructors of statics and thread_locals. The last, for loose
// blocks, never has room.
inline constinit thread_local std::array<BlockCache, kSizeClasses + 1> block_caches{};

// What happens when the cache is empty, or full.
[[gnu::noinline]] Block* take_from_pool(std::size_t size_class);
[[gnu::noinline]] Block* make_heap_block(std::size_t bytes);
[[gnu::noinline]] void return_to_pool(Block* block) noexcept;

constexpr std::size_t size_class_of(std::size_t bytes) {
  return bytes <= kSmallestBlock ? 0 : std::bit_width((bytes - 1) / kSmallestBlock);
}

// `bytes` is at most kLargestBlock. Null at the pool's limit, and on a poller while the pool has yet to grow.
inline Block* allocate_pooled_block(std::size_t bytes) {
  BlockCache& cache = block_caches[size_class_of(bytes)];
  Block* block = cache.top;
  if (block == nullptr) [[unlikely]] {
    return take_from_pool(size_class_of(bytes));
  }
  cache.top = block->next_free;
  ++cache.room;
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return block;
}

// From the pool, or else from the heap. Throws std::bad_alloc.
inline Block* allocate_block(std::size_t bytes) {
  Block* block = allocate_pooled_block(bytes);
  return block != nullptr ? block : make_heap_block(bytes);
}

inline void release_block(Block* block) noexcept {
  if (!block->has_one_holder()) {
    if (block->references.fetch_sub(1) != 1) return;
    block->references.store(1, std::memory_order_relaxed);  // relaxed: nobody else holds it
  }
  ASAN_POISON_MEMORY_REGION(block->data, block->capacity);
  BlockCache& cache = block_caches[block->size_class];
  if (cache.room == 0) [[unlikely]] {
    return return_to_pool(block);
  }
  block->next_free = cache.top;
  cache.top = block;
  --cache.room;
}

struct ReleaseBlock {
  void operator()(Block* block) const noexcept { release_block(block); }
};
using BlockRef = std::unique_ptr<Block, ReleaseBlock>;

inline BlockRef share(Block* block) {
  block->hold();
  return BlockRef(block);
}

// For what a queue cannot do without: it may use the part of the pool that messages may not. Not on a data poller.
// Throws Error at the limit.
BlockRef allocate_reserved_block(std::size_t bytes);

// Page-aligned in start and length.
std::span<std::byte> pool_region(std::uint32_t index);

// While one exists, other pollers leave it to this one to map new regions.
class PoolGrower {
 public:
  explicit PoolGrower(PollerHandle poller);
  PoolGrower(const PoolGrower&) = delete;
  ~PoolGrower();

 private:
  const PollerHandle poller_;
};

}  // namespace cqpoll::detail
