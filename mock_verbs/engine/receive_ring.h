#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "mock_verbs/engine/arena.h"

namespace cqpoll::mock {

// One posted receive. The receive's scatter list follows this structure in memory.
struct ReceiveSlot {
  static constexpr std::uint64_t posted_at(std::uint64_t position) { return position << 1 | 1; }
  static constexpr std::uint64_t claimed_by(std::uint32_t qpn) { return std::uint64_t{qpn} << 1; }
  static constexpr bool is_posted(std::uint64_t state) { return (state & 1) != 0; }

  std::atomic<std::uint64_t> state;
  std::uint32_t tag;
  std::uint32_t sge_count;

  ibv_sge* sges() { return reinterpret_cast<ibv_sge*>(this + 1); }
};

// A view of the shared half of a receive queue. The memory holds a header, then a ring that gives the order of posting,
// then the slots. Only the owner posts. Any process may claim a receive, without a lock. A claim records its queue
// pair, so a receive can still be flushed if the claiming process dies.
class ReceiveRing {
 public:
  struct Shape {
    std::uint32_t order_size = 0;  // This is a power of two.
    std::uint32_t slot_count = 0;
    std::uint32_t max_sge = 0;
    std::uint32_t pd = 0;

    std::size_t slot_bytes() const { return sizeof(ReceiveSlot) + max_sge * sizeof(ibv_sge); }
  };
  struct Header {
    Shape shape;
    std::atomic<std::uint32_t> limit;
    std::atomic<bool> limit_reached;
    // This position is only a hint. Every receive before it has been claimed.
    alignas(kCacheLine) std::atomic<std::uint64_t> head;
  };
  static constexpr std::uint32_t kNone = ~0U;

  static std::size_t bytes_for(const Shape& shape) {
    return sizeof(Header) + shape.order_size * sizeof(std::uint64_t) + shape.slot_count * shape.slot_bytes();
  }

  ReceiveRing() = default;
  explicit ReceiveRing(Header* header)
      : header_(header),
        shape_(header->shape),
        mask_(std::max(shape_.order_size, 1U) - 1),
        order_(reinterpret_cast<std::atomic<std::uint64_t>*>(header + 1)),
        slots_(reinterpret_cast<std::byte*>(order_ + shape_.order_size)) {}

  Header& header() const { return *header_; }
  const Shape& shape() const { return shape_; }
  ReceiveSlot& slot(std::uint32_t index) const {
    return *reinterpret_cast<ReceiveSlot*>(slots_ + index * shape_.slot_bytes());
  }

  // Makes a receive available to claim. The owner calls this after it has filled in the slot.
  void publish(std::uint64_t position, std::uint32_t index) const {
    // Both stores use release order, so that a process that reads either value also sees the slot's contents.
    slot(index).state.store(ReceiveSlot::posted_at(position), std::memory_order_release);
    order_[position & mask_].store((position + 1) << kIndexBits | index, std::memory_order_release);
  }

  // Claims the oldest receive for `qpn` and returns its slot index, or returns kNone. `may_take(index)` is called just
  // before each attempt, and ends the search if it returns false.
  template <class MayTake>
  std::uint32_t claim(std::uint32_t qpn, MayTake may_take) const {
    // The load of `head` here and the store below are relaxed, because the hint publishes no other data.
    for (std::uint64_t position = header_->head.load(std::memory_order_relaxed);; ++position) {
      const std::uint64_t entry = order_[position & mask_].load();
      if (entry >> kIndexBits <= position || !may_take(index_in(entry))) return kNone;
      std::uint64_t expected = ReceiveSlot::posted_at(position);
      if (!slot(index_in(entry)).state.compare_exchange_strong(expected, ReceiveSlot::claimed_by(qpn))) continue;
      header_->head.store(position + 1, std::memory_order_relaxed);
      return index_in(entry);
    }
  }

  // Call this after a claim. If fewer receives are left than the armed limit, disarms the limit and returns true.
  bool check_limit() const {
    // Relaxed order is enough, because `head` is only a hint and publishes no other data.
    const std::uint64_t head = header_->head.load(std::memory_order_relaxed);
    __builtin_prefetch(&slot(index_in(order_[(head + 1) & mask_].load())), 1);
    const std::uint32_t limit = header_->limit.load();
    if (limit == 0) return false;
    const std::uint64_t last_needed = head + limit - 1;
    if (order_[last_needed & mask_].load() >> kIndexBits > last_needed) return false;
    if (header_->limit.exchange(0) == 0) return false;
    header_->limit_reached.store(true);
    return true;
  }

 private:
  static constexpr unsigned kIndexBits = 16;
  static std::uint32_t index_in(std::uint64_t entry) { return entry & ((1U << kIndexBits) - 1); }

  Header* header_ = nullptr;
  Shape shape_;
  std::uint64_t mask_ = 0;
  // Each entry holds the position plus one in its high bits, and the slot's index in its low kIndexBits bits.
  std::atomic<std::uint64_t>* order_ = nullptr;
  std::byte* slots_ = nullptr;
};

}  // namespace cqpoll::mock
