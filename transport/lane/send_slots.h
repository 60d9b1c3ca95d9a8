#pragma once

#include <algorithm>
#include <cstdint>

#include "transport/backend_api/work_request.h"
#include "transport/memory/block.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// The slots of a link's send queue. This class numbers the work requests, decides which of them are signalled, and
// keeps each request's blocks until the device has finished with them.
class SendSlots {
 public:
  explicit SendSlots(const LinkLimits& limits) : longest_signal_interval_(std::max(limits.send_depth / 4, 1U)) {
    set_depth(std::min(limits.idle_send_depth, limits.send_depth));
  }

  std::uint32_t depth() const { return depth_; }
  std::uint32_t outstanding() const { return posted_ - completed_; }
  // The depth must not be below outstanding(), and may be equal to that only if it stays as it is.
  void set_depth(std::uint32_t depth) {
    depth_ = depth;
    signal_interval_ = std::clamp(depth - depth / 8, 1U, longest_signal_interval_);
  }

  bool has_free_slot() const { return outstanding() < depth_; }
  std::uint32_t completed() const { return completed_; }
  std::uint32_t free_slots() const { return depth_ - outstanding(); }
  bool awaits_signalled_request() const { return outstanding() > unsignalled_; }
  bool is_idle() const { return posted_ == completed_; }
  bool holds_blocks() const { return !held_.empty(); }

  // The signal interval is no longer than the queue, so a full queue always has a request that will free slots.
  template <class AnyPacket>
  void take_slot(AnyPacket& packet) {
    packet.number = posted_++;
    packet.signal = ++unsignalled_ >= signal_interval_;
    if (packet.signal) unsignalled_ = 0;
  }
  void take_slots(RmaChain& chain) {
    unsignalled_ = 0;
    chain.first_number = posted_;
    posted_ = chain.last_number() + 1;
  }
  // Signals the packet that took the last slot.
  void signal(Packet& packet) {
    packet.signal = true;
    unsignalled_ = 0;
  }

  // Returns whether the latest request is unsignalled, so that only a further request would show that it is complete.
  bool signal_all_from_now() {
    longest_signal_interval_ = signal_interval_ = 1;
    return unsignalled_ != 0;
  }

  // Keeps the block for the request that will take the next slot.
  void hold(Block* block) { held_.push({posted_, share(block)}); }

  // The block of the latest call of hold() but `back`.
  Block* held_block(std::size_t back) const { return held_[held_.size() - 1 - back].block.get(); }

  void on_sent(std::uint32_t number) {
    completed_ = number + 1;
    while (!held_.empty() && is_at_or_before(held_.front().number, number)) held_.pop();
  }

 private:
  struct HeldBlock {
    std::uint32_t number;
    BlockRef block;
  };

  std::uint32_t depth_ = 0;
  std::uint32_t longest_signal_interval_;
  std::uint32_t signal_interval_ = 0;
  std::uint32_t posted_ = 0;
  std::uint32_t completed_ = 0;
  std::uint32_t unsignalled_ = 0;
  Ring<HeldBlock> held_;
};

}  // namespace cqpoll::detail
