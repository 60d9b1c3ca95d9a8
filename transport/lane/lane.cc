#include "transport/lane/lane.h"

#include <algorithm>

#include "transport/memory/message_parts.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

// Below this, copying bytes costs less than another DMA read and a reference to their block.
constexpr std::size_t kCopyBelow = 512;

bool is_at_or_before(std::uint32_t number, std::uint32_t other) {
  return static_cast<std::int32_t>(number - other) <= 0;
}

}  // namespace

// One packet in the making: runs of bytes written to the scratch block, and pieces of messages between them.
class Sender::Builder {
 public:
  Builder(Packet& packet, Queue& queue, std::size_t room, std::uint32_t max_sges)
      : packet_(packet),
        queue_(queue),
        cursor_(queue.bench.scratch->data + queue.bench.scratch_used),
        room_(room),
        max_segments_(max_sges) {
    packet_.sge_count = 0;
  }

  std::size_t room() const { return room_; }
  const std::byte* cursor() const { return cursor_; }
  bool can_refer() const { return packet_.sge_count < max_segments_; }
  std::optional<MemoryKey> key_of(const Block& block) const {
    return max_segments_ != 1 ? queue_.key_of(block) : std::nullopt;
  }
  bool can_write() const { return run_ != nullptr || can_refer(); }

  std::byte* write(std::size_t length) {
    if (run_ == nullptr) run_ = &add({cursor_, 0, queue_.bench.scratch_key});
    run_->length += static_cast<std::uint32_t>(length);
    room_ -= length;
    return std::exchange(cursor_, cursor_ + length);
  }

  void refer(const std::byte* data, std::size_t length, MemoryKey key) {
    add({data, static_cast<std::uint32_t>(length), key});
    run_ = nullptr;
    room_ -= length;
  }

 private:
  Sge& add(Sge segment) { return packet_.sges[packet_.sge_count++] = segment; }

  Packet& packet_;
  Queue& queue_;
  std::byte* cursor_;
  Sge* run_ = nullptr;
  std::size_t room_;
  const std::uint32_t max_segments_;
};

void Sender::start(const Hello& peer, LinkLimits limits) {
  queue_depth_ = limits.send_depth;
  signal_interval_ = std::max(queue_depth_ / 4, 1U);
  packet_bytes_ = limits.packet_bytes;
  peer_window_ = peer.window;
  limits_ = limits;
  const std::uint32_t largest_inline = limits.max_sges >= 2 ? std::min(limits.max_inline, packet_bytes_) : 0;
  largest_lone_message_ = std::max(largest_inline, kLoneOverhead) - kLoneOverhead;
}

Sender Sender::take_backlog() {
  Sender next;
  next.backlog_ = std::move(backlog_);
  next.backlog_bytes_ = std::exchange(backlog_bytes_, 0);
  return next;
}

std::size_t Sender::push_operation(Message&& message) {
  MessageBlocks::mark_as_operation(message);
  push(std::move(message));
  return ++operations_queued_;
}

std::size_t Sender::cancel_waiting() {
  Ring<Message> all = std::move(backlog_);
  backlog_bytes_ = 0;
  std::size_t dropped = 0;
  for (bool has_begun = is_inside_message_; !all.empty(); all.pop(), has_begun = false) {
    has_begun || MessageBlocks::is_operation(all.front()) ? push(std::move(all.front())) : static_cast<void>(++dropped);
  }
  return dropped;
}

bool Sender::has_message_above(std::size_t size) {
  for (std::size_t index = 0; index < backlog_.size(); ++index) {
    if (backlog_[index].size() > size) return true;
  }
  return false;
}

std::span<const Packet> Sender::make_packets(Queue& queue, std::size_t most) {
  Workbench& bench = queue.bench;
  const auto has_scratch = [&] { return bench.scratch->capacity - bench.scratch_used >= packet_bytes_; };
  if (!bench.scratch || !has_scratch()) [[unlikely]] {
    bench.scratch.reset();
    queue.supply_scratch();
    bench.scratch_used = 0;
    if (!bench.scratch) return make_bare_packet(bench);
  }

  std::size_t count = 0;
  do {
    make_packet(queue, bench.packets[count++]);
  } while (has_packet_ready() && count < most && has_scratch());

  // Otherwise a connection that falls idle here would keep those blocks for ever.
  if (std::exchange(holds_unsignalled_, false)) {
    bench.packets[count - 1].signal = true;
    unsignalled_ = 0;
  }
  return {bench.packets.data(), count};
}

