#pragma once

#include <vector>

#include "transport/verbs/local_keys.h"

namespace cqpoll::detail {

// A failed completion promises little more than its wr_id, so that says what the request was.
struct WorkId {
  enum class Kind : std::uint16_t { shared_receive, own_receive, send, marker };
  std::uint32_t value;  // a shared receive's slot, or a request's number
  Kind kind;
  std::uint16_t link;  // tells a link from an earlier one of the same QP number
};

// The receive buffers of one poller on one device. Receiving never depends on the pool: a message may keep a buffer
// only if another has been found to take its place, and is copied out otherwise. Made off the poller, and then that
// poller's alone.
class ReceiveBuffers {
 public:
  // With `shared_depth` 0 there is no shared queue, but spares for the links' own. Throws Error.
  ReceiveBuffers(VerbsDevice& device, LocalKeys& keys, std::size_t shared_depth);

  std::uint32_t buffer_size() const { return buffer_size_; }
  ibv_srq* srq() const { return srq_.get(); }

  // A shared receive has completed with `event.value` bytes. Fills in where they are.
  void take_shared(std::uint32_t slot, LinkEvent& event) {
    empty_slots_.push_back(slot);
    event.data = slots_[slot]->data;
    event.keepable = event.value >= keep_from_ ? replace_in_slot(slot) : nullptr;
  }
  // The same for one of a link's own. Returns the buffer to post in its place, at once, before any credit is granted
  // for it.
  BlockRef take_own(BlockRef filled, LinkEvent& event);

  // The shared queue follows the sum of the windows that its links have grown by, as far as the pool allows.
  void change_demand(std::ptrdiff_t packets);

  // Once the events have been handled. Throws Error if the shared queue is left with no buffer at all.
  void replenish() {
    if (!lent_.empty() || !given_.empty()) [[unlikely]] {
      take_back();
    }
    while (empty_slots_.size() >= repost_batch_ && repost()) {
    }
  }

  ibv_sge sge_of(const Block& buffer) {
    return {reinterpret_cast<std::uintptr_t>(buffer.data), buffer_size_, keys_.of(buffer)};
  }

 private:
  static constexpr std::size_t kRepostBatch = 16;

  Block* replace(BlockRef& buffer);
  Block* replace_in_slot(std::uint32_t slot);
  void add_slot(BlockRef buffer);
  void take_back();
  bool repost();

  LocalKeys& keys_;
  const std::uint32_t buffer_size_;
  const std::size_t keep_from_;
  const std::size_t most_slots_;
  std::size_t repost_batch_ = kRepostBatch;
  std::size_t demand_ = 0;

  std::vector<BlockRef> slots_;  // declared before the queue, which must be destroyed first
  std::vector<ibv_sge> sges_;    // by slot
  std::vector<std::uint32_t> empty_slots_;
  std::vector<BlockRef> spares_;
  std::vector<BlockRef> lent_;   // spares again once the events have been handled
  std::vector<BlockRef> given_;  // replaced, and ours only until then
  SrqHandle srq_;
};

}  // namespace cqpoll::detail
