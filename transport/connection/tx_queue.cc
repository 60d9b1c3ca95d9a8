#include "transport/connection/tx_queue.h"

#include <algorithm>
#include <cstring>

namespace cqpoll::detail {
namespace {

// Adds the bytes by reference where that pays, and otherwise copies them. Returns false if the packet has no SGE left.
bool add_bytes(const Piece& bytes, PacketBuilder& builder) {
  const std::optional<MemoryKey> key =
      bytes.size >= PacketBuilder::kCopyBelow ? builder.key_of(*bytes.block) : std::nullopt;
  if (key) {
    if (!builder.can_refer()) return false;
    builder.refer(bytes, *key);
  } else {
    if (!builder.can_write()) return false;
    std::memcpy(builder.write(bytes.size), bytes.data, bytes.size);
  }
  return true;
}

// The size of the first frames that together have at most `room` bytes. Not all the frames may fit.
std::size_t whole_frames_within(const std::byte* frames, std::size_t room) {
  std::size_t size = 0;
  while (size + size_of_frame(frames + size) <= room) size += size_of_frame(frames + size);
  return size;
}

}  // namespace

bool TxQueue::has_message_above(std::size_t size) const {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].size() > size) return true;
  }
  return false;
}

void TxQueue::push(Message&& message) {
  if (is_unframed_ && message.empty()) return;  // a packet without bytes would lose its credit
  close_bundle();
  const std::size_t cost = cost_of(message);
  const std::size_t size = message.size();
  entries_.push(std::move(message));
  bytes_ += cost;
  payload_bytes_ += size;
}

void TxQueue::push_operation(Message&& message) {
  MessageBlocks::set_kind(message, MessageKind::operation);
  push(std::move(message));
  ++operations_;
}

void TxQueue::move_to(TxQueue& other) {
  for (; !entries_.empty(); entries_.pop()) other.push(std::move(entries_.front()));
  bytes_ = 0;
  payload_bytes_ = 0;
}

// The bundle leaves room for a packet's header, so that it fits in a packet of its block's size.
void TxQueue::open_bundle(std::size_t size, const BundleLimits& limits) {
  close_bundle();
  BlockRef block(allocate_block(limits.block_bytes(sizeof(PacketHeader), size, recent_bundle_size_)));
  const std::span space(block->data, block->capacity - sizeof(PacketHeader));
  push(MessageBlocks::make_bundle(std::move(block), space.first(0)));
  bundle_start_ = bundle_end_ = space.data();
  bundle_room_ = space.size();
}

void TxQueue::close_bundle() {
  if (bundle_start_ == nullptr) return;
  const auto size = static_cast<std::size_t>(bundle_end_ - bundle_start_);
  MessageBlocks::resize_single_piece(entries_.back(), size);
  payload_bytes_ += size;
  recent_bundle_size_ = std::max(size, recent_bundle_size_ / 2);
  bundle_start_ = bundle_end_ = nullptr;
  bundle_room_ = 0;
}

std::size_t TxQueue::cancel_waiting() {
  close_bundle();
  Ring<Message> all = std::move(entries_);
  bytes_ = 0;
  payload_bytes_ = 0;
  std::size_t dropped = 0;
  if (!progress_.is_inside_message) {
    if (progress_.offset != 0) {
      dropped = count_user_messages(all.front(), progress_.offset);
      all.pop();
    }
    progress_ = {};
  } else {
    Message& begun = all.front();
    if (MessageBlocks::kind(begun) == MessageKind::bundle) {
      const std::size_t end_of_message = progress_.offset + size_of_frame(&begun.piece(0)[progress_.offset]);
      dropped = count_user_messages(begun, end_of_message);
      MessageBlocks::resize_single_piece(begun, end_of_message);
    }
    push(std::move(begun));
    all.pop();
  }
  for (; !all.empty(); all.pop()) {
    dropped += count_user_messages(all.front());
    if (MessageBlocks::kind(all.front()) == MessageKind::operation) push(std::move(all.front()));
  }
  return dropped;
}

// The entries are dropped only at the end, because releasing a shared block waits for all the stores before it.
void TxQueue::write_frames(PacketBuilder& builder, std::size_t largest) {
  const auto has_room = [&] { return builder.room() > sizeof(FrameHeader) && builder.can_write(); };
  std::size_t finished = 0;
  try {
    while (finished != entries_.size() && has_room() && (finished == 0 || entries_[finished].size() <= largest) &&
           write_entry(finished, builder)) {
      ++finished;
    }
  } catch (const std::bad_alloc&) {
    pop(finished);
    throw;
  }
  pop(finished);
  if (entries_.empty() && end_ == End::queued && has_room()) {
    store(builder.write(sizeof(FrameHeader)), FrameHeader(FrameKind::end, 0));
    end_ = End::written;
  }
}

