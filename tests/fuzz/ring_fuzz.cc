// Plays a peer that writes what it likes into a shared-memory ring, even while the reader is inside a packet. The
// packets go on to a lane and its RxQueue, which also take loans of in-place blocks.
//
// The input is a list of steps. Each has one byte for the action, one byte of length, and that many bytes.
#include <sanitizer/asan_interface.h>

#include "tests/fuzz/server.h"
#include "transport/backends/shm/packet_ring.h"

namespace {

using namespace cqpoll::detail;

enum class Action : std::uint8_t { post, post_frame, post_unchecked_stamp, scribble_on_slots, scribble_during_handler };

std::shared_ptr<InPlaceBlocks> make_in_place_blocks() {
  constexpr std::size_t kArea = InPlaceBlocks::area_bytes(2);
  static const auto memory = std::make_shared<const SharedMemory>(make_shared_file("fuzz", 2 * kArea), 2 * kArea);
  return std::make_shared<InPlaceBlocks>(memory, memory->bytes().first(kArea), memory->bytes().last(kArea));
}

class Peer {
 public:
  // Returns false once the reader has ended the connection.
  bool step(std::uint8_t code, std::span<const std::byte> bytes) {
    const auto options = static_cast<std::uint8_t>(code >> 1);
    switch (Action{static_cast<std::uint8_t>(code % 5)}) {
      case Action::post: post(bytes, {ring_.finished_laps() + 1, static_cast<std::uint32_t>(bytes.size())}); break;
      case Action::post_frame: post_frame(FrameKind{static_cast<std::uint8_t>(code % 7)}, bytes); break;
      case Action::post_unchecked_stamp:
        if (bytes.size() >= 8) post(bytes.subspan(8), load<PacketRing::Stamp>(bytes.data()));
        break;
      case Action::scribble_on_slots:
        std::ranges::copy(bytes, reinterpret_cast<std::byte*>(slots_->data()) + (code >> 2) * 60);
        break;
      case Action::scribble_during_handler: scribble_ = bytes; break;
    }
    return read_all(options);
  }

 private:
  // A packet with a right header, so that the fuzzer gets to the frames without having to guess that.
  void post_frame(FrameKind kind, std::span<const std::byte> bytes) {
    const bool is_first = ring_.packets == 0;
    std::string packet = bytes_of(PacketHeader{.flags = static_cast<std::uint8_t>(is_first ? PacketHeader::open : 0),
                                               .sequence = static_cast<std::uint32_t>(ring_.packets)});
    if (!is_first)
      packet.append(bytes_of(FrameHeader(kind, bytes.size())))
          .append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    post(std::as_bytes(std::span(packet)), {ring_.finished_laps() + 1, static_cast<std::uint32_t>(packet.size())});
  }

  void post(std::span<const std::byte> bytes, PacketRing::Stamp stamp) {
    const bool is_long = stamp.length > PacketRing::kSlotBytes;
    std::ranges::copy(bytes.first(is_long ? bytes.size() : std::min(bytes.size(), PacketRing::kSlotBytes)),
                      is_long ? ring_.buffer() : ring_.slot().bytes.data());
    ring_.slot().stamp.store(std::bit_cast<std::uint64_t>(stamp));
    ++ring_.packets;
    if (is_long) ring_.step_buffer();
  }

  // The bytes just behind a packet are poisoned meanwhile, so that reading beyond it shows even inside the ring.
  bool read_all(std::uint8_t options) {
    for (std::size_t left = PacketRing::kSlots; left > 0 && !reader_.is_empty(); --left) {
      const std::optional<std::span<std::byte>> packet = reader_.take();
      if (!packet) return false;
      packet_ = *packet;
      require(is_inside(std::as_bytes(std::span(*slots_))) || is_inside(buffers()));
      [[maybe_unused]] const std::size_t poisoned =
          packet_.size() > PacketRing::kSlotBytes ? 8 : PacketRing::kSlotBytes - packet_.size();
      ASAN_POISON_MEMORY_REGION(packet_.data() + packet_.size(), poisoned);
      const bool goes_on = server_.take(packet_, nullptr, options);
      ASAN_UNPOISON_MEMORY_REGION(packet_.data() + packet_.size(), poisoned);
      in_place_->return_unused();
      if (!goes_on) return false;
    }
    return true;
  }

  bool is_inside(std::span<const std::byte> area) const {
    return packet_.data() >= area.data() && packet_.data() + packet_.size() <= area.data() + area.size();
  }
  void scribble() const {
    std::ranges::copy(scribble_.first(std::min(scribble_.size(), packet_.size())), packet_.begin());
  }

  static std::span<std::byte> buffers() {
    static std::vector<std::byte> bytes(PacketRing::kAllBufferBytes);
    return bytes;
  }
  // Clearing all the buffers for each input would take most of the time, so only what a step can write is cleared.
  static PacketRing clean_ring(PacketRing::Slot* slots) {
    PacketRing ring{slots, buffers().data()};
    for (std::size_t left = PacketRing::kBuffers; left > 0; --left, ring.step_buffer())
      std::memset(ring.buffer(), 0, 512);
    return ring;
  }

  const std::unique_ptr<PacketRing::Slots> slots_ = std::make_unique<PacketRing::Slots>();
  PacketRing ring_ = clean_ring(slots_->data());
  RingReader reader_{ring_};
  std::span<std::byte> packet_;
  std::span<const std::byte> scribble_;
  const std::shared_ptr<InPlaceBlocks> in_place_ = make_in_place_blocks();
  Server server_{in_place_, [this] { scribble(); }};
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Peer peer;
  std::span input(data, size);
  while (input.size() >= 2) {
    const auto bytes = input.subspan(2, std::min<std::size_t>(input[1], input.size() - 2));
    if (!peer.step(input[0], std::as_bytes(bytes))) break;
    input = input.subspan(2 + bytes.size());
  }
  return 0;
}
