#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "mock_verbs/engine/arena_mapping.h"

namespace cqpoll::mock {

// Allocates from the part of this process's arena that follows the Arena structure. The node's control lock guards the
// heap, so also hold that lock to destroy a Block.
class Heap {
 public:
  // Owns a piece of shared memory, which starts as zeros and is aligned to a cache line.
  class Block {
   public:
    Block() = default;
    Block(Block&& other) noexcept { swap(other); }
    Block& operator=(Block other) noexcept {
      swap(other);
      return *this;
    }
    ~Block() {
      if (heap_ != nullptr) heap_->release(offset_, order_);
    }

    Offset offset() const { return offset_; }
    // Leaks the memory, so that it is never used again. Call this if a stopped peer may still write there when it
    // continues.
    void abandon() { heap_ = nullptr; }

   private:
    friend Heap;
    void swap(Block& other) {
      std::swap(heap_, other.heap_);
      std::swap(offset_, other.offset_);
      std::swap(order_, other.order_);
    }

    Heap* heap_ = nullptr;
    Offset offset_ = 0;
    unsigned order_ = 0;
  };

  explicit Heap(ArenaMapping& arena) : arena_(arena) {}

  // Throws ENOMEM when the arena is used up.
  Block allocate(std::size_t bytes);
  // Whether the process has so many queues that a new one should take no more than it needs.
  bool is_crowded() const { return unused_from_ > kExtentBytes / 2; }

 private:
  void release(Offset offset, unsigned order);

  ArenaMapping& arena_;
  Offset unused_from_ = sizeof(Arena);
  std::array<std::vector<Offset>, 64> free_by_order_;
};

}  // namespace cqpoll::mock
