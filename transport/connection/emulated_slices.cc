#include "transport/connection/emulated_slices.h"

#include "transport/connection/served_operations.h"

namespace cqpoll::detail {

bool EmulatedSlices::has_abandoned_writes() const {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].slice.batch == nullptr && !entries_[index].is_read) return true;
  }
  return false;
}

void EmulatedSlices::start(BatchRun& batch, TxQueue& queue) {
  using Kind = OperationHeader::Kind;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): it is large
  std::array<RemotePiece, OperationHeader::kMaxPieces> pieces;
  constexpr std::uint64_t kMostBytes = OperationHeader::kMaxBytes - sizeof(pieces);
  entries_.reserve(entries_.size() + 1);
  std::size_t count = 0;
  const Slice slice = batch.take_slice({pieces.size(), kMostBytes, kMostBytes}, [&](const PieceList::Piece& piece) {
    pieces[count++] = {piece.remote_offset, piece.length};
  });
  entries_.push({slice, batch.is_read()});

  Message request = message_of({batch.is_read() ? Kind::read_pieces : Kind::write_pieces,
                                static_cast<std::uint32_t>(slice.range.bytes), batch.key().fixed.token, count});
  request.append(std::as_bytes(std::span(pieces.data(), count)));
  if (!batch.is_read()) {
    batch.for_each_piece(slice, [&](const PieceList::Piece& piece) {
      request.append({batch.local_bytes() + piece.local_offset, piece.length});
    });
  }
  queue.push_operation(std::move(request));
}

Violation EmulatedSlices::on_reply(Message reply, Slice& done) {
  if (entries_.empty()) return "it answers a request that was not made";
  const Entry entry = entries_.front();
  const bool is_denied = header_of(reply).kind == OperationHeader::Kind::pieces_denied;
  reply.drop_front(sizeof(OperationHeader));
  if (reply.size() != (entry.is_read && !is_denied ? entry.slice.range.bytes : 0))
    return "an answer has the wrong length";
  entries_.pop();
  done = entry.slice;
  BatchRun* batch = done.batch;
  if (batch == nullptr) return nullptr;
  if (is_denied) {
    batch->fail(make_error(
        [] { return Error(Errc::access_denied, "the peer refused the batch's key; has it revoked that memory?"); }));
    done.range.bytes = 0;
  } else if (entry.is_read) {
    batch->for_each_piece(done, [&](const PieceList::Piece& piece) {
      reply.drop_front(reply.copy_to({batch->local_bytes() + piece.local_offset, piece.length}));
    });
  }
  return nullptr;
}

void EmulatedSlices::abandon(BatchRun& batch) noexcept {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Slice& slice = entries_[index].slice;
    if (slice.batch == &batch) std::exchange(slice.batch, nullptr)->on_slice_lost(slice.range);
  }
}

}  // namespace cqpoll::detail
