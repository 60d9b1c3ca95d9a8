#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "transport/memory/block.h"
#include "transport/memory/shared_memory.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// The blocks that one side of a connection fills and the other side reads where they lie. Each side has an area of
// blocks in memory that only these two share. A sender lends a block by naming it in a frame, and the receiver returns
// it by counting the loan in the shared memory. A peer that counts wrongly affects only the messages sent to itself.
//
// This object holds one reference to each block, so a block with no other holder is in no message. Messages keep the
// memory mapped after this object has gone.
class InPlaceBlocks {
 public:
  static constexpr std::size_t kBlockBytes = 256 * 1024;
  static constexpr std::size_t kMaxBlocks = 4096;

  static constexpr std::size_t area_bytes(std::size_t blocks) {
    return blocks == 0 ? 0 : kReturnsBytes + blocks * kBlockBytes;
  }

  // Both areas lie in `memory`, and have a size that area_bytes() has returned. Throws Error.
  InPlaceBlocks(const std::shared_ptr<const SharedMemory>& memory, std::span<std::byte> own_area,
                std::span<std::byte> peer_area);

  // Any thread. Like Message::extend(), but returns nothing if no block is free or so few bytes are not worth a block.
  std::span<std::byte> extend(Message& message, std::size_t wanted);

  // Only the connection's poller may make the remaining calls.

  // Returns nothing unless the piece is from extend().
  std::optional<Loan> loan_of(const Piece& piece) const noexcept;
  void note_lent(const Loan& loan) noexcept { ++own_[loan.block].times_lent; }

  // The loan is the peer's. Returns nothing if the peer has no such bytes.
  std::optional<Piece> piece_of(const Loan& loan) const noexcept;
  // Call it once for each of the peer's loans, when a message holds the piece or has no need of it.
  void note_borrowed(const Loan& loan) noexcept;
  // Returns the borrowed blocks that no message holds any longer.
  void return_unused() noexcept;

 private:
  using Count = std::atomic<std::uint32_t>;
  // An area begins with a count for each block, of the loans that the peer has returned.
  static constexpr std::size_t kReturnsBytes = SharedMemory::kAlignment;
  static_assert(kMaxBlocks * sizeof(Count) <= kReturnsBytes);

  struct OwnBlock {
    BlockRef block;
    Count times_lent{0};
    bool has_pages = false;  // only the thread that has taken the block uses this
  };
  struct PeerBlock {
    BlockRef block;
    std::uint32_t times_borrowed = 0;
    bool is_borrowed = false;
  };

  BlockRef take(std::size_t index) noexcept;

  const Count* const own_returns_;
  Count* const peer_returns_;
  std::vector<OwnBlock> own_;
  std::vector<PeerBlock> peers_;
  std::vector<std::uint32_t> borrowed_;  // has room for every block
};

}  // namespace cqpoll::detail
