#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <optional>
#include <span>

#include "runtime/processor.h"
#include "transport/backend_api/link.h"
#include "transport/memory/shared_memory.h"

// One direction of a shared-memory link; docs/protocol.md describes the bytes. One poller writes a ring and one reads
// it. A packet is published with a single store, so a writer may die at any instruction. The ring has no position
// that the reader shares, because the lane's credits already keep the writer off what has not been read.
namespace cqpoll::detail {

struct PacketRing {
  // The most credits that the reader grants. It does so before it has finished with the packet that earns one, so there
  // is a buffer for that packet too, and another in which the writer may assemble a packet that needs no credit.
  static constexpr std::uint32_t kWindow = 16;
  static constexpr std::size_t kBuffers = kWindow + 2;
  static constexpr std::size_t kSlots = 32;
  static_assert(kSlots >= kWindow + 1 + Link::kSparePackets);

  static constexpr std::size_t kSlotBytes = 120;  // a longer packet lies in the next buffer
  static constexpr std::size_t kBufferBytes = 64 * 1024;
  // A buffer does not begin where a page does, as the pool's blocks do. AMD's processors copy several times more slowly
  // if the destination is a few bytes further into its page than the source.
  static constexpr std::size_t kBufferOffset = 1024;
  static constexpr std::size_t kBufferStride = kBufferBytes + 4096;
  static constexpr std::size_t kAllBufferBytes = 20 * SharedMemory::kAlignment;
  static_assert(kBuffers * kBufferStride <= kAllBufferBytes);

  struct Stamp {
    std::uint32_t laps;  // how often the slot has been written
    std::uint32_t length;
  };
  struct alignas(kFalseSharingBytes) Slot {
    std::atomic<std::uint64_t> stamp;
    std::array<std::byte, kSlotBytes> bytes{};
  };
  using Slots = std::array<Slot, kSlots>;

  Slot& slot() const { return slots[packets % kSlots]; }
  std::uint32_t finished_laps() const { return static_cast<std::uint32_t>(packets / kSlots); }
  std::byte* buffer() const { return buffers + kBufferOffset + next_buffer * kBufferStride; }
  void step_buffer() { next_buffer = next_buffer + 1 < kBuffers ? next_buffer + 1 : 0; }

  // These two point into the shared memory. The positions after them are private to each side.
  Slot* slots = nullptr;
  std::byte* buffers = nullptr;
  std::uint64_t packets = 0;
  std::size_t next_buffer = 0;
};

// Nothing in the ring is trusted. Whatever the peer writes, a packet lies inside the ring.
class RingReader {
 public:
  RingReader() = default;
  explicit RingReader(const PacketRing& ring) : ring_(ring) {}

  // The slot's second cache line is fetched along with the stamp, so that a packet does not cost two misses in a row.
  bool is_empty() const {
    __builtin_prefetch(&ring_.slot().bytes.back());
    return stamp().laps == ring_.finished_laps();
  }

  // For a ring that is not empty. Returns nothing if the slot holds garbage. The peer can still change the bytes.
  std::optional<std::span<std::byte>> take() {
    const PacketRing::Stamp seen = stamp();
    if (seen.laps != ring_.finished_laps() + 1 || seen.length > PacketRing::kBufferBytes) return std::nullopt;
    std::byte* bytes = ring_.slot().bytes.data();
    if (seen.length > PacketRing::kSlotBytes) {
      bytes = ring_.buffer();
      ring_.step_buffer();
    }
    ++ring_.packets;
    return std::span(bytes, seen.length);
  }

 private:
  PacketRing::Stamp stamp() const { return std::bit_cast<PacketRing::Stamp>(ring_.slot().stamp.load()); }

  PacketRing ring_;
};

}  // namespace cqpoll::detail
