#include "transport/connection/tx_queue.h"

#include <algorithm>
#include <cstring>

namespace cqpoll::detail {
namespace {

// Copying fewer bytes than this costs less than another DMA read and a reference to their block.
constexpr std::size_t kCopyBelow = 512;

// Adds the bytes by reference where that pays, and otherwise copies them. Returns false if the packet has no SGE left.
bool add_bytes(const Piece& bytes, PacketBuilder& builder) {
  const std::optional<MemoryKey> key = bytes.size >= kCopyBelow ? builder.key_of(*bytes.block) : std::nullopt;
  if (key) {
    if (!builder.can_refer()) return false;
    builder.refer(bytes, *key);
  } else {
    if (!builder.can_write()) return false;
    std::memcpy(builder.write(bytes.size), bytes.data, bytes.size);
  }
  return true;
}

}  // namespace

bool TxQueue::has_message_above(std::size_t size) const {
  for (std::size_t index = 0; index < messages_.size(); ++index) {
    if (messages_[index].size() > size) return true;
  }
  return false;
}

void TxQueue::push_operation(Message&& message) {
  MessageBlocks::mark_as_operation(message);
  push(std::move(message));
  ++operations_;
}

std::size_t TxQueue::cancel_waiting() {
  Ring<Message> all = std::move(messages_);
  const std::size_t size_before = all.size();
  bytes_ = 0;
  payload_bytes_ = 0;
  if (progress_.has_begun) {
    push(std::move(all.front()));
    all.pop();
  }
  while (!all.empty()) {
    if (MessageBlocks::is_operation(all.front())) push(std::move(all.front()));
    all.pop();
  }
  return size_before - messages_.size();
}

void TxQueue::write_frames(PacketBuilder& builder) {
  while (has_frames() && builder.room() > sizeof(FrameHeader) && builder.can_write()) {
    if (messages_.empty()) {
      store(builder.write(sizeof(FrameHeader)), FrameHeader(FrameKind::end, 0));
      end_ = End::written;
      return;
    }
    const Message& message = messages_.front();
    const bool is_finished = write_small_message(message, builder) || write_next_frame(message, builder);
    if (!is_finished) return;
    bytes_ -= cost_of(message);
    payload_bytes_ -= message.size();
    messages_.pop();
  }
}

// The common case of write_next_frame(), without its bookkeeping. Returns false, and writes nothing, in any other case.
bool TxQueue::write_small_message(const Message& message, PacketBuilder& builder) const {
  const std::size_t size = message.size();
  if (message.piece_count() != 1 || progress_.has_begun || MessageBlocks::is_operation(message)) return false;
  if (size >= kCopyBelow || sizeof(FrameHeader) + size > builder.room()) return false;
  std::byte* frame = builder.write(sizeof(FrameHeader) + size);
  store(frame, FrameHeader(FrameKind::last, size));
  std::memcpy(frame + sizeof(FrameHeader), message.piece(0).data(), size);
  return true;
}

// Writes one frame with as much of the message as fits. Returns whether that frame was the message's last.
bool TxQueue::write_next_frame(const Message& message, PacketBuilder& builder) {
  std::byte* header = builder.write(sizeof(FrameHeader));
  const std::size_t room_before = builder.room();
  while (progress_.piece < message.piece_count() && builder.room() != 0) {
    const Piece& piece = MessageBlocks::piece(message, progress_.piece);
    const std::size_t length = std::min(piece.size - progress_.offset, builder.room());
    if (!add_bytes({piece.block, piece.data + progress_.offset, length}, builder)) break;
    progress_.offset += length;
    if (progress_.offset == piece.size) {
      ++progress_.piece;
      progress_.offset = 0;
    }
  }

  const std::size_t length = room_before - builder.room();
  if (progress_.piece < message.piece_count()) {
    store(header, FrameHeader(FrameKind::part, length));
    progress_.has_begun = true;
    return false;
  }
  const bool is_operation = MessageBlocks::is_operation(message);
  store(header, FrameHeader(is_operation ? FrameKind::operation : FrameKind::last, length));
  if (is_operation) --operations_;
  progress_ = {};
  return true;
}

}  // namespace cqpoll::detail
