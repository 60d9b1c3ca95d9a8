#include "cqpoll/message.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>
#include <vector>

#include "transport/memory/block.h"

namespace cqpoll {
namespace {

using detail::Block;
using detail::Piece;

// Copied bytes go into blocks of up to this size. Larger blocks would only waste more space at the end of a message.
constexpr std::size_t kLargestPiece = 64 * 1024;

// Allocates space for a message's list of pieces. A list that is too long for any block of the pool is on the heap.
Piece allocate_list(std::size_t bytes) {
  if (bytes <= detail::kLargestBlock) {
    Block* block = detail::allocate_block(bytes);
    return {block, block->data, block->capacity};
  }
  const auto space = std::make_shared<std::vector<std::byte>>(bytes);
  auto block = std::make_unique<detail::BorrowedBlock>();
  block->on_release = [space] {};
  return {block.release(), space->data(), bytes};
}

[[gnu::noinline]] void release_all(std::span<const Piece> pieces, Piece list) {
  for (const Piece& piece : pieces) {
    // In a forked child the list may read as zeros, because fork safety keeps registered pages out of the child.
    if (piece.block != nullptr) detail::release_block(piece.block);
  }
  detail::release_block(list.block);
}

}  // namespace

// Takes over the caller's reference to the piece's block, even if it throws.
void Message::push(Piece piece) {
  detail::BlockRef reference(piece.block);
  if (chain_.count == 0) {
    chain_.first = piece;
  } else {
    if (chain_.count == 1 || (chain_.count + 1) * sizeof(Piece) > chain_.first.size) grow_list();
    new (chain_.first.data + chain_.count * sizeof(Piece)) Piece(piece);
  }
  ++chain_.count;
  chain_.size += piece.size;
  static_cast<void>(reference.release());
}

void Message::grow_list() {
  const Piece list = allocate_list(2 * sizeof(Piece) * chain_.count);
  std::memcpy(list.data, pieces(), chain_.count * sizeof(Piece));
  if (chain_.count > 1) detail::release_block(chain_.first.block);
  chain_.first = list;
}

void Message::release() noexcept {
  if (chain_.count == 1) {
    detail::release_block(chain_.first.block);
  } else {
    release_all({pieces(), chain_.count}, chain_.first);
  }
}

Message Message::borrow(std::span<const std::byte> bytes, std::function<void()> on_release) {
  return detail::MessageBlocks::borrow(bytes, nullptr, std::move(on_release));
}

Message detail::MessageBlocks::borrow(std::span<const std::byte> bytes, std::shared_ptr<const RegisteredMemory> memory,
                                      std::function<void()> on_release) {
  auto* borrowed = new BorrowedBlock;
  const BlockRef block(borrowed);
  auto* start = const_cast<std::byte*>(bytes.data());
  borrowed->data = start;
  borrowed->memory = std::move(memory);
  borrowed->on_release = std::move(on_release);
  Message message;
  if (!bytes.empty()) append_shared(message, {borrowed, start, bytes.size()});
  return message;
}

Message Message::share() const {
  Message copy;
  copy.append(*this);
  return copy;
}

void Message::append(const Message& other) {
  for (std::size_t index = 0, count = other.piece_count(); index < count; ++index) {
    detail::MessageBlocks::append_shared(*this, other.pieces()[index]);
  }
}

Message Message::slice(std::size_t offset, std::size_t length) const {
  Message part;
  for (const Piece& piece : std::span(pieces(), chain_.count)) {
    if (part.size() == length) break;
    const std::size_t skipped = std::min(offset, piece.size);
    const std::size_t taken = std::min(piece.size - skipped, length - part.size());
    offset -= skipped;
    if (taken != 0) detail::MessageBlocks::append_shared(part, {piece.block, piece.data + skipped, taken});
  }
  return part;
}

void Message::drop_front(std::size_t length) noexcept {
  const std::size_t size = chain_.size - std::min(length, chain_.size);
  std::span<Piece> kept = own_pieces();
  for (; !kept.empty() && kept.front().size <= length; kept = kept.subspan(1)) length -= kept.front().size;
  if (!kept.empty()) kept.front() = {kept.front().block, kept.front().data + length, kept.front().size - length};
  keep_pieces(kept, size);
}

void Message::drop_back(std::size_t length) noexcept {
  const std::size_t size = chain_.size - std::min(length, chain_.size);
  std::span<Piece> kept = own_pieces();
  for (; !kept.empty() && kept.back().size <= length; kept = kept.first(kept.size() - 1)) length -= kept.back().size;
  if (!kept.empty()) kept.back().size -= length;
  keep_pieces(kept, size);
}

// `kept` is a run of this message's pieces. The others are released last, because that may call an on_release.
void Message::keep_pieces(std::span<Piece> kept, std::size_t size) noexcept {
  if (kept.empty()) {
    const Message dropped = std::move(*this);
    return;
  }
  chain_.size = size;
  const std::span<Piece> all = own_pieces();
  if (kept.size() == all.size()) return;
  const Piece list = chain_.first;
  const Piece rest_of_list{list.block, reinterpret_cast<std::byte*>(kept.data()),
                           list.size - static_cast<std::size_t>(kept.data() - all.data()) * sizeof(Piece)};
  chain_.first = kept.size() == 1 ? kept.front() : rest_of_list;
  chain_.count = static_cast<std::uint32_t>(kept.size());
  for (const Piece& piece : std::span(all.data(), kept.data())) detail::release_block(piece.block);
  for (const Piece& piece : std::span(&kept.back() + 1, &all.back() + 1)) detail::release_block(piece.block);
  if (kept.size() == 1) detail::release_block(list.block);
}

// The copy takes the place of the piece before the one in which the rest begins, so the list never grows.
std::span<const std::byte> Message::contiguous_front(std::size_t length) {
  length = std::min(length, size());
  if (length == 0) return {};
  if (length <= pieces()[0].size) return piece(0).first(length);
  if (length > detail::kLargestBlock) throw std::length_error("contiguous_front() copies at most 1 MiB; use copy_to()");
  Block* block = detail::allocate_block(length);
  copy_to({block->data, length});
  const std::span<Piece> all = own_pieces();
  std::size_t first = 0;
  std::size_t left = length;
  for (; first < all.size() && all[first].size <= left; ++first) left -= all[first].size;
  if (left != 0) all[first] = {all[first].block, all[first].data + left, all[first].size - left};
  const detail::BlockRef replaced(std::exchange(all[first - 1], {block, block->data, length}).block);
  keep_pieces(all.subspan(first - 1), size());
  return piece(0);
}

std::span<std::byte> Message::extend(std::size_t wanted) {
  if (wanted == 0) return {};
  if (chain_.count != 0) return extend_chain(wanted);
  // The chain is set as a whole, so that the wide loads of a move find their values in the store buffer.
  const std::size_t taken = std::min(wanted, kLargestPiece);
  Block* block = detail::allocate_block(taken);
  chain_ = {{block, block->data, taken}, taken, 1, chain_.kind};
  return {block->data, taken};
}

[[gnu::noinline]] std::span<std::byte> Message::extend_chain(std::size_t wanted) {
  Piece& last = own_pieces().back();
  std::byte* end = last.data + last.size;
  if (std::byte* limit = last.block->data + last.block->capacity; end < limit && last.block->has_one_holder()) {
    const std::size_t taken = std::min(wanted, static_cast<std::size_t>(limit - end));
    last.size += taken;
    chain_.size += taken;
    return {end, taken};
  }
  // The new block is twice the size of the last piece. So many small appends make few pieces, and no block wastes much
  // more than the message already holds.
  Block* block = detail::allocate_block(std::min(std::max(wanted, 2 * last.size), kLargestPiece));
  const std::size_t taken = std::min<std::size_t>(wanted, block->capacity);
  push({block, block->data, taken});
  return {block->data, taken};  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): the chain owns it now
}

