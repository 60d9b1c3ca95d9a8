#pragma once

#include <sanitizer/asan_interface.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include "cqpoll/message.h"

// Blocks, the reference-counted buffers that messages are made of, and each thread's cache of free blocks. The pool
// behind the caches is in pool.h. Any thread may call all of this.
namespace cqpoll::detail {

class RegisteredMemory;

inline constexpr std::size_t kRegionBytes = std::size_t{2} << 20;
inline constexpr std::size_t kSmallestBlock = 128;
inline constexpr std::size_t kLargestBlock = kRegionBytes / 2;
inline constexpr std::size_t kSizeClasses = std::bit_width(kLargestBlock / kSmallestBlock);

// The index of a retired region is used again, so the generation tells the regions with one index apart.
struct RegionId {
  static constexpr std::uint32_t kNotPooled = ~0U;

  std::uint32_t index = 0;
  std::uint32_t generation = kNotPooled;
};

// A block is pooled, in an overflow region, or borrowed.
struct Block {
  std::atomic<std::uint32_t> references{1};  // a free block keeps a count of 1, ready for its next owner
  std::uint32_t capacity = 0;
  std::uint32_t size_class = kSizeClasses;  // only a pooled block has a lower value
  RegionId region;
  std::byte* data = nullptr;
  Block* next_free = nullptr;

