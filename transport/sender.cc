#include "transport/sender.h"

#include <algorithm>

#include "transport/message_parts.h"
#include "transport/wire.h"

namespace cqpoll::detail {
namespace {

// Below this, copying bytes costs less than another DMA read and a reference to their block.
constexpr std::size_t kCopyBelow = 512;
constexpr std::size_t kScratchBytes = 64 * 1024;

bool is_at_or_before(std::uint32_t number, std::uint32_t other) {
  return static_cast<std::int32_t>(number - other) <= 0;
}

}  // namespace

// One packet in the making: runs of bytes written to the scratch block, and pieces of messages between them.
class Sender::Builder {
 public:
  Builder(Packet& packet, Workbench& bench, std::size_t room, std::uint32_t max_segments)
      : packet_(packet),
        cursor_(bench.scratch->data + bench.scratch_used),
        scratch_region_(bench.scratch->region),
        room_(room),
        max_segments_(max_segments) {
    packet_.segment_count = 0;
  }

  std::size_t room() const { return room_; }
  const std::byte* cursor() const { return cursor_; }
  bool can_refer() const { return packet_.segment_count < max_segments_; }
  bool can_write() const { return run_ != nullptr || can_refer(); }

  std::byte* write(std::size_t length) {
    if (run_ == nullptr) run_ = &add({cursor_, 0, scratch_region_});
    run_->length += static_cast<std::uint32_t>(length);
    room_ -= length;
    return std::exchange(cursor_, cursor_ + length);
  }

  void refer(const std::byte* data, std::size_t length, std::uint32_t region) {
    add({data, static_cast<std::uint32_t>(length), region});
    run_ = nullptr;
    room_ -= length;
  }

 private:
  Segment& add(Segment segment) { return packet_.segments[packet_.segment_count++] = segment; }

  Packet& packet_;
  std::byte* cursor_;
  const std::uint32_t scratch_region_;
  Segment* run_ = nullptr;
  std::size_t room_;
  const std::uint32_t max_segments_;
};

void Sender::start(const TransportOptions& options, const Hello& peer, LinkLimits limits) {
  queue_depth_ = static_cast<std::uint32_t>(options.sq_size);
  signal_interval_ = std::max(queue_depth_ / 4, 1U);
  packet_bytes_ = std::min<std::uint32_t>(peer.buffer_size, kLargestBlock);
  credits_ = peer_window_ = peer.window;
  own_window_ = static_cast<std::uint32_t>(options.rq_size);
  grant_threshold_ = (own_window_ + 1) / 2;
  limits_ = limits;
  const std::uint32_t largest_inline = limits.max_segments >= 2 ? std::min(limits.max_inline, packet_bytes_) : 0;
  largest_lone_message_ = std::max(largest_inline, kLoneOverhead) - kLoneOverhead;
}

std::span<const Packet> Sender::make_packets(Workbench& bench) {
  const auto has_scratch = [&] { return bench.scratch->capacity - bench.scratch_used >= packet_bytes_; };
  if (bench.scratch && bench.scratch->has_one_holder()) bench.scratch_used = 0;
  if (!bench.scratch || !has_scratch()) [[unlikely]] {
    bench.scratch.reset(allocate_block(std::max<std::size_t>(kScratchBytes, packet_bytes_)));
    bench.scratch_used = 0;
  }

  std::size_t count = 0;
  do {
    make_packet(bench, bench.packets[count++]);
  } while (has_packet_ready() && count < bench.packets.size() && has_scratch());

  // Otherwise a connection that falls idle here would keep those blocks for ever.
  if (std::exchange(holds_unsignalled_, false)) {
    bench.packets[count - 1].signal = true;
    unsignalled_ = 0;
  }
  return {bench.packets.data(), count};
}

void Sender::make_packet(Workbench& bench, Packet& packet) {
  Builder builder(packet, bench, packet_bytes_, limits_.max_segments);
  store(builder.write(sizeof(PacketHeader)), next_header());
  // A packet with no frames needs no credit, so a grant can always go out, and earns none, so it provokes no other.
  if (credits_ != 0 && has_frames()) {
    --credits_;
    add_frames(builder);
  }
  bench.scratch_used = static_cast<std::size_t>(builder.cursor() - bench.scratch->data);

  number(packet);
  packet.is_inline = packet_bytes_ - builder.room() <= limits_.max_inline;
  if (!packet.is_inline) held_.push({packet.number, share(bench.scratch.get())});
  holds_unsignalled_ = !packet.signal && (holds_unsignalled_ || !packet.is_inline);
}

void Sender::add_frames(Builder& builder) {
  while (has_frames() && builder.room() > sizeof(FrameHeader) && builder.can_write()) {
    if (backlog_.empty()) {
      store(builder.write(sizeof(FrameHeader)), FrameHeader(FrameKind::end, 0));
      end_ = End::posted;
      end_packet_ = packets_posted_;
      return;
    }
    const Message& message = backlog_.front();
    if (!add_small_whole(message, builder) && !add_frame_of(message, builder)) return;
    backlog_bytes_ -= cost_of(message);
    backlog_.pop();
  }
}

// The common case of add_frame_of(), without its bookkeeping. Returns false if this is not that case.
bool Sender::add_small_whole(const Message& message, Builder& builder) const {
  const std::size_t size = message.size();
  if (message.piece_count() != 1 || piece_offset_ != 0) return false;
  if (size >= kCopyBelow || sizeof(FrameHeader) + size > builder.room()) return false;
  std::byte* frame = builder.write(sizeof(FrameHeader) + size);
  store(frame, FrameHeader(FrameKind::last, size));
  std::memcpy(frame + sizeof(FrameHeader), message.piece(0).data(), size);
  return true;
}

// Returns whether that was the last of the message.
bool Sender::add_frame_of(const Message& message, Builder& builder) {
  std::byte* header = builder.write(sizeof(FrameHeader));
  const std::size_t room_before = builder.room();
  while (next_piece_ < message.piece_count() && builder.room() != 0) {
    const Piece& piece = MessageParts::piece(message, next_piece_);
    const std::byte* data = piece.data + piece_offset_;
    const std::size_t length = std::min(piece.size - piece_offset_, builder.room());
    if (length < kCopyBelow || limits_.max_segments == 1) {
      if (!builder.can_write()) break;
      std::memcpy(builder.write(length), data, length);
    } else {
      if (!builder.can_refer()) break;
      builder.refer(data, length, piece.block->region);
      held_.push({packets_posted_, share(piece.block)});
    }
    piece_offset_ += length;
    if (piece_offset_ == piece.size) {
      ++next_piece_;
      piece_offset_ = 0;
    }
  }
  const bool is_last = next_piece_ == message.piece_count();
  store(header, FrameHeader(is_last ? FrameKind::last : FrameKind::part, room_before - builder.room()));
  if (is_last) next_piece_ = 0;
  return is_last;
}

void Sender::on_sent(std::uint32_t packet_number) {
  packets_sent_ = packet_number + 1;
  while (!held_.empty() && is_at_or_before(held_.front().packet_number, packet_number)) held_.pop();
  if (end_ == End::posted && is_at_or_before(end_packet_, packet_number)) end_ = End::delivered;
}

}  // namespace cqpoll::detail
