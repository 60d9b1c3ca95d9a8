#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>

#include "transport/backend_api/link.h"
#include "transport/lane/send_slots.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// Where the lanes of one LinkPoller assemble their packets, one lane at a time. Headers and short payloads are written
// to the scratch block.
struct TxBatch {
  bool has_scratch_for(std::size_t bytes) const {
    return scratch.block && scratch.block->capacity - scratch_used >= bytes;
  }
  // The first of the shard's checks may come at once, so only the second shows that no block is coming back.
  bool is_scratch_stuck() const { return checks_without_scratch >= 2; }

  std::shared_ptr<LinkPoller> link_poller;
  Scratch scratch;
  std::size_t scratch_used = 0;
  std::array<Packet, Packet::kMaxBatch> packets{};
  std::size_t checks_without_scratch = 0;
  std::array<std::byte, 256> inline_packet{};  // for a packet that goes out while there is no scratch block
};

// Assembles one packet from runs of bytes that are written to the scratch block, and references to other blocks.
class PacketBuilder {
 public:
  // Copying fewer bytes than this costs less than another DMA read and a reference to their block.
  static constexpr std::size_t kCopyBelow = 512;

  // Written bytes go to `space`, whose size is also the most that the packet may hold.
  PacketBuilder(Packet& packet, TxBatch& batch, SendSlots& slots, std::span<std::byte> space, std::uint32_t max_sges)
      : packet_(packet), batch_(batch), slots_(slots), cursor_(space.data()), room_(space.size()), max_sges_(max_sges) {
    packet_.sge_count = 0;
  }

  // How many more bytes the packet can take.
  std::size_t room() const { return room_; }

  // For an unframed packet, which has no header.
  void set_beside_bytes(std::uint16_t credits, bool wakes_peer) {
    packet_.credits = credits;
    packet_.wakes_peer = wakes_peer;
  }

  bool can_write() const { return open_run_ != nullptr || can_refer(); }
  // Returns the place in the scratch block that the caller must fill.
  std::byte* write(std::size_t length) {
    if (open_run_ == nullptr) open_run_ = &add({cursor_, 0, batch_.scratch.key});
    open_run_->length += static_cast<std::uint32_t>(length);
    room_ -= length;
    return std::exchange(cursor_, cursor_ + length);
  }

  // Returns nothing if the packet cannot refer to the block, whose bytes must then be written.
  std::optional<MemoryKey> key_of(const Block& block) const {
    return max_sges_ != 1 ? batch_.link_poller->key_of(block) : std::nullopt;
  }
  bool can_refer() const { return packet_.sge_count < max_sges_; }
  // Adds the bytes without copying them, and keeps their block until the packet has been sent.
  void refer(const Piece& piece, MemoryKey key) {
    add({piece.data, static_cast<std::uint32_t>(piece.size), key});
    slots_.hold(piece.block);
    open_run_ = nullptr;
    room_ -= piece.size;
  }

  // Returns the frames that the packet has so far. Written bytes are copied, so that they keep no scratch block.
  // Throws std::bad_alloc.
  Message keep_frames() const {
    const std::span sges(packet_.sges.data(), packet_.sge_count);
    const auto is_written = [&](const Sge& sge) { return sge.data >= sges[0].data && sge.data < cursor_; };
    auto references = sges.size() - static_cast<std::size_t>(std::ranges::count_if(sges, is_written));
    Message frames;
    for (const Sge& sge : sges) {
      if (is_written(sge)) {
        frames.append(std::span(sge.data, sge.length).subspan(&sge == sges.data() ? sizeof(PacketHeader) : 0));
      } else {
        MessageBlocks::append_shared(frames,
                                     {slots_.held_block(--references), const_cast<std::byte*>(sge.data), sge.length});
      }
    }
    return frames;
  }

  // The end of the written bytes.
  const std::byte* cursor() const { return cursor_; }

 private:
  Sge& add(Sge sge) { return packet_.sges[packet_.sge_count++] = sge; }

  Packet& packet_;
  TxBatch& batch_;
  SendSlots& slots_;
  std::byte* cursor_;
  Sge* open_run_ = nullptr;  // the last SGE, if it is in the scratch block and so can grow
  std::size_t room_;
  const std::uint32_t max_sges_;
};

}  // namespace cqpoll::detail
