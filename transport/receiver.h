#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>

#include "cqpoll/transport.h"
#include "transport/message_parts.h"
#include "transport/wire.h"

namespace cqpoll::detail {

// The receiving half of a connection: it checks a peer's packets and puts their frames together into messages.
// Nothing in a packet is trusted. The poller's alone.
class Receiver {
 public:
  // Null, or how the peer broke the protocol.
  using Violation = const char*;

  explicit Receiver(const TransportOptions& options)
      : max_message_size_(options.max_message_size),
        keep_in_place_from_(options.recv_zerocopy ? std::max<std::size_t>(options.zerocopy_min_size, 1)
                                                  : std::numeric_limits<std::size_t>::max()) {}

  Violation read_header(const Block& buffer, std::size_t length, PacketHeader& header) {
    if (length < sizeof(header)) return "a packet is shorter than its header";
    header = load<PacketHeader>(buffer.data);
    if (header.version != kWireVersion) return "a packet has an unknown version";
    if (header.sequence != packets_received_++) return "a packet is out of sequence";
    return nullptr;
  }

  // Calls `deliver(Message&&)` for each message that ends in the packet. Throws std::bad_alloc.
  template <class Deliver>
  Violation read_frames(Block& buffer, std::size_t length, Deliver deliver) {
    for (std::size_t offset = sizeof(PacketHeader); offset != length;) {
      if (has_ended_) return "a frame follows the end of the stream";
      if (length - offset < sizeof(FrameHeader)) return "a frame's header is cut short";
      const auto frame = load<FrameHeader>(buffer.data + offset);
      offset += sizeof(FrameHeader);
      if (frame.length() > length - offset) return "a frame is longer than its packet";
      if (frame.length() > max_message_size_ - partial_.size())
        return "a message is above this side's max_message_size";
      const Piece piece{&buffer, buffer.data + offset, frame.length()};
      offset += piece.size;

      if (frame.kind() == FrameKind::last && partial_.empty() && piece.size < keep_in_place_from_) [[likely]] {
        deliver(MessageParts::copy_of({piece.data, piece.size}));
      } else if (frame.kind() == FrameKind::last) {
        collect(piece);
        deliver(std::exchange(partial_, {}));
      } else if (frame.kind() == FrameKind::part) {
        collect(piece);
      } else if (frame.kind() == FrameKind::end) {
        if (!partial_.empty() || piece.size != 0) return "the stream ends inside a message";
        has_ended_ = true;
      } else {
        return "a frame is of an unknown kind";
      }
    }
    return nullptr;
  }

  std::uint32_t packets_received() const { return packets_received_; }
  bool has_ended() const { return has_ended_; }
  void drop_partial_message() { partial_ = {}; }

 private:
  // Short runs are copied, so that a few bytes do not keep a whole receive buffer.
  void collect(const Piece& piece) {
    piece.size < keep_in_place_from_ ? partial_.append(std::span<const std::byte>(piece.data, piece.size))
                                     : MessageParts::append_shared(partial_, piece);
  }

  const std::size_t max_message_size_;
  const std::size_t keep_in_place_from_;
  std::uint32_t packets_received_ = 0;
  Message partial_;
  bool has_ended_ = false;
};

}  // namespace cqpoll::detail
