#pragma once

#include <sanitizer/asan_interface.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

// The process's buffer pool: regions that devices register, carved into blocks of power-of-two sizes, with a cache for
// each thread. It is never destroyed, so a message may outlive everything else. All of it is safe on any thread.
namespace cqpoll::detail {

inline constexpr std::size_t kRegionBytes = std::size_t{2} << 20;
inline constexpr std::size_t kSmallestBlock = 128;
inline constexpr std::size_t kLargestBlock = kRegionBytes / 2;
inline constexpr std::size_t kSizeClasses = std::bit_width(kLargestBlock / kSmallestBlock);

struct Block {
  std::atomic<std::uint32_t> references{1};  // a free block rests at 1, ready for its next owner
  std::uint32_t capacity = 0;
  std::uint32_t region = 0;
  std::uint32_t size_class = 0;
  std::byte* data = nullptr;
  Block* next_free = nullptr;

  // Acquire: what earlier holders did with the bytes is over before the last one changes them.
  bool has_one_holder() const { return references.load(std::memory_order_acquire) == 1; }
  // Relaxed: the caller holds a reference already.
  void hold() { references.fetch_add(1, std::memory_order_relaxed); }
};

struct BlockCache {
  Block* top = nullptr;
  std::uint32_t room = 0;  // none before the thread's first use of the pool, and none again once it is ending
};
// Trivially destructible, so it still works in the destructors of statics and thread_locals.
inline constinit thread_local std::array<BlockCache, kSizeClasses> block_caches{};

// What happens when the cache is empty, or full.
Block* take_from_pool(std::size_t size_class);
void return_to_pool(Block* block) noexcept;

// `bytes` is at most kLargestBlock. Throws std::bad_alloc.
inline Block* allocate_block(std::size_t bytes) {
  const std::size_t size_class = bytes <= kSmallestBlock ? 0 : std::bit_width((bytes - 1) / kSmallestBlock);
  BlockCache& cache = block_caches[size_class];
  Block* block = cache.top;
  if (block != nullptr) [[likely]] {
    cache.top = block->next_free;
    ++cache.room;
  } else {
    block = take_from_pool(size_class);
  }
  ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
  return block;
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

// Page-aligned in start and length.
std::span<std::byte> pool_region(std::uint32_t index);

}  // namespace cqpoll::detail