// The fast path is for the common message, which is made in one call and fits in one block.
Message::Message(std::span<const std::byte> bytes) : Message() {
  if (bytes.size() > kLargestPiece) [[unlikely]] {
    append(bytes);
  } else {
    detail::MessageBlocks::copy_into(*this, bytes);
  }
}

void Message::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::span<std::byte> room = extend(bytes.size());
    std::memcpy(room.data(), bytes.data(), room.size());
    bytes = bytes.subspan(room.size());
  }
}

std::size_t Message::footprint() const noexcept {
  std::size_t bytes = chain_.count > 1 ? chain_.first.size : 0;
  const Block* previous = nullptr;
  for (const Piece& piece : std::span(pieces(), chain_.count)) {
    if (std::exchange(previous, piece.block) != piece.block) bytes += detail::MessageBlocks::footprint(piece);
  }
  return bytes;
}

// A borrowed piece is never copied, because its on_release would then run inside this call.
void Message::shrink_to_fit() {
  if (footprint() <= 4 * (size() + detail::kSmallestBlock)) return;
  const std::span all(pieces(), chain_.count);
  if (std::ranges::any_of(all, [](const Piece& piece) { return piece.block->is_borrowed(); })) return;
  Message copy;
  while (copy.size() < size()) {
    const std::size_t offset = copy.size();
    copy_to(copy.extend(size() - offset), offset);
  }
  *this = std::move(copy);
}

std::size_t Message::copy_to(std::span<std::byte> destination, std::size_t offset) const noexcept {
  std::size_t copied = 0;
  for (std::size_t index = 0; index < piece_count() && copied < destination.size(); ++index) {
    const std::span<const std::byte> bytes = piece(index);
    const std::size_t skipped = std::min(offset, bytes.size());
    const std::size_t taken = std::min(bytes.size() - skipped, destination.size() - copied);
    std::memcpy(destination.data() + copied, bytes.data() + skipped, taken);
    offset -= skipped;
    copied += taken;
  }
  return copied;
}

std::string Message::to_string() const {
  std::string text(size(), '\0');
  copy_to(std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace cqpoll
