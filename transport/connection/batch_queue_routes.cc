// How the slices of batches find their way to the peer.
#include "transport/connection/batch_queue.h"

namespace cqpoll::detail {
namespace {

Error needs_device(const BatchRun& batch, bool has_waited_for_rail) {
  const bool is_on_gpu = batch.memory()->is_on_gpu() || batch.key().is_on_gpu();
  return {Errc::needs_device,
          std::string(has_waited_for_rail ? "no rail could be made for the batch"
                                          : "the connection's devices cannot reach both sides' memory") +
              (is_on_gpu ? ", and the CPU cannot copy GPU memory" : ", and allow_emulation forbids copying it") +
              "; it needs verbs or URMA, with the memory registered on the devices that the connection uses"};
}

}  // namespace

void BatchQueue::advance(const Carriers& carriers) {
  if (carriers.rails != nullptr) carriers.rails->collect_slices();
  while (!unrouted_.empty()) route(unrouted_.front(), carriers);
  lacks_rail_ = false;
  start_slices(for_rails_, carriers, [&](QueuedBatch& batch) { return start_on_rail(batch, carriers); });
  start_slices(for_emulation_, carriers, [this](QueuedBatch& batch) { return start_emulated(batch); });
  start_slices(for_operations_, carriers, [this](QueuedBatch& batch) { return start_operation(batch); });
  if (carriers.rails != nullptr) carriers.rails->ask_for_receipts();
  if (sender_.is_running()) end_finished();
}

// A rail between the devices of the messages can be expected, even if there is none now.
bool BatchQueue::may_use_rails(const QueuedBatch& batch, const Carriers& carriers) const {
  if (carriers.rails == nullptr) return false;
  const bool may_wait = !is_stopping_ && time_without_rail_ < options_.peer_timeout * 3 / 4;
  return carriers.rails->can_carry(batch) || (may_wait && batch.keys_on(carriers.message_lane));
}

void BatchQueue::route(QueuedBatch& batch, const Carriers& carriers) {
  const bool has_keys = batch.keys_on(carriers.message_lane).has_value();
  const bool may_be_emulated = options_.allow_emulation && !batch.memory()->is_on_gpu() && !batch.key().is_on_gpu();
  Waiting* way = nullptr;
  if (!carriers.has_bulk_peer) {
    way = has_keys || may_be_emulated ? &for_operations_ : nullptr;
  } else if (may_use_rails(batch, carriers)) {
    carriers.rails->want_rails();
    way = &for_rails_;
  } else if (may_be_emulated) {
    way = &for_emulation_;
  }
  if (way == nullptr) return fail(batch, needs_device(batch, has_keys));
  batch.waiting_hook_.unlink();
  way->push_back(batch);
}

// A write must not be passed by a late one that a failed batch has left behind.
bool BatchQueue::must_wait(const QueuedBatch& batch, const Carriers& carriers) const {
  return !batch.is_read() &&
         (emulated_.has_abandoned_writes() || (carriers.rails != nullptr && carriers.rails->has_abandoned_writes()));
}

// `start` returns false if the batch has to wait, and with it those behind it.
template <class Start>
void BatchQueue::start_slices(Waiting& waiting, const Carriers& carriers, Start start) {
  constexpr int kSlicesInTurn = 4;
  for (int started = 0; !waiting.empty() && sender_.is_running(); ++started) {
    if (started == kSlicesInTurn) return shard_.schedule_next_turn(connection_);
    QueuedBatch& batch = waiting.front();
    if (!batch.has_slice()) {
      review(batch);  // a lane has failed it
      continue;
    }
    if (must_wait(batch, carriers) || !start(batch)) return;
    if (waiting.empty() || &waiting.front() != &batch) continue;
    waiting.pop_front();
    if (batch.has_slice()) waiting.push_back(batch);
  }
}

bool BatchQueue::start_on_rail(QueuedBatch& batch, const Carriers& carriers) {
  if (carriers.rails->post_slice(batch)) {
    time_without_rail_ = {};
    return true;
  }
  if (may_use_rails(batch, carriers)) {
    lacks_rail_ = !carriers.rails->can_carry(batch);
    return false;
  }
  route(batch, carriers);
  return true;
}

bool BatchQueue::start_emulated(QueuedBatch& batch) {
  if (!emulated_.has_room()) return false;
  if (!std::exchange(batch.was_emulated_, true)) record_.emulated_operations.add(1);
  emulated_.start(batch, sender_.queue_of(kBatchStream));
  return true;
}

// The operation counts its own bytes.
bool BatchQueue::start_operation(QueuedBatch& batch) {
  constexpr std::uint64_t kMostBytes = 1 << 20;
  if (operations_out_ == 2 * OperationHeader::kMaxOutstanding) return false;
  const auto operation = std::make_shared<Operation>(
      Operation{.is_read = batch.is_read(), .key = batch.key(), .memory = batch.memory(), .batch = &batch});
  operation->done = [this, &batch](const Error& error) {
    --operations_out_;
    if (error) batch.fail(error);
    on_slice_done({&batch, {}});
  };
  sender_.add_operation(operation);
  ++operations_out_;
  batch.take_slice({1, kMostBytes, kMostBytes}, [&](const PieceList::Piece& piece) {
    operation->offset = piece.remote_offset;
    operation->bytes = {batch.local_bytes() + piece.local_offset, piece.length};
  });
  return true;
}

void BatchQueue::check() noexcept {
  if (!lacks_rail_) return;
  time_without_rail_ += check_interval_of(options_);
  shard_.schedule_transmit(connection_);
}

void BatchQueue::stop_waiting_for_rails() noexcept {
  if (!std::exchange(is_stopping_, true)) shard_.schedule_transmit(connection_);
}

}  // namespace cqpoll::detail