  bool is_pooled() const { return size_class != kSizeClasses; }
  bool is_borrowed() const { return capacity == 0; }
  // Acquire: the earlier holders have finished with the bytes before the last holder changes them.
  bool has_one_holder() const { return references.load(std::memory_order_acquire) == 1; }
  // Relaxed: the caller holds a reference already, so the block cannot be freed meanwhile.
  void hold() { references.fetch_add(1, std::memory_order_relaxed); }
};

// A block whose bytes belong to the user. Its capacity is 0, so that nothing is appended there.
struct BorrowedBlock : Block {
  std::shared_ptr<const RegisteredMemory> memory;
  std::function<void()> on_release;
};

struct BlockCache {
  Block* top = nullptr;
  std::uint32_t room = 0;  // 0 before the thread first uses the pool, and again once the thread is ending
};

// One cache for each size class, and a last one for all other blocks, which never has room. The array is trivially
// destructible, so it still works in the destructors of statics and thread_locals. It is not an inline variable,
// because the loader would share that between two plug-ins that each have a pool of their own.
extern constinit thread_local std::array<BlockCache, kSizeClasses + 1> block_caches;

// The slow paths, for a cache that is empty or full. pool.cc defines them.
[[gnu::noinline]] Block* take_from_pool(std::size_t size_class) noexcept;
[[gnu::noinline]] Block* take_overflow_block(std::size_t size_class);
[[gnu::noinline]] void return_to_pool(Block* block) noexcept;

constexpr std::size_t size_of_class(std::size_t size_class) { return kSmallestBlock << size_class; }

constexpr std::size_t size_class_of(std::size_t bytes) {
  return bytes <= kSmallestBlock ? 0 : std::bit_width((bytes - 1) / kSmallestBlock);
}

// `bytes` is at most kLargestBlock. Returns null at the pool's limit, and on a poller while the pool has yet to grow.
[[gnu::always_inline]] inline Block* allocate_pooled_block(std::size_t bytes) {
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

// Takes the block from the pool, or else from an overflow region. Throws std::bad_alloc.
[[gnu::always_inline]] inline Block* allocate_block(std::size_t bytes) {
  Block* block = allocate_pooled_block(bytes);
  return block != nullptr ? block : take_overflow_block(size_class_of(bytes));
}

// For a block that has no other holder.
[[gnu::always_inline]] inline void free_block(Block* block) noexcept {
  ASAN_POISON_MEMORY_REGION(block->data, block->capacity);
  BlockCache& cache = block_caches[block->size_class];
  if (cache.room == 0) [[unlikely]] {
    return_to_pool(block);
    return;
  }
  block->next_free = cache.top;
  cache.top = block;
  --cache.room;
}

[[gnu::noinline]] inline void release_shared_block(Block* block) noexcept {
  if (block->references.fetch_sub(1) != 1) return;
  block->references.store(1, std::memory_order_relaxed);  // relaxed: no other thread holds the block
  free_block(block);
}

[[gnu::always_inline]] inline void release_block(Block* block) noexcept {
  block->has_one_holder() ? free_block(block) : release_shared_block(block);
}

struct ReleaseBlock {
  void operator()(Block* block) const noexcept { release_block(block); }
};
using BlockRef = std::unique_ptr<Block, ReleaseBlock>;

inline BlockRef share(Block* block) {
  block->hold();
  return BlockRef(block);
}

// What an entry of a send queue stands for.
enum class MessageKind : std::uint32_t {
  user,
  operation,  // the request or the reply of a read or a write
  bundle,     // several small messages of the user's, which have been written as frames into one block
};

// The transport's access to the blocks of a Message.
struct MessageBlocks {
  static const Piece& piece(const Message& message, std::size_t index) { return message.pieces()[index]; }

  // The message takes a reference of its own to the piece's block.
  static void append_shared(Message& message, Piece piece) {
    piece.block->hold();
    message.push(piece);
  }

  static Message borrow(std::span<const std::byte> bytes, std::shared_ptr<const RegisteredMemory> memory,
                        std::function<void()> on_release);

  // What a piece adds to Message::footprint(), unless the previous piece is in the same block.
  static std::size_t footprint(const Piece& piece) {
    return piece.block->is_borrowed() ? sizeof(BorrowedBlock) + piece.size : sizeof(Block) + piece.block->capacity;
  }
  static std::size_t added_footprint(const Message& message, const Piece& next) {
    const bool is_in_last_block = !message.empty() && piece(message, message.piece_count() - 1).block == next.block;
    return is_in_last_block ? 0 : footprint(next);
  }
  // Like Message::footprint(), but inline for the send path.
  static std::size_t footprint(const Message& message) {
    return message.chain_.count == 1 ? footprint(message.chain_.first) : message.footprint();
  }

  static MessageKind kind(const Message& message) { return MessageKind{message.chain_.kind}; }
  static void set_kind(Message& message, MessageKind kind) { message.chain_.kind = static_cast<std::uint32_t>(kind); }

  // `frames` lies in `block`.
  static Message make_bundle(BlockRef block, std::span<std::byte> frames) noexcept {
    Message bundle;
    bundle.chain_ = {{block.release(), frames.data(), frames.size()}, frames.size(), 1};
    set_kind(bundle, MessageKind::bundle);
    return bundle;
  }
  // The message must have exactly one piece, whose block has that many bytes.
  static void resize_single_piece(Message& message, std::size_t size) noexcept {
    message.chain_.first.size = message.chain_.size = size;
  }
  static const Piece& single_piece(const Message& message) { return message.chain_.first; }

  // Like `message = {}`, but inline for the send path. The message must have exactly one piece.
  static void clear_single_piece(Message& message) noexcept {
    Block* block = message.chain_.first.block;
    message.chain_ = {};
    release_block(block);
  }

  // The message must be empty, and the bytes must fit in one block. The chain is set before the copy and as a whole, so
  // that the wide loads of a move find their values in the store buffer.
  [[gnu::always_inline]] static void copy_into(Message& message, std::span<const std::byte> bytes) {
    if (bytes.empty()) return;
    Block* block = allocate_block(bytes.size());
    message.chain_ = {{block, block->data, bytes.size()}, bytes.size(), 1};
    std::memcpy(block->data, bytes.data(), bytes.size());
  }
  // Like Message(bytes), but inline for the receive path. The bytes must fit in one block.
  [[gnu::always_inline]] static Message copy_of(std::span<const std::byte> bytes) {
    Message message;
    copy_into(message, bytes);
    return message;
  }
};

}  // namespace cqpoll::detail
