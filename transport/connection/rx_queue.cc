#include "transport/connection/rx_queue.h"

#include <algorithm>
#include <cstring>

namespace cqpoll::detail {

RxQueue::RxQueue(const TransportOptions& options, std::size_t& reassembly_room, HandlerSet& handlers,
                 Observer& observer, Counter& bytes_received)
    : max_message_size_(options.max_message_size),
      zero_copy_from_(zero_copy_threshold(options)),
      small_message_below_(std::min({zero_copy_from_, max_message_size_ + 1, kLargestBlock})),
      reassembly_room_(reassembly_room),
      handlers_(handlers),
      observer_(observer),
      bytes_received_(bytes_received) {}

Violation RxQueue::on_frames(const LinkEvent& packet) {
  std::byte* next = packet.data + sizeof(PacketHeader);
  std::byte* const end = packet.data + packet.value;
  do {
    FrameHeader frame;
    if (static_cast<std::size_t>(end - next) < sizeof(frame)) return "a frame's header is cut short";
    std::memcpy(&frame, next, sizeof(frame));
    std::byte* const data = next + sizeof(frame);
    if (frame.length() > static_cast<std::size_t>(end - data)) return "a frame is longer than its packet";
    next = data + frame.length();

    const bool is_small_message = frame.kind() == FrameKind::last && frame.length() < small_message_below_;
    if (is_small_message && state_ == State::between_messages) [[likely]] {
      deliver(MessageBlocks::copy_of({data, frame.length()}));
    } else if (const Violation violation = take_frame(frame.kind(), {packet.block, data, frame.length()})) {
      return violation;
    }
  } while (next != end);
  return nullptr;
}

[[gnu::always_inline]] inline void RxQueue::deliver(Message&& message) {
  bytes_received_.add(message.size());
  handlers_.on_message(std::move(message));
}

Violation RxQueue::take_frame(FrameKind kind, const Piece& bytes) {
  if (state_ == State::discarding) return nullptr;
  if (kind < FrameKind::last || kind > FrameKind::operation) return "a frame is of an unknown kind";
  if (state_ == State::after_end && (kind == FrameKind::last || kind == FrameKind::end)) {
    return "a frame follows the end of the stream";
  }
  if (kind == FrameKind::end) return take_end(bytes);

  if (const Violation violation = reassemble(kind, bytes)) return violation;
  if (state_ != State::after_end) state_ = kind == FrameKind::part ? State::inside_message : State::between_messages;
  if (kind == FrameKind::operation) return observer_.on_operation(take_reassembled());
  if (kind == FrameKind::last) deliver(take_reassembled());
  return nullptr;
}

Violation RxQueue::take_end(const Piece& bytes) {
  if (!unfinished_.empty() || bytes.size != 0) return "the stream ends inside a message";
  state_ = State::after_end;
  observer_.on_peer_end();
  return nullptr;
}

Violation RxQueue::reassemble(FrameKind kind, const Piece& bytes) {
  // A `part` frame does not say whether it belongs to a message or to an operation, so it gets the larger limit.
  constexpr std::size_t kLargestOperation = sizeof(OperationHeader) + OperationHeader::kMaxBytes;
  const std::size_t limit =
      kind == FrameKind::last ? max_message_size_ : std::max(max_message_size_, kLargestOperation);
  if (unfinished_.size() + bytes.size > limit) return "a message is above this side's max_message_size";
  if (bytes.size > reassembly_room_) return "its poller's unfinished messages are above reassembly_bytes";

  // A short run is copied, so that a few bytes do not keep a whole receive buffer.
  const bool must_copy = bytes.block == nullptr || bytes.size < zero_copy_from_ ||
                         (kind == FrameKind::part && bytes.size < bytes.block->capacity / 8);
  if (must_copy) {
    unfinished_.append(std::span<const std::byte>(bytes.data, bytes.size));
  } else {
    MessageBlocks::append_shared(unfinished_, bytes);
  }
  reassembly_room_ -= bytes.size;
  return nullptr;
}

Message RxQueue::take_reassembled() {
  reassembly_room_ += unfinished_.size();
  return std::exchange(unfinished_, {});
}

void RxQueue::discard() {
  state_ = State::discarding;
  take_reassembled();
}

}  // namespace cqpoll::detail
