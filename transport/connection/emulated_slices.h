#pragma once

#include "transport/bulk/batch_run.h"
#include "transport/connection/tx_queue.h"

namespace cqpoll::detail {

// The slices that the peer's poller has been asked to carry out, in the order of its replies. The bytes of a write are
// copied into its request, so a batch can have its memory back at any time. Only the connection's poller may call it.
class EmulatedSlices {
 public:
  bool awaits_reply() const { return !entries_.empty(); }
  bool has_room() const { return entries_.size() < OperationHeader::kMaxOutstanding / 2; }
  // Whether a write of a batch that has failed may still land.
  bool has_abandoned_writes() const;

  // Queues the request for the batch's next slice. Throws std::bad_alloc.
  void start(BatchRun& batch, TxQueue& queue);
  // Sets `done` to the oldest slice, whose batch is null if it was abandoned. A denial fails the batch.
  Violation on_reply(Message reply, Slice& done);
  // Hands all the batch's slices back to it as lost. Their replies will be ignored.
  void abandon(BatchRun& batch) noexcept;

 private:
  struct Entry {
    Slice slice;
    bool is_read = false;
  };

  Ring<Entry> entries_;
};

}  // namespace cqpoll::detail
