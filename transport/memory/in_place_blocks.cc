#include "transport/memory/in_place_blocks.h"

#include <algorithm>

#include "runtime/out_of_memory.h"

namespace cqpoll::detail {
namespace {

// Its capacity is 0, so no message ever appends to it.
BlockRef block_at(std::byte* bytes, const std::shared_ptr<const SharedMemory>& memory) {
  auto* borrowed = new BorrowedBlock;
  BlockRef block(borrowed);
  borrowed->data = bytes;
  borrowed->on_release = [memory] {};
  return block;
}

}  // namespace

InPlaceBlocks::InPlaceBlocks(const std::shared_ptr<const SharedMemory>& memory, std::span<std::byte> own_area,
                             std::span<std::byte> peer_area)
    : own_returns_(reinterpret_cast<Count*>(own_area.data())),
      peer_returns_(reinterpret_cast<Count*>(peer_area.data())),
      own_((own_area.size() - kReturnsBytes) / kBlockBytes),
      peers_(own_.size()) {
  for (const std::span<std::byte> area : {own_area, peer_area}) {
    if (!SharedMemory::allocate(area.first(own_.size() * sizeof(Count)))) throw Error(out_of_memory());
  }
  SharedMemory::make_read_only(peer_area.subspan(kReturnsBytes));
  for (std::size_t index = 0; index < own_.size(); ++index) {
    own_[index].block = block_at(&own_area[kReturnsBytes + index * kBlockBytes], memory);
    peers_[index].block = block_at(&peer_area[kReturnsBytes + index * kBlockBytes], memory);
  }
  borrowed_.reserve(peers_.size());
}

// The first free block is taken, so that few blocks get pages and those stay in the caches.
std::span<std::byte> InPlaceBlocks::extend(Message& message, std::size_t wanted) {
  constexpr std::size_t kLeastBytes = 16 * 1024;
  if (wanted < kLeastBytes) return {};
  for (std::size_t index = 0; index < own_.size(); ++index) {
    const BlockRef block = take(index);
    if (!block) continue;
    bool& has_pages = own_[index].has_pages;
    has_pages = has_pages || SharedMemory::allocate({block->data, kBlockBytes});
    if (!has_pages) break;
    const std::span bytes(block->data, std::min(wanted, kBlockBytes));
    MessageBlocks::append_shared(message, {block.get(), bytes.data(), bytes.size()});
    return bytes;
  }
  return {};
}

// The loans are counted again once the block is held, because another thread may have taken and sent it meanwhile.
BlockRef InPlaceBlocks::take(std::size_t index) noexcept {
  OwnBlock& own = own_[index];
  const auto is_returned = [&] { return own.times_lent.load() == own_returns_[index].load(); };
  std::uint32_t holders = 1;
  if (!own.block->has_one_holder() || !is_returned() || !own.block->references.compare_exchange_strong(holders, 2)) {
    return nullptr;
  }
  BlockRef block(own.block.get());
  return is_returned() ? std::move(block) : nullptr;
}

std::optional<Loan> InPlaceBlocks::loan_of(const Piece& piece) const noexcept {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(piece.data) - reinterpret_cast<std::uintptr_t>(own_[0].block->data);
  const std::size_t index = offset / kBlockBytes;
  if (index >= own_.size() || piece.block != own_[index].block.get() || offset % kBlockBytes != 0) return std::nullopt;
  return Loan{static_cast<std::uint32_t>(index), static_cast<std::uint32_t>(piece.size)};
}

std::optional<Piece> InPlaceBlocks::piece_of(const Loan& loan) const noexcept {
  if (loan.block >= peers_.size() || loan.length == 0 || loan.length > kBlockBytes) return std::nullopt;
  Block* block = peers_[loan.block].block.get();
  return Piece{block, block->data, loan.length};
}

void InPlaceBlocks::note_borrowed(const Loan& loan) noexcept {
  PeerBlock& peers = peers_[loan.block];
  ++peers.times_borrowed;
  if (!std::exchange(peers.is_borrowed, true)) borrowed_.push_back(loan.block);
}

void InPlaceBlocks::return_unused() noexcept {
  std::erase_if(borrowed_, [this](std::uint32_t index) {
    PeerBlock& peers = peers_[index];
    if (!peers.block->has_one_holder()) return false;
    // Release: this side's reads of the block come before the peer's next writes.
    peer_returns_[index].store(peers.times_borrowed, std::memory_order_release);
    peers.is_borrowed = false;
    return true;
  });
}

}  // namespace cqpoll::detail