PacketHeader Sender::next_header_with_flags() {
  if ((flags_ & PacketHeader::end_seen) != 0) end_seen_ = End::queued;
  return next_header(std::exchange(flags_, 0) & ~kEarlyGrant & 0xff);
}

void Sender::number_with_flags(Packet& packet) {
  number(packet);
  if (end_seen_ != End::queued) return;
  end_seen_ = End::posted;
  end_seen_packet_ = packet.number;
  packet.signal = true;
}

// Grants and pings do not wait for a scratch block, which a stuck peer of another connection may be holding.
std::span<const Packet> Sender::make_bare_packet(Workbench& bench) {
  if ((flags_ == 0 && !window_.is_grant_due()) || limits_.max_inline < sizeof(PacketHeader)) return {};
  bench.bare_header = next_header_with_flags();
  Packet& packet = bench.packets[0];
  packet.sges[0] = {reinterpret_cast<const std::byte*>(&bench.bare_header), sizeof(PacketHeader), 0};
  packet.sge_count = 1;
  packet.is_inline = true;
  number_with_flags(packet);
  return {&packet, 1};
}

void Sender::make_packet(Queue& queue, Packet& packet) {
  Workbench& bench = queue.bench;
  Builder builder(packet, queue, packet_bytes_, limits_.max_sges);
  store(builder.write(sizeof(PacketHeader)), next_header_with_flags());
  // A packet with no frames needs no credit, so a grant can always go out, and earns none, so it provokes no other.
  if (credits_ != 0 && has_frames()) {
    --credits_;
    add_frames(builder);
  }
  bench.scratch_used = static_cast<std::size_t>(builder.cursor() - bench.scratch->data);

  number_with_flags(packet);
  packet.is_inline = packet_bytes_ - builder.room() <= limits_.max_inline;
  if (!packet.is_inline) held_.push({packet.number, share(bench.scratch.get())});
  holds_unsignalled_ = !packet.signal && (holds_unsignalled_ || !held_.empty());
}

void Sender::add_frames(Builder& builder) {
  while (has_frames() && builder.room() > sizeof(FrameHeader) && builder.can_write()) {
    if (backlog_.empty()) {
      store(builder.write(sizeof(FrameHeader)), FrameHeader(FrameKind::end, 0));
      end_ = End::posted;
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
  if (message.piece_count() != 1 || is_inside_message_ || MessageBlocks::is_operation(message)) return false;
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
    const Piece& piece = MessageBlocks::piece(message, next_piece_);
    const std::byte* data = piece.data + piece_offset_;
    const std::size_t length = std::min(piece.size - piece_offset_, builder.room());
    if (const auto key = length >= kCopyBelow ? builder.key_of(*piece.block) : std::nullopt; !key) {
      if (!builder.can_write()) break;
      std::memcpy(builder.write(length), data, length);
    } else {
      if (!builder.can_refer()) break;
      builder.refer(data, length, *key);
      held_.push({packets_posted_, share(piece.block)});
    }
    piece_offset_ += length;
    if (piece_offset_ == piece.size) {
      ++next_piece_;
      piece_offset_ = 0;
    }
  }
  const bool is_last = next_piece_ == message.piece_count();
  const bool is_operation = MessageBlocks::is_operation(message);
  const FrameKind kind = !is_last ? FrameKind::part : is_operation ? FrameKind::operation : FrameKind::last;
  store(header, FrameHeader(kind, room_before - builder.room()));
  is_inside_message_ = !is_last;
  if (is_last) next_piece_ = 0;
  if (is_last && is_operation) --operations_queued_;
  return is_last;
}

void Sender::on_sent(std::uint32_t packet_number) {
  packets_sent_ = packet_number + 1;
  while (!held_.empty() && is_at_or_before(held_.front().packet_number, packet_number)) held_.pop();
  if (end_seen_ == End::posted && is_at_or_before(end_seen_packet_, packet_number)) end_seen_ = End::delivered;
}

}  // namespace cqpoll::detail
