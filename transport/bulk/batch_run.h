#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "cqpoll/connection.h"
#include "runtime/out_of_memory.h"
#include "transport/lane/lane.h"
#include "transport/memory/registered_memory.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// The keys under which the two devices of a lane know the two sides' memory.
struct RmaKeys {
  static std::optional<RmaKeys> on(const Lane& lane, const RegisteredMemory& memory, const RemoteKey& key) {
    const std::optional<MemoryKey> local = memory.key_on(lane.config().own_device);
    const std::optional<MemoryKey> remote = key_in(key.devices, lane.config().peer_device);
    if (!local || !remote || lane.limits().rma_bytes == 0) return std::nullopt;
    return RmaKeys{*local, key.region(*remote)};
  }

  MemoryKey local;
  RemoteRegion remote;
};

// Consecutive bytes of a batch's pieces.
struct PieceRange {
  std::size_t piece = 0;
  std::uint64_t skipped = 0;  // bytes of that piece
  std::uint64_t bytes = 0;
};

class BatchRun;

// The part of a batch that is started at once, and is done again as a whole if its rail fails.
struct Slice {
  BatchRun* batch = nullptr;
  PieceRange range;
};

struct SliceLimits {
  std::size_t requests;
  std::uint64_t bytes;
  std::uint64_t bytes_of_request;
};

// A batch that a connection has taken, and how far it has come. It hands out slices, and counts them back in. Once it
// has reached the connection's poller, only that poller may call it.
class BatchRun : public std::enable_shared_from_this<BatchRun> {
 public:
  struct Transfer {
    bool is_read = false;
    RemoteKey key;
    std::shared_ptr<const RegisteredMemory> memory;
    std::uint64_t bytes = 0;
  };

  BatchRun(Transfer transfer, Batch&& given)
      : batch(std::move(given)), transfer_(std::move(transfer)), rest_{0, 0, transfer_.bytes} {}

  bool is_read() const { return transfer_.is_read; }
  const RemoteKey& key() const { return transfer_.key; }
  const std::shared_ptr<const RegisteredMemory>& memory() const { return transfer_.memory; }
  std::byte* local_bytes() const { return transfer_.memory->bytes().data(); }
  std::uint64_t bytes() const { return transfer_.bytes; }
  std::optional<RmaKeys> keys_on(const Lane& lane) const { return RmaKeys::on(lane, *transfer_.memory, transfer_.key); }

  bool has_begun() const { return rest_.bytes != transfer_.bytes; }
  bool has_slice() const { return !error_ && (rest_.bytes != 0 || !again_.empty()); }
  bool has_slices_out() const { return slices_out_ != 0; }
  const Error& error() const { return error_; }
  // The first error is kept. No further slice is handed out.
  void fail(const Error& error) noexcept {
    if (!error_) error_ = error;
  }

  // At most this many requests are left, unless pieces have to be cut.
  std::size_t pieces_left() const { return batch.pieces.pieces().size() - (again_.empty() ? rest_ : again_[0]).piece; }
  // Calls `visit` with each request of the next slice, as a PieceList::Piece.
  template <class Visit>
  Slice take_slice(const SliceLimits& limits, Visit visit) {
    PieceRange& from = again_.empty() ? rest_ : again_.front();
    Slice slice{this, from};
    from = walk(from, limits, visit);
    slice.range.bytes -= from.bytes;
    if (!again_.empty() && from.bytes == 0) again_.pop();
    ++slices_out_;
    return slice;
  }
  template <class Visit>
  void for_each_piece(const Slice& slice, Visit visit) const {
    walk(slice.range, {SIZE_MAX, UINT64_MAX, UINT64_MAX}, visit);
  }

  void on_slice_done() noexcept {
    --slices_out_;
    losses_in_a_row_ = 0;
  }
  void on_slice_lost(PieceRange range) noexcept {
    --slices_out_;
    if (!error_ && !unless_out_of_memory([&] { again_.push(PieceRange(range)); })) fail(out_of_memory());
  }
  // A lane has failed while a slice of this batch was its oldest. If that keeps happening, the batch is the cause.
  void on_lane_lost(const Error& cause) noexcept {
    constexpr unsigned kMostLosses = 32;
    if (++losses_in_a_row_ == kMostLosses) fail(cause);
  }

  Batch batch;

 private:
  // Returns what is left of `range`.
  template <class Visit>
  PieceRange walk(PieceRange range, const SliceLimits& limits, Visit& visit) const {
    const PieceList::Piece* const first = batch.pieces.pieces().data();
    const PieceList::Piece* piece = first + range.piece;
    const std::uint64_t allowed = std::min(range.bytes, limits.bytes);
    std::uint64_t left = allowed;
    for (std::size_t count = 0; count < limits.requests && left != 0; ++count) {
      const std::uint64_t length = std::min(std::min(piece->length - range.skipped, left), limits.bytes_of_request);
      visit(PieceList::Piece{piece->local_offset + range.skipped, piece->remote_offset + range.skipped, length});
      left -= length;
      range.skipped += length;
      if (range.skipped == piece->length) {
        ++piece;
        range.skipped = 0;
      }
    }
    return {static_cast<std::size_t>(piece - first), range.skipped, range.bytes - (allowed - left)};
  }

  const Transfer transfer_;
  PieceRange rest_;         // what has never been handed out
  Ring<PieceRange> again_;  // the slices that were lost
  std::size_t slices_out_ = 0;
  unsigned losses_in_a_row_ = 0;
  Error error_;
};

}  // namespace cqpoll::detail
