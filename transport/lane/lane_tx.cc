// How a lane makes packets and posts them, as far as the peer's credits and the link's send slots allow.
#include "transport/lane/lane.h"

namespace cqpoll::detail {

PacketHeader Lane::next_header(std::uint8_t flags) {
  return {.flags = static_cast<std::uint8_t>(flags & ~kEarlyGrant),
          .credits = rx_credits_.grant(),
          .sequence = packets_made_++};
}

bool Lane::send_inline(const Message& message) {
  struct Headers {
    PacketHeader packet;
    FrameHeader frame;
  };
  ++tx_credits_.spent;
  const Headers headers{next_header(0), FrameHeader(FrameKind::last, message.size())};
  InlinePacket packet{std::as_bytes(std::span(&headers, 1)), message.piece(0)};
  slots_.take_slot(packet);
  return link_->post_inline(packet);
}

bool Lane::post_rma(RmaRequest& request) {
  request.number = slots_.take_signalled_slot();
  return link_->post_rma(request);
}

bool Lane::note_credit_wait() {
  if (has_credit() || spent_at_last_credit_wait_ == tx_credits_.spent) return false;
  spent_at_last_credit_wait_ = tx_credits_.spent;
  return true;
}

Lane::PostResult Lane::post_packets(FrameSource& source) {
  has_waiting_frames_ = source.has_frames();
  while (has_packet_ready()) {
    if (const PostResult result = post_batch(source, Packet::kMaxBatch); result != PostResult::done) return result;
  }
  return PostResult::done;
}

Lane::PostResult Lane::post_batch(FrameSource& source, std::size_t max_packets) {
  if (!batch_->has_scratch_for(limits_.packet_bytes)) [[unlikely]] {
    batch_->scratch = {};  // first, because the LinkPoller may hand out the same block if nothing else holds it
    batch_->scratch = batch_->link_poller->take_scratch();
    batch_->scratch_used = 0;
  }
  const std::size_t count = batch_->scratch.block ? make_batch(source, max_packets) : make_bare_packet();
  if (count == 0) return PostResult::no_scratch;
  return link_->post({batch_->packets.data(), count}) ? PostResult::done : PostResult::link_failed;
}

std::size_t Lane::make_batch(FrameSource& source, std::size_t max_packets) {
  std::size_t count = 0;
  do {
    make_packet(source, batch_->packets[count++]);
  } while (has_packet_ready() && count < max_packets && batch_->has_scratch_for(limits_.packet_bytes));

  // Without a signal at the end, a lane that falls idle here would keep its blocks for ever.
  if (slots_.holds_blocks()) slots_.signal(batch_->packets[count - 1]);
  return count;
}

void Lane::make_packet(FrameSource& source, Packet& packet) {
  PacketBuilder builder(packet, *batch_, slots_, limits_);
  store(builder.write(sizeof(PacketHeader)), next_header(flags_));
  // A packet without frames needs no credit, so a grant can always go out. Such a packet earns no credit either, so
  // one grant never provokes another.
  if (has_credit() && source.has_frames()) {
    ++tx_credits_.spent;
    source.write_frames(builder);
    has_waiting_frames_ = source.has_frames();
  }
  builder.finish();
  packet.is_inline = limits_.packet_bytes - builder.room() <= limits_.max_inline;
  if (!packet.is_inline) slots_.hold(batch_->scratch.block.get());
  finish_packet(packet);
}

// Grants and pings do not wait for a scratch block, because the stuck peer of another lane may be holding all of them.
// Returns the number of packets made, which is 0 if only frames are waiting.
std::size_t Lane::make_bare_packet() {
  if ((flags_ == 0 && !rx_credits_.is_grant_due()) || limits_.max_inline < sizeof(PacketHeader)) return 0;
  batch_->bare_header = next_header(flags_);
  Packet& packet = batch_->packets[0];
  packet.sges[0] = {reinterpret_cast<const std::byte*>(&batch_->bare_header), sizeof(PacketHeader), 0};
  packet.sge_count = 1;
  packet.is_inline = true;
  finish_packet(packet);
  return 1;
}

// The packet has taken the raised flags. A close waits until `end_seen` has been sent, so that packet is signalled.
void Lane::finish_packet(Packet& packet) {
  slots_.take_slot(packet);
  if ((flags_ & PacketHeader::end_seen) != 0) {
    end_seen_ = EndSeen::posted;
    end_seen_request_ = packet.number;
    packet.signal = true;
  }
  flags_ = 0;
}

}  // namespace cqpoll::detail
