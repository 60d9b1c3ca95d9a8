// How a lane makes packets and posts them, as far as the peer's credits and the link's send slots allow.
#include <cstring>

#include "transport/lane/lane.h"

namespace cqpoll::detail {

PacketHeader Lane::next_header(std::uint16_t flags) {
  return {.flags = static_cast<std::uint8_t>(flags & ~kSendNow),
          .credits = rx_credits_.grant(),
          .sequence = packets_made_++};
}

bool Lane::send_inline(const Piece& message) {
  struct Headers {
    PacketHeader packet;
    FrameHeader frame;
  };
  ++tx_credits_.spent;
  const Headers headers{next_header(0), FrameHeader(FrameKind::last, message.size)};
  InlinePacket packet{std::as_bytes(std::span(&headers, 1)), {message.data, message.size}};
  slots_.take_slot(packet);
  return link_->post_inline(packet);
}

bool Lane::post_rma(RmaChain& chain) {
  slots_.take_slots(chain);
  return link_->post_rma(chain);
}

bool Lane::confirm_sends() {
  if (slots_.signal_all_from_now()) flags_ |= kSendNow;
  return flags_ == 0 && slots_.is_idle() && !link_->has_unacknowledged_bytes();
}

bool Lane::note_credit_wait() {
  if (has_credit() || spent_at_last_credit_wait_ == tx_credits_.spent) return false;
  spent_at_last_credit_wait_ = tx_credits_.spent;
  return true;
}

bool Lane::deepen_send_queue() {
  const std::uint32_t before = slots_.depth();
  if (before != limits_.send_depth)
    slots_.set_depth(link_->reserve_send_depth(std::min(2 * before, limits_.send_depth)));
  return slots_.depth() != before;
}

Lane::PostResult Lane::post_packets(FrameSource& source, Turn turn) {
  has_waiting_frames_ = source.has_frames();
  const PostResult result = has_packet_ready()
                                ? post_batch(source, turn == Turn::is_short ? limits_.short_turn_bytes : SIZE_MAX)
                                : PostResult::done;
  if (!has_free_slot() && has_waiting_frames_ && has_credit()) deepen_send_queue();
  return result;
}

Lane::PostResult Lane::post_batch(FrameSource& source, std::size_t max_bytes) {
  if (limits_.has_own_buffers) return post_from_send_buffer(source, max_bytes);
  const std::size_t max_packets = std::clamp<std::size_t>(max_bytes / limits_.packet_bytes, 1, Packet::kMaxBatch);
  if (!batch_->has_scratch_for(limits_.packet_bytes)) [[unlikely]] {
    batch_->scratch = {};  // first, because the LinkPoller may hand out the same block if nothing else holds it
    batch_->scratch = batch_->link_poller->take_scratch();
    batch_->scratch_used = 0;
    if (batch_->scratch.block) batch_->checks_without_scratch = 0;
  }
  const std::size_t count =
      batch_->scratch.block ? make_batch(source, max_packets) : make_packet_without_scratch(source);
  if (count == 0) return PostResult::no_scratch;
  return link_->post({batch_->packets.data(), count}) ? PostResult::done : PostResult::link_failed;
}

std::size_t Lane::make_batch(FrameSource& source, std::size_t max_packets) {
  std::size_t count = 0;
  do {
    make_packet(source, batch_->packets[count++]);
  } while (has_packet_ready() && count < max_packets && batch_->has_scratch_for(limits_.packet_bytes));

  // Without a signal at the end, a lane that falls idle here would keep its blocks for ever. An unframed lane
  // has no other way to learn that its bytes have arrived.
  if (slots_.holds_blocks() || config_.is_unframed) slots_.signal(batch_->packets[count - 1]);
  return count;
}

// A packet without frames needs no credit, so a grant can always go out. Such a packet earns no credit either, so one
// grant never provokes another.
[[gnu::always_inline]] inline void Lane::write_packet(PacketBuilder& builder, FrameSource* source) {
  if (config_.is_unframed) [[unlikely]] {
    write_unframed_packet(builder, source);
    return;
  }
  store(builder.write(sizeof(PacketHeader)), next_header(flags_));
  if ((flags_ & (PacketHeader::padded | PacketHeader::note)) != 0) [[unlikely]] {
    write_in_place_of_frames(builder);
    return;
  }
  if (source == nullptr || !has_credit() || !source->has_frames()) return;
  ++tx_credits_.spent;
  source->write_frames(builder);
  has_waiting_frames_ = source->has_frames();
}

void Lane::write_in_place_of_frames(PacketBuilder& builder) {
  if ((flags_ & PacketHeader::note) != 0) {
    note_->copy(reinterpret_cast<char*>(builder.write(note_->size())), note_->size());
    return;
  }
  const std::size_t padding = builder.room();
  std::memset(builder.write(padding), 0, padding);
}

Lane::PostResult Lane::post_from_send_buffer(FrameSource& source, std::size_t max_bytes) {
  Packet& packet = batch_->packets[0];
  const std::span space = link_->send_buffer(sizeof(PacketHeader) + (has_credit() ? source.frame_bytes() : 0));
  PacketBuilder builder(packet, *batch_, slots_, space.first(std::min(space.size(), max_bytes)), 1);
  write_packet(builder, &source);
  finish_packet(packet);
  return link_->post({&packet, 1}) ? PostResult::done : PostResult::link_failed;
}

void Lane::make_packet(FrameSource& source, Packet& packet) {
  std::byte* place = batch_->scratch.block->data + batch_->scratch_used;
  PacketBuilder builder(packet, *batch_, slots_, {place, limits_.packet_bytes}, limits_.max_sges);
  write_packet(builder, &source);
  batch_->scratch_used += static_cast<std::size_t>(builder.cursor() - place);
  packet.is_inline = limits_.packet_bytes - builder.room() <= limits_.max_inline;
  if (!packet.is_inline) slots_.hold(batch_->scratch.block.get());
  finish_packet(packet);
}

// The stuck peers of other lanes may hold all the scratch blocks. An inline packet needs none, so grants and pings
// never wait. Frames wait a little, because inline packets are tiny and a block normally comes back in microseconds.
// Returns the number of packets made.
std::size_t Lane::make_packet_without_scratch(FrameSource& source) {
  const auto room = std::min<std::size_t>({limits_.max_inline, limits_.packet_bytes, batch_->inline_packet.size()});
  const bool takes_frames = batch_->is_scratch_stuck() && room > sizeof(PacketHeader) + sizeof(FrameHeader) &&
                            source.fits_in(room - sizeof(PacketHeader));
  const std::size_t note_size = (flags_ & PacketHeader::note) != 0 ? note_->size() : 0;
  if (room < sizeof(PacketHeader) + note_size || !is_packet_due(takes_frames && source.has_frames())) return 0;
  Packet& packet = batch_->packets[0];
  PacketBuilder builder(packet, *batch_, slots_, {batch_->inline_packet.data(), room}, 1);
  write_packet(builder, takes_frames ? &source : nullptr);
  packet.is_inline = true;
  finish_packet(packet);
  if (config_.is_unframed) slots_.signal(packet);
  return 1;
}

void Lane::finish_packet(Packet& packet) {
  slots_.take_slot(packet);
  if (flags_ != 0) [[unlikely]] {
    note_flags_posted(packet);
  }
}

// The server's first round trip is from its pong to the client's `open`. A close waits until `end_seen` has been sent,
// so that packet is signalled.
void Lane::note_flags_posted(Packet& packet) {
  const bool has_ping = (flags_ & PacketHeader::ping) != 0;
  if ((has_ping && keepalive_.is_ping_timed()) || state_ == State::probing) keepalive_.start_timing();
  if (has_ping) spent_at_ping_ = tx_credits_.spent;
  if (config_.has_failover && (has_ping || (flags_ & PacketHeader::pong) != 0)) slots_.signal(packet);
  if ((flags_ & PacketHeader::end_seen) != 0) {
    end_seen_ = EndSeen::posted;
    end_seen_request_ = packet.number;
    packet.signal = true;
  }
  flags_ = 0;
}

}  // namespace cqpoll::detail
