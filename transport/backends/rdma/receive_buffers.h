#pragma once

#include <vector>

#include "transport/backends/rdma/local_keys.h"

namespace cqpoll::detail {

// The receive buffers of one poller on one device. Receiving never depends on the pool: a message may keep a buffer
// only if another has been found to take its place, and is copied out otherwise. Made off the poller, and then that
// poller's alone.
class ReceiveBuffers {
 public:
  // With `shared_depth` 0 there is no shared queue, but spares for the links' own. Throws Error.
  ReceiveBuffers(Device& device, LocalKeys& keys, nic::CompletionQueue& completions, std::size_t shared_depth);

  std::uint32_t buffer_size() const { return buffer_size_; }
  nic::ReceiveQueue* shared_queue() const { return shared_queue_.get(); }

  // A shared receive has completed with `event.value` bytes. Fills in where they are.
  void take_shared(std::uint32_t slot, LinkEvent& event) {
    event.data = receives_[slot].data;
    event.keepable = event.value >= keep_from_ ? replace_in_slot(slot) : nullptr;
    to_post_.push_back(receives_[slot]);
  }
  // The same for one of a link's own. Returns the buffer to post in its place, at once, before any credit is granted
  // for it.
  BlockRef take_own(BlockRef filled, LinkEvent& event);

  // The shared queue follows the sum of the windows that its links have grown by, as far as the pool allows.
  void change_demand(std::ptrdiff_t packets);

  bool needs_replenishing() const { return to_post_.size() >= repost_batch_ || !given_.empty() || !lent_.empty(); }
  // Once the events have been handled. Throws Error if the shared queue is left with no buffer at all.
  void replenish() {
    if (!lent_.empty() || !given_.empty()) [[unlikely]] {
      take_back();
    }
    while (to_post_.size() >= repost_batch_ && repost()) {
    }
  }

  nic::Receive receive_into(const Block& buffer, nic::WorkId id) {
    return {id, buffer.data, buffer_size_, keys_.of(buffer)};
  }

 private:
  static constexpr std::size_t kRepostBatch = nic::ReceiveQueue::kMaxBatch;

  Block* replace(BlockRef& buffer);
  [[gnu::noinline]] Block* replace_in_slot(std::uint32_t slot);
  void add_slot(BlockRef buffer);
  void take_back();
  bool repost();

  LocalKeys& keys_;
  const std::uint32_t buffer_size_;
  const std::size_t keep_from_;
  const std::size_t most_slots_;
  std::size_t repost_batch_ = kRepostBatch;
  std::size_t demand_ = 0;

  std::vector<BlockRef> slots_;         // declared before the queue, which must be destroyed first
  std::vector<nic::Receive> receives_;  // by slot
  std::vector<nic::Receive> to_post_;
  std::vector<BlockRef> spares_;
  std::vector<BlockRef> lent_;   // spares again once the events have been handled
  std::vector<BlockRef> given_;  // replaced, and ours only until then
  Error refusal_;
  std::unique_ptr<nic::ReceiveQueue> shared_queue_;
};

}  // namespace cqpoll::detail
