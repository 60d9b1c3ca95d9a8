// What a lane does for a ForeignWire. On a device, a packet with bytes costs a credit as usual, and credits travel
// beside the bytes. An in-band link needs none, because the kernel holds the peer back while the lane does not read.
#include "transport/lane/lane.h"

namespace cqpoll::detail {

// Each side has its whole window from the start, without a grant.
void Lane::open_unframed() {
  if (rx_credits_.is_open()) return;
  if (state_ == State::probing) state_ = State::up;
  tx_credits_.granted = tx_credits_.window = config_.peer_window;
  rx_credits_.open(config_.max_window, config_.max_window);
  rx_credits_.grant();
  owner_->on_lane_up();
}

Violation Lane::receive_unframed(const LinkEvent& packet) {
  const std::uint64_t credits = link_->take_credits();
  if (credits > tx_credits_.window - (tx_credits_.granted - tx_credits_.spent))
    return "it grants more credits than its window";
  tx_credits_.granted += static_cast<std::uint32_t>(credits);
  Piece bytes{packet.block, packet.data, packet.value};
  if (bytes.size == 0) return nullptr;
  open_unframed();                       // the bytes may have overtaken the end of the handshake
  if (sink_ == nullptr) return nullptr;  // the user has aborted the connection in on_open

  const bool must_wait = slice_->defers_new_packets() || !backlog_.empty();
  const bool withholds_credit = must_wait && !config_.is_in_band;
  if (!config_.is_in_band) rx_credits_.withhold();
  if (rx_credits_.is_overdrawn()) return "it sends without credit";
  if (!must_wait) {
    if (!config_.is_in_band) rx_credits_.release();
    if (const Violation violation = sink_->on_frames(bytes)) return violation;
  }
  if (bytes.size == 0 || sink_ == nullptr) return nullptr;
  defer(bytes, withholds_credit);
  link_->hold_input(true);
  return nullptr;
}

// The peer is woken by the last packet for now, and by enough others to keep the credits flowing both ways.
void Lane::write_unframed_packet(PacketBuilder& builder, FrameSource* source) {
  const std::uint16_t credits = rx_credits_.grant();
  if (source != nullptr && has_credit() && source->has_frames()) {
    if (!config_.is_in_band) ++tx_credits_.spent;
    source->write_frames(builder);
    has_waiting_frames_ = source->has_frames();
  }
  unnoticed_by_peer_ += 1U + credits;
  const bool is_last = source == nullptr || !has_waiting_frames_ || !has_credit();
  const bool wakes_peer = is_last || unnoticed_by_peer_ > std::min(config_.peer_window, config_.max_window) / 4;
  if (wakes_peer) unnoticed_by_peer_ = 0;
  builder.set_beside_bytes(credits, wakes_peer);
}

// The peer cannot be pinged, so the only sign of a frozen one is that it returns no credit.
Lane::Health Lane::tick_unframed() {
  keepalive_.tick({.requests_completed = tx_credits_.granted}, has_waiting_frames_ && !has_credit());
  return keepalive_.have_sends_timed_out() ? Health::peer_has_no_room : Health::good;
}

}  // namespace cqpoll::detail
