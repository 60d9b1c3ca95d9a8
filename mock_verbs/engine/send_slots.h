#pragma once

#include <atomic>
#include <cstdint>

namespace cqpoll::mock {

// Counts the occupied slots of a send queue. A request takes a slot when it is posted, and keeps the slot until its
// completion, or a later completion of the same queue, has been polled.
//
// The send queue owns this object, and calls it with the queue pair's lock held. Only retire() is different: the
// completion queue calls it on whichever thread polls.
class SendSlots {
 public:
  explicit SendSlots(std::uint32_t capacity) : capacity_(capacity) {}

  std::uint32_t free_count() const { return capacity_ - (posted_ - retired_.load()); }
  bool is_empty() const { return free_count() == capacity_; }
  // The number of requests posted since the last reset. It wraps around.
  std::uint32_t posted() const { return posted_; }
  void take() { ++posted_; }

  // Frees the slots of the first `count` requests since the last reset.
  void retire(std::uint32_t count) { retired_.store(count); }

  void reset() {
    posted_ = 0;
    retired_.store(0);
  }

 private:
  const std::uint32_t capacity_;
  std::uint32_t posted_ = 0;
  std::atomic<std::uint32_t> retired_{0};
};

}  // namespace cqpoll::mock
