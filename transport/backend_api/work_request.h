#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/wire/remote_key.h"

// The work requests that a link is given. They are numbered in the order in which they are posted.
namespace cqpoll::detail {

// A scatter/gather element. The bytes of an inline packet may be anywhere, and need no key.
struct Sge {
  const std::byte* data;
  std::uint32_t length;
  MemoryKey key;
};

// One SEND, which lands in one of the peer's receive buffers.
struct Packet {
  static constexpr std::size_t kMaxSges = 4;
  static constexpr std::size_t kMaxBatch = 16;

  std::array<Sge, kMaxSges> sges;
  std::uint32_t sge_count;
  std::uint32_t number;
  bool is_inline;  // the link copies the bytes before post() returns
  bool signal;     // asks for a `sent` event, which covers all earlier requests too
  // The last two are only for an unframed link, which sends them beside the bytes.
  std::uint16_t credits;
  bool wakes_peer;  // a peer that sleeps may overlook the packet otherwise, until a later one wakes it
};

// An inline packet that holds one small message. It is the commonest packet, so links have a shorter path for it.
struct InlinePacket {
  std::span<const std::byte> head;
  std::span<const std::byte> body;
  std::uint32_t number;
  bool signal;
};

// A one-sided read or write.
struct RmaRequest {
  std::byte* local;
  std::uint64_t offset;  // in the remote region
  std::uint32_t length;
};

// Reads, or writes, between one local and one remote region, which are posted together. The last gets a `sent` event.
struct RmaChain {
  static constexpr std::size_t kMaxRequests = 32;
  static constexpr std::size_t kMaxOutstanding = 16;

  std::uint32_t last_number() const { return first_number + static_cast<std::uint32_t>(requests.size()) - 1; }

  bool is_read = false;
  MemoryKey local_key = 0;
  RemoteRegion region;
  std::span<const RmaRequest> requests;
  bool is_fenced = false;  // it begins only when the earlier reads have fetched their bytes
  std::uint32_t first_number = 0;
};

// Compares two request numbers, which wrap around.
inline bool is_at_or_before(std::uint32_t number, std::uint32_t other) {
  return static_cast<std::int32_t>(number - other) <= 0;
}

// What a connected link can do.
struct LinkLimits {
  std::uint32_t max_inline = 0;
  std::uint32_t max_sges = 1;
  std::uint32_t send_depth = 1;  // how many requests may wait for a `sent` event
  // Beyond this many, a lane has to ask with Link::reserve_send_depth().
  std::uint32_t idle_send_depth = UINT32_MAX;
  std::uint32_t packet_bytes = 0;  // the longest packet that this side can send and the peer can receive
  // The peer has a receive queue for this link alone, with room for only Link::kSparePackets packets without frames.
  bool peer_has_own_receives = false;
  // While the peer posts no receive, the device retries a packet for ever and keeps the packet's blocks.
  bool may_retry_for_ever = false;
  std::uint32_t rma_bytes = 0;  // the longest RmaRequest; 0 if the link takes none
  // About how much the link is given in one turn while other links of its poller are sending, so that they wait little.
  std::uint32_t short_turn_bytes = 256 * 1024;
  // The link's packets lie outside the pool. Each is assembled in Link::send_buffer() as a single SGE, and is posted by
  // itself. No message can keep a received packet.
  bool has_own_buffers = false;
  // The receives that an unframed link of a device posts when it is attached, and keeps posted.
  std::uint32_t receive_depth = 0;
};

}  // namespace cqpoll::detail
