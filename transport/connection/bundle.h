#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "transport/memory/block.h"
#include "transport/wire/packet.h"

// A small message is copied to a bundle as it is sent, and its own block is free again at once. From then on the
// messages of a bundle are queued, handed to the poller and posted as one.
namespace cqpoll::detail {

// Decides which messages go into bundles, and how large those are.
struct BundleLimits {
  bool takes(const Message& message) const { return message.piece_count() == 1 && message.size() < message_below; }

  // A bundle counts against the send queue with its whole block. So it gets only a few times the room that recent
  // bundles have used.
  std::size_t block_bytes(std::size_t overhead, std::size_t first_message, std::size_t recently_used) const {
    return std::max(overhead + sizeof(FrameHeader) + first_message,
                    std::min(overhead + 2 * recently_used, largest_block));
  }

  std::size_t message_below = 0;  // 0 until the connection is open
  std::size_t largest_block = 0;
};

// Writes a whole message as a frame.
inline void write_frame(std::byte* place, const Piece& message) {
  store(place, FrameHeader(FrameKind::last, message.size));
  std::memcpy(place + sizeof(FrameHeader), message.data, message.size);
}

// For a frame that this side has written.
inline std::size_t size_of_frame(const std::byte* frame) {
  return sizeof(FrameHeader) + load<FrameHeader>(frame).length();
}

// How many of the user's messages an entry of the send queue has, from that offset on.
inline std::size_t count_user_messages(const Message& entry, std::size_t offset = 0) {
  if (MessageBlocks::kind(entry) != MessageKind::bundle) return MessageBlocks::kind(entry) == MessageKind::user ? 1 : 0;
  std::size_t count = 0;
  for (; offset < entry.size(); ++count) offset += size_of_frame(&entry.piece(0)[offset]);
  return count;
}

}  // namespace cqpoll::detail
