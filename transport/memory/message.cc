#include "cqpoll/message.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "transport/memory/block.h"

namespace cqpoll {
namespace {

using detail::Block;
using detail::Piece;

// Copied bytes go into blocks of up to this size. Larger blocks would only waste more space at the end of a message.
constexpr std::size_t kLargestPiece = 64 * 1024;

// Allocates space for a message's list of pieces. A list that is too long for any block is on the heap, and its `block`
// is null.
Piece allocate_list(std::size_t bytes) {
  if (bytes > detail::kLargestBlock) return {nullptr, new std::byte[bytes], bytes};
  Block* block = detail::allocate_block(bytes);
  return {block, block->data, block->capacity};
}

void release_list(Piece list) {
  if (list.block != nullptr) {
    detail::release_block(list.block);
  } else {
    delete[] list.data;
  }
}

[[gnu::noinline]] void release_all(std::span<const Piece> pieces, Piece list) {
  for (const Piece& piece : pieces) {
    // In a forked child the list may read as zeros, because fork safety keeps registered pages out of the child.
    if (piece.block != nullptr) detail::release_block(piece.block);
  }
  release_list(list);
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
  if (chain_.count > 1) release_list(chain_.first);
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
  borrowed->data = start + bytes.size();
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

std::span<std::byte> Message::extend(std::size_t wanted) {
  if (wanted == 0) return {};
  std::size_t grown = 0;
  if (chain_.count != 0) {
    auto& last = const_cast<Piece&>(pieces()[chain_.count - 1]);
    std::byte* end = last.data + last.size;
    if (std::byte* limit = last.block->data + last.block->capacity; end < limit && last.block->has_one_holder()) {
      const std::size_t taken = std::min(wanted, static_cast<std::size_t>(limit - end));
      last.size += taken;
      chain_.size += taken;
      return {end, taken};
    }
    // The new block is twice the size of the last piece. So many small appends make few pieces, and no block wastes
    // much more than the message already holds.
    grown = 2 * last.size;
  }
  Block* block = detail::allocate_block(std::min(std::max(wanted, grown), kLargestPiece));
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
