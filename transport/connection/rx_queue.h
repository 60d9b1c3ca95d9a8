#pragma once

#include <algorithm>
#include <cstdint>

#include "transport/backend_api/link.h"
#include "transport/memory/message_parts.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// The receiving half of a connection: it checks a peer's packets and puts their frames together into messages.
// Nothing in a packet is trusted. The poller's alone.
class Receiver {
 public:
  // `room` counts down the bytes that the unfinished messages of all the poller's connections may take.
  Receiver(const TransportOptions& options, std::size_t& room)
      : max_message_size_(options.max_message_size),
        keep_in_place_from_(options.recv_zerocopy ? std::max<std::size_t>(options.zerocopy_min_size, 1) : SIZE_MAX),
        room_(room),
        copied_whole_below_(std::min({keep_in_place_from_, max_message_size_ + 1, kLargestBlock})) {}

  Violation read_header(const LinkEvent& packet, PacketHeader& header) {
    if (packet.value < sizeof(header)) return "a packet is shorter than its header";
    header = load<PacketHeader>(packet.data);
    if (header.version != kWireVersion) return "a packet has an unknown version";
    if (header.sequence != packets_received_++) return "a packet is out of sequence";
    return nullptr;
  }

  // Calls `deliver(Message&&)` for each message that ends in the packet, and `operate(Message&&)`, which returns a
  // Violation, for each operation. Throws std::bad_alloc.
  template <class Deliver, class Operate>
  Violation read_frames(const LinkEvent& packet, Deliver deliver, Operate operate) {
    for (std::size_t offset = sizeof(PacketHeader), length = packet.value; offset != length;) {
      if (length - offset < sizeof(FrameHeader)) return "a frame's header is cut short";
      const auto frame = load<FrameHeader>(packet.data + offset);
      offset += sizeof(FrameHeader);
      if (frame.length() > length - offset) return "a frame is longer than its packet";
      const Piece piece{packet.keepable, packet.data + offset, frame.length()};
      offset += piece.size;

      if (frame.kind() == FrameKind::last && piece.size < copied_whole_below_ && is_between_messages_) [[likely]] {
        deliver(MessageBlocks::copy_of({piece.data, piece.size}));
        continue;
      }
      if (const Violation violation = collect(frame.kind(), piece)) return violation;
      if (frame.kind() == FrameKind::last) deliver(take_message());
      if (const Violation violation = frame.kind() == FrameKind::operation ? operate(take_message()) : nullptr)
        return violation;
    }
    return nullptr;
  }

  std::uint32_t packets_received() const { return packets_received_; }
  bool has_ended() const { return has_ended_; }
  void start_over() { packets_received_ = 0; }

  Message take_message() {
    room_ += partial_.size();
    is_between_messages_ = !has_ended_;
    return std::exchange(partial_, {});
  }

 private:
  Violation collect(FrameKind kind, const Piece& piece) {
    constexpr std::size_t kLargestOperation = sizeof(OperationHeader) + OperationHeader::kMaxBytes;
    if (kind < FrameKind::last || kind > FrameKind::operation) return "a frame is of an unknown kind";
    if (has_ended_ && (kind == FrameKind::last || kind == FrameKind::end))
      return "a frame follows the end of the stream";
    is_between_messages_ = false;
    if (kind == FrameKind::end) {
      has_ended_ = partial_.empty() && piece.size == 0;
      return has_ended_ ? nullptr : "the stream ends inside a message";
    }
    const std::size_t limit =
        kind == FrameKind::last ? max_message_size_ : std::max(max_message_size_, kLargestOperation);
    if (partial_.size() + piece.size > limit) return "a message is above this side's max_message_size";
    if (piece.size > room_) return "its poller's unfinished messages are above reassembly_bytes";

    // Short runs are copied, so that a few bytes do not keep a whole receive buffer.
    const bool is_short = piece.block == nullptr || piece.size < keep_in_place_from_ ||
                          (kind == FrameKind::part && piece.size < piece.block->capacity / 8);
    is_short ? partial_.append(std::span<const std::byte>(piece.data, piece.size))
             : MessageBlocks::append_shared(partial_, piece);
    room_ -= piece.size;
    return nullptr;
  }

  const std::size_t max_message_size_;
  const std::size_t keep_in_place_from_;
  std::size_t& room_;
  const std::size_t copied_whole_below_;
  std::uint32_t packets_received_ = 0;
  bool is_between_messages_ = true;  // and not after the end
  bool has_ended_ = false;
  Message partial_;
};

}  // namespace cqpoll::detail