void TxQueue::pop(std::size_t count) {
  for (; count != 0; --count) {
    bytes_ -= cost_of(entries_.front());
    payload_bytes_ -= entries_.front().size();
    entries_.pop();
  }
}

// This and the next functions return whether all of the entry has been written.
bool TxQueue::write_entry(std::size_t index, PacketBuilder& builder) {
  if (index + 1 == entries_.size()) close_bundle();
  const Message& entry = entries_[index];
  const bool is_finished = MessageBlocks::kind(entry) == MessageKind::bundle
                               ? write_bundle(MessageBlocks::single_piece(entry), builder, index == 0)
                               : write_message(entry, builder);
  if (is_finished) progress_ = {};
  return is_finished;
}

// A bundle that does not fit waits for a packet of its own, so that its frames seldom have to be looked at again.
bool TxQueue::write_bundle(const Piece& frames, PacketBuilder& builder, bool is_first_in_packet) {
  Piece next{frames.block, frames.data + progress_.offset, frames.size - progress_.offset};
  if (next.size > builder.room()) {
    if (!is_first_in_packet) return false;
    next.size = whole_frames_within(next.data, builder.room());
  }
  if (next.size == 0) {
    split_frame(next.data, builder);
  } else if (add_bytes(next, builder)) {
    progress_.offset += next.size;
    progress_.is_inside_message = false;
  }
  return progress_.offset == frames.size;
}

// Fills the packet with the start of a bundle's frame. The rest gets a header of its own, over bytes just copied.
void TxQueue::split_frame(std::byte* frame, PacketBuilder& builder) {
  const std::size_t length = builder.room() - sizeof(FrameHeader);
  const std::size_t rest = load<FrameHeader>(frame).length() - length;
  store(builder.write(sizeof(FrameHeader)), FrameHeader(FrameKind::part, length));
  std::memcpy(builder.write(length), frame + sizeof(FrameHeader), length);
  store(frame + length, FrameHeader(FrameKind::last, rest));
  progress_.offset += length;
  progress_.is_inside_message = true;
}

bool TxQueue::write_message(const Message& message, PacketBuilder& builder) {
  if (in_place_ == nullptr) return write_next_frame(message, builder);
  while (builder.room() >= sizeof(FrameHeader) + sizeof(Loan)) {
    if (const std::optional<Loan> loan = next_loan(message)) {
      store(builder.write(sizeof(FrameHeader)), FrameHeader(FrameKind::loan, sizeof(Loan)));
      store(builder.write(sizeof(Loan)), *loan);
      in_place_->note_lent(*loan);
      progress_ = {true, progress_.piece + 1};
    } else if (write_next_frame(message, builder)) {
      return true;
    }
  }
  return false;
}

std::optional<Loan> TxQueue::next_loan(const Message& message) const {
  if (in_place_ == nullptr || progress_.piece == message.piece_count()) return std::nullopt;
  return in_place_->loan_of(MessageBlocks::piece(message, progress_.piece));
}

[[gnu::always_inline]] inline void TxQueue::write_bytes(const Message& message, PacketBuilder& builder) {
  while (progress_.piece < message.piece_count() && builder.room() != 0 && !next_loan(message)) {
    const Piece& piece = MessageBlocks::piece(message, progress_.piece);
    const std::size_t length = std::min(piece.size - progress_.offset, builder.room());
    if (!add_bytes({piece.block, piece.data + progress_.offset, length}, builder)) break;
    progress_.offset += length;
    if (progress_.offset == piece.size) {
      ++progress_.piece;
      progress_.offset = 0;
    }
  }
}

// Writes one frame with as much of the message as fits. Returns whether that frame was the message's last.
bool TxQueue::write_next_frame(const Message& message, PacketBuilder& builder) {
  if (is_unframed_) [[unlikely]] {
    write_bytes(message, builder);
    progress_.is_inside_message = true;
    return progress_.piece == message.piece_count();
  }
  std::byte* header = builder.write(sizeof(FrameHeader));
  const std::size_t room_before = builder.room();
  write_bytes(message, builder);
  const std::size_t length = room_before - builder.room();
  if (progress_.piece < message.piece_count()) {
    store(header, FrameHeader(FrameKind::part, length));
    progress_.is_inside_message = true;
    return false;
  }
  const bool is_operation = MessageBlocks::kind(message) == MessageKind::operation;
  store(header, FrameHeader(is_operation ? FrameKind::operation : FrameKind::last, length));
  if (is_operation) --operations_;
  return true;
}

}  // namespace cqpoll::detail
