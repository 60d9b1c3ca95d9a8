#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "mock_verbs/engine/arena.h"

namespace cqpoll::mock {

// Hands out the part of this process's arena that follows the tables. The node's control lock guards it.
class Heap {
 public:
  // Zeroed shared memory, aligned to a cache line.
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
    // For memory that a stopped peer may still write to when it continues: it is never used again.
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

  explicit Heap(Arena& arena) : arena_(arena) {}

  // Throws ENOMEM when the arena is used up.
  Block allocate(std::size_t bytes);

 private:
  void release(Offset offset, unsigned order);

  Arena& arena_;
  Offset unused_from_ = sizeof(Arena);
  std::array<std::vector<Offset>, 64> free_by_order_;
};

}  // namespace cqpoll::mock
