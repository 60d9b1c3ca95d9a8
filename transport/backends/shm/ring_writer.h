#pragma once

#include <algorithm>

#include "transport/backends/shm/packet_ring.h"

namespace cqpoll::detail {

// Writes a ring, for one data poller. A buffer has pages only as far as packets have needed them, so a quiet link takes
// little memory. A poller's buffers share a budget, beyond which each has one page and the packets are shorter.
class RingWriter {
 public:
  static constexpr std::size_t kBudgetBytes = std::size_t{32} << 20;

  RingWriter() = default;
  // `poller_bytes` is the sum of the buffers' bytes in all of the poller's rings.
  RingWriter(const PacketRing& ring, std::size_t& poller_bytes) : ring_(ring), poller_bytes_(&poller_bytes) {}

  // Where to assemble the next packet. It may be shorter than `wanted`. A packet for a slot is assembled in private
  // memory, because the reader would take the slot's lines back between the writes.
  std::span<std::byte> space_for(std::size_t wanted) {
    if (wanted <= PacketRing::kSlotBytes) return short_packet_;
    const std::uint32_t& size = buffer_sizes_[ring_.next_buffer];
    if (std::min(wanted, PacketRing::kBufferBytes) > size) [[unlikely]] {
      grow_buffer(wanted);
    }
    return size != 0 ? std::span(ring_.buffer(), size) : short_packet_;
  }

  // The packet lies at the start of space_for().
  void write(std::span<const std::byte> packet) {
    if (packet.size() <= PacketRing::kSlotBytes) {
      write_short({}, packet);
      return;
    }
    ring_.step_buffer();
    has_written_buffer_ = true;
    publish(packet.size());
  }
  // Together, the two parts must fit in a slot.
  void write_short(std::span<const std::byte> head, std::span<const std::byte> body) {
    std::ranges::copy(body, std::ranges::copy(head, ring_.slot().bytes.data()).out);
    publish(head.size() + body.size());
  }

  // Frees the buffers' pages if no buffer has been written since the previous call. The reader must have finished with
  // all that was written before that call.
  void release_idle_buffers() noexcept;
  // For a link that writes no more. The pages stay, because the reader may not have finished with them.
  void leave_budget() noexcept;

 private:
  void grow_buffer(std::size_t wanted) noexcept;

  // The store is seq_cst, so that it comes before the link's look at whether the reader needs the doorbell.
  void publish(std::size_t length) {
    const PacketRing::Stamp stamp{ring_.finished_laps() + 1, static_cast<std::uint32_t>(length)};
    ring_.slot().stamp.store(std::bit_cast<std::uint64_t>(stamp));
    ++ring_.packets;
  }

  PacketRing ring_;
  std::size_t* poller_bytes_ = nullptr;
  bool has_written_buffer_ = false;
  std::array<std::uint32_t, PacketRing::kBuffers> buffer_sizes_{};
  std::array<std::byte, PacketRing::kSlotBytes> short_packet_{};
};

}  // namespace cqpoll::detail
