#include "transport/connection/tx_streams.h"

namespace cqpoll::detail {

void TxStreams::open(const LinkLimits& link, std::size_t max_message_size, InPlaceBlocks* in_place) {
  packet_bytes_ = link.packet_bytes;
  max_message_size_ = max_message_size;
  for (TxQueue& other : others_) other.lend_from(in_place);
  if (first_.is_inside_message() && begins_large_message(0)) admit_large_message(0);
}

std::size_t TxStreams::bytes_of_others() const {
  std::size_t bytes = 0;
  for (const TxQueue& other : others_) bytes += other.bytes();
  return bytes;
}

// A light stream's whole queue fits in one packet.
bool TxStreams::is_light(unsigned stream) const {
  return !queue(stream).is_inside_message() && queue(stream).frame_bytes() <= packet_bytes_;
}

bool TxStreams::is_paced(unsigned stream) const {
  return (are_light_ | were_light_).reset(stream).any() && !is_light(stream);
}

bool TxStreams::begins_large_message(unsigned stream) const {
  return !in_large_message_[stream] && !queue(stream).empty() && queue(stream).front_size() > kLargeAbove;
}

void TxStreams::admit_large_message(unsigned stream) {
  in_large_message_.set(stream);
  large_bytes_ += queue(stream).front_size();
}

void TxStreams::end_large_message(unsigned stream) {
  if (in_large_message_.reset(stream).none()) large_bytes_ = 0;
}

void TxStreams::on_cancelled() {
  for (unsigned stream = 0; stream < kAllStreams; ++stream) {
    if (!queue(stream).is_inside_message()) end_large_message(stream);
  }
}

std::optional<unsigned> TxStreams::next() const {
  unsigned stream = current_;
  do {
    stream = stream + 1 < kAllStreams ? stream + 1 : 0;
    if (!queue(stream).has_frames() || (paced_since_pong_ >= paced_packets_per_pong_ && is_paced(stream))) continue;
    if (begins_large_message(stream) && large_bytes_ != 0 &&
        large_bytes_ + queue(stream).front_size() > max_message_size_)
      continue;
    return stream;
  } while (stream != current_);
  return std::nullopt;
}

// The ping goes with the first of the packets, so that its pong is back before the peer has run out of them.
bool TxStreams::wants_pong(bool can_post_frames) const {
  if (paced_since_pong_ != 0) return true;
  for (unsigned stream = 0; can_post_frames && stream < kAllStreams; ++stream) {
    if (queue(stream).has_frames() && is_paced(stream)) return has_frames();
  }
  return false;
}

std::size_t TxStreams::frame_bytes() const {
  const std::optional<unsigned> stream = next();
  return stream ? sizeof(FrameHeader) + queue(*stream).frame_bytes() : 0;
}

void TxStreams::write_frames(PacketBuilder& builder) {
  const unsigned stream = next().value_or(current_);
  if (std::exchange(current_, stream) != stream) {
    const auto kind = static_cast<FrameKind>(static_cast<unsigned>(FrameKind::stream) + stream);
    store(builder.write(sizeof(FrameHeader)), FrameHeader(kind, 0));
  }
  if (is_light(stream)) are_light_.set(stream);
  if (is_paced(stream)) ++paced_since_pong_;
  if (begins_large_message(stream)) admit_large_message(stream);

  TxQueue& from = queue(stream);
  const std::size_t entries_before = from.size();
  from.write_frames(builder, kLargeAbove);
  if (from.size() != entries_before) end_large_message(stream);
}

}  // namespace cqpoll::detail
