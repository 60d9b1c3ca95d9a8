#pragma once

#include <vector>

#include "transport/backend_api/link.h"
#include "transport/backends/rdma/local_keys.h"

namespace cqpoll::detail {

// The receive buffers of one data poller on one device. Receiving never depends on the pool: a message may keep a
// buffer only if a replacement has been found, and is copied out otherwise. The background poller makes this object,
// and then only the data poller calls it.
class ReceiveBuffers {
 public:
  // If `shared_depth` is 0 there is no shared receive queue, and this object keeps spare buffers for the links' own
  // receive queues instead. Throws Error.
  ReceiveBuffers(ProtectionDomain& domain, LocalKeys& keys, std::size_t shared_depth);

  std::uint32_t buffer_size() const { return buffer_size_; }
  // A packet of at least this many bytes may stay in its buffer.
  std::size_t zero_copy_from() const { return zero_copy_from_; }
  nic::Receive receive_into(const Block& buffer, nic::WorkId id) {
    return {id, buffer.data, buffer_size_, keys_.of(buffer)};
  }

  // The shared receive queue, or null. Each of its buffers has a numbered slot.
  nic::ReceiveQueue* shared_queue() const { return shared_queue_.get(); }
  // The slot's receive has completed. Returns the buffer's bytes, which stay until replenish() posts the slot again.
  std::byte* take_shared(std::uint32_t slot) {
    unposted_[unposted_count_++] = slot;
    return slots_[slot]->data;
  }
  // Puts a new buffer in the slot, and returns the filled buffer for a message to keep. Returns null, and changes
  // nothing, if the pool has no registered block to spare.
  [[gnu::noinline]] Block* replace_in_slot(std::uint32_t slot);
  // The shared queue grows with the sum of its links' windows, as far as its depth and the pool allow.
  void change_demand(std::ptrdiff_t packets);

  // A receive of a link's own queue has completed with `event.value` bytes in `filled`. Sets the event's data and
  // block, and returns the buffer that the link must post at once, before it grants a credit for the packet.
  BlockRef take_own(BlockRef filled, LinkEvent& event);

  bool needs_replenishing() const { return unposted_count_ >= replenish_at_; }
  // Call it once the events have been handled. Throws Error if the shared queue is left with no buffer at all.
  void replenish();

 private:
  static constexpr std::size_t kLargestRepost = 16;

  Block* replace(BlockRef& buffer);
  void add_slot(BlockRef buffer);
  void prepare(std::uint32_t slot);
  void post_whole_batches();

  LocalKeys& keys_;
  const std::uint32_t buffer_size_;
  const std::size_t zero_copy_from_;
  const std::size_t max_slots_;
  std::size_t repost_batch_ = kLargestRepost;
  std::size_t replenish_at_ = 0;  // the same, or 0 while buffers are kept for events
  std::size_t unposted_count_ = 0;
  std::size_t demand_ = 0;

  std::vector<BlockRef> slots_;          // declared before the shared queue, which must be destroyed first
  std::vector<std::uint32_t> unposted_;  // has a place for every slot
  std::vector<BlockRef> spares_;
  std::vector<BlockRef> spares_in_use_;  // hold the bytes of events, and become spares once the events are handled
  std::vector<BlockRef> replaced_;       // hold the bytes of events, and are left to the messages once those are made
  Error post_error_;
  std::unique_ptr<nic::ReceiveQueue> shared_queue_;
};

}  // namespace cqpoll::detail
