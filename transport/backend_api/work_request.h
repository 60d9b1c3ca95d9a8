#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cqpoll/memory.h"

// What a link is asked to move. A packet is one work request, and lands in one receive buffer.
namespace cqpoll::detail {

// How one device names registered memory, to itself or to its peers.
using MemoryKey = std::uint64_t;

// The bytes of an inline packet may be anywhere, and need no key.
struct Sge {
  const std::byte* data;
  std::uint32_t length;
  MemoryKey key;
};

struct Packet {
  static constexpr std::size_t kMaxSges = 4;
  static constexpr std::size_t kMaxBatch = 16;

  std::array<Sge, kMaxSges> sges;
  std::uint32_t sge_count;
  std::uint32_t number;  // counts a link's work requests
  bool is_inline;        // the bytes are copied before post() returns
  bool signal;           // asks for a `sent` event, which covers all earlier requests too
};

// The commonest packet, which has a way of its own: two runs of bytes, inline.
struct InlinePacket {
  std::span<const std::byte> head;
  std::span<const std::byte> body;
  std::uint32_t number;
  bool signal;
};

// What a peer has exposed.
struct RemoteRegion {
  std::uint64_t address = 0;
  std::uint64_t length = 0;
  Access access = Access::read;
  MemoryKey key = 0;

  bool operator==(const RemoteRegion&) const = default;
};

// A one-sided read or write. It is numbered with the packets, and always has its `sent` event.
struct RmaRequest {
  static constexpr std::size_t kMaxOutstanding = 16;

  bool is_read = false;
  std::span<const std::byte> local;
  MemoryKey local_key = 0;
  RemoteRegion region;
  std::uint64_t offset = 0;
  std::uint32_t number = 0;
};

struct LinkLimits {
  std::uint32_t max_inline = 0;
  std::uint32_t max_sges = 1;
  std::uint32_t send_depth = 1;        // requests that may be not yet `sent`
  std::uint32_t packet_bytes = 0;      // that this side can send, and the peer receive
  bool peer_has_own_receives = false;  // it has room for Link::kSparePackets without frames, and no more
  std::uint32_t rma_bytes = 0;         // 0: the link has no one-sided transfers
};

}  // namespace cqpoll::detail
