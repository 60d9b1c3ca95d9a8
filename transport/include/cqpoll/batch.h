#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stop_token>
#include <utility>
#include <vector>

#include "cqpoll/message.h"

namespace cqpoll {

// Pages of one side's memory. The page with index `i` begins at `offset + i * stride`.
struct Pages {
  std::span<const std::uint32_t> indices;
  std::uint64_t stride = 0;
  std::uint64_t offset = 0;
};

// The pieces of a batch. Offsets count from the start of this side's Memory, and of the peer's Exposure. A piece that
// continues the previous one on both sides is merged with it. Calls that add pieces may throw std::bad_alloc.
class PieceList {
 public:
  struct Piece {
    std::uint64_t local_offset = 0;
    std::uint64_t remote_offset = 0;
    std::uint64_t length = 0;
  };

  PieceList() = default;
  PieceList(const PieceList&) = default;
  // It leaves `other` empty, and ready for new pieces.
  PieceList(PieceList&& other) noexcept : pieces_(std::move(other.pieces_)), sums_(std::exchange(other.sums_, {})) {}
  PieceList& operator=(PieceList other) noexcept {
    pieces_.swap(other.pieces_);
    sums_ = other.sums_;
    return *this;
  }

  void add(const Piece& piece);
  // Adds `length` bytes for each pair of pages. Throws Error unless both sides have the same number of indices.
  void add_pages(Pages local, Pages remote, std::uint64_t length);
  void reserve(std::size_t pieces) { pieces_.reserve(pieces); }

  // After merging. No piece is empty.
  std::span<const Piece> pieces() const noexcept { return pieces_; }

 private:
  friend class Connection;

  // They stop at the largest value, which no memory has.
  struct Sums {
    std::uint64_t local_end = 0;
    std::uint64_t remote_end = 0;
    std::uint64_t bytes = 0;
  };

  std::vector<Piece> pieces_;
  Sums sums_;
};

// Reads or writes that end as one: see Connection::write_batch(). The pieces are moved in any order, and in no order
// with messages or other batches.
struct Batch {
  PieceList pieces{};
  // An ordinary message, which is sent once every byte is in place and no earlier attempt can still arrive. It is not
  // sent if the batch fails.
  std::optional<Message> notice{};
  unsigned notice_stream = 0;
  // These two end the batch with Errc::timed_out and Errc::cancelled. Some of its bytes may have been moved by then.
  std::optional<std::chrono::nanoseconds> timeout{};
  std::stop_token cancel{};
  // As with Connection::send_beyond_limit(), a full send queue does not refuse the batch.
  bool beyond_limit = false;
};

}  // namespace cqpoll
