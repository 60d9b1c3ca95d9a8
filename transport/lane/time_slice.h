#pragma once

#include <atomic>

namespace cqpoll::detail {

// Decides whether a shard hands messages to their handlers as they arrive. It does so until the watchdog finds handlers
// running and ends the slice. Packets then go to their lanes' backlogs, which the shard serves in turn until all are
// empty. So a poller that keeps up reads no clock, and one that does not still answers its peers.
//
// Every access is relaxed, because the bits only choose between two correct ways to deliver.
class TimeSlice {
 public:
  // Any thread.
  void expire() { bits_.fetch_or(kExpired, std::memory_order_relaxed); }

  // Only the shard's poller may make the remaining calls.

  // Whether a packet that has just arrived must go to the backlog.
  bool defers_new_packets() const { return bits() != 0; }
  // Whether a lane must stop after the frame that it has just delivered.
  bool interrupts_packet() const { return (bits() & (kExpired | kFrameByFrame)) != 0; }

  // Returns whether the slice had expired, and begins a new one.
  bool begin_round_robin() { return (bits_.exchange(kRoundRobin, std::memory_order_relaxed) & kExpired) != 0; }
  void set_frame_by_frame(bool is_on) { is_on ? set(kFrameByFrame) : clear(kFrameByFrame); }
  void end_round_robin() { clear(kRoundRobin | kFrameByFrame); }

 private:
  static constexpr unsigned kExpired = 1;
  static constexpr unsigned kRoundRobin = 2;
  static constexpr unsigned kFrameByFrame = 4;

  unsigned bits() const { return bits_.load(std::memory_order_relaxed); }
  void set(unsigned bits) { bits_.fetch_or(bits, std::memory_order_relaxed); }
  void clear(unsigned bits) { bits_.fetch_and(~bits, std::memory_order_relaxed); }

  std::atomic<unsigned> bits_{0};
};

}  // namespace cqpoll::detail
