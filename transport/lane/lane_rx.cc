// How a lane checks the packets that it receives, and delivers their frames at once or from its backlog.
#include <new>

#include "transport/lane/lane.h"

namespace cqpoll::detail {

bool Lane::on_packet(const LinkEvent& packet) noexcept try {
  if (sink_ == nullptr) return false;
  if (const Violation violation = config_.is_unframed ? receive_unframed(packet) : receive(packet)) [[unlikely]] {
    owner_->on_violation(violation);
    return false;
  }
  return has_packet_ready();
} catch (const std::bad_alloc&) {
  owner_->on_out_of_memory();
  return false;
}

// Nothing in a packet is trusted. Its header takes effect at once, whatever waits in the backlog.
Violation Lane::receive(const LinkEvent& packet) {
  if (packet.value < sizeof(PacketHeader)) return "a packet is shorter than its header";
  const auto header = load_once<PacketHeader>(packet.data);
  if (header.version != kWireVersion) return "a packet has an unknown version";
  if (header.sequence != packets_received_++) return "a packet is out of sequence";
  tx_credits_.granted += header.credits;

  Piece frames{packet.block, packet.data + sizeof(header), packet.value - sizeof(header)};
  if (header.flags != 0 || frames.size == 0) [[unlikely]] {
    if ((header.flags & PacketHeader::padded) != 0 && !rx_credits_.is_open()) frames.size = 0;
    const bool has_note = (header.flags & PacketHeader::note) != 0 && config_.takes_notes;
    const Piece note = has_note ? std::exchange(frames, {}) : Piece();
    if (const Violation violation = take_control(header, frames.size != 0)) return violation;
    if (sink_ == nullptr) return nullptr;  // the user has aborted the connection in on_open
    if (const Violation violation = has_note ? take_note(header, note) : nullptr) return violation;
  }
  if (tx_credits_.granted - tx_credits_.spent > tx_credits_.window) return "it grants more credits than its window";
  if (frames.size == 0) return nullptr;
  if (slice_->defers_new_packets() || !backlog_.empty()) [[unlikely]] {
    rx_credits_.withhold();
    if (rx_credits_.is_overdrawn()) return "it sends without credit";
    defer(frames, true);
    return nullptr;
  }

  // The credit is owed before the handler runs, so that the handler's reply can carry it.
  if (++rx_credits_.owed >= rx_credits_.review_at) [[unlikely]] {
    if (const Violation violation = review_window()) return violation;
  }
  const Violation violation = sink_->on_frames(frames);
  if (frames.size != 0 && violation == nullptr && sink_ != nullptr) [[unlikely]] {
    defer(frames, false);
  }
  return violation;
}

// For a packet that has flags, or has no frames.
Violation Lane::take_control(const PacketHeader& header, bool has_frames) {
  const auto has = [&](PacketHeader::Flag flag) { return (header.flags & flag) != 0; };
  const bool is_awaited_pong =
      has(PacketHeader::pong) && keepalive_.awaits_pong() && (flags_ & PacketHeader::ping) == 0;
  if (!has_frames) ++frameless_packets_received_;
  const bool is_empty = !has_frames && header.credits == 0;
  if (is_empty && header.flags != 0 && !has(PacketHeader::busy)) ++control_packets_received_;
  if (is_empty && !has(PacketHeader::ping) && !is_awaited_pong) {
    needless_packets_in_a_row_ = header.sequence == last_needless_packet_ + 1 ? needless_packets_in_a_row_ + 1 : 1;
    last_needless_packet_ = header.sequence;
    if (needless_packets_in_a_row_ > Link::kSparePackets) return "it sends packet after packet with nothing in them";
  }
  if (has(PacketHeader::ping)) {
    if ((flags_ & PacketHeader::pong) != 0) return "it pings again before it has had its pong";
    raise_for_keepalive(PacketHeader::pong);
    if (has(PacketHeader::padded) && state_ == State::probing) raise(PacketHeader::padded);
  }
  if (is_awaited_pong) {
    keepalive_.on_pong();
    spent_when_confirmed_ = spent_at_ping_;
  }
  const bool ends_timed_ping = is_awaited_pong && keepalive_.is_ping_timed();
  if (ends_timed_ping) shrink_if_idle();
  const bool ends_probe =
      has(config_.role == Role::client ? PacketHeader::pong : PacketHeader::open) && !rx_credits_.is_open();
  if (ends_timed_ping || ends_probe) owner_->on_round_trip(keepalive_.time_taken());

  // The probe may end while the lane is draining already, because a hang-up can overtake the packet.
  if (ends_probe) {
    if (state_ == State::probing) state_ = State::up;
    if (config_.role == Role::client) raise(PacketHeader::open);
    tx_credits_.window = config_.peer_window;
    rx_credits_.open(Link::kFirstWindow, config_.max_window);
    owner_->on_lane_up();
  }
  if (is_awaited_pong && !ends_probe) owner_->on_pong();
  const bool has_dropped = has(PacketHeader::dropped);
  return has(PacketHeader::end_seen) || has_dropped ? owner_->on_end_seen(has_dropped) : nullptr;
}

Violation Lane::take_note(const PacketHeader& header, const Piece& bytes) {
  if ((header.flags & PacketHeader::ping) == 0 || !rx_credits_.is_open())
    return "a note comes without a ping, or too early";
  return owner_->on_note({reinterpret_cast<const char*>(bytes.data), bytes.size});
}

// Pongs come at least once in each peer timeout, and at different times for different lanes. A lane that is not idle
// after all soon has its depth back.
void Lane::shrink_if_idle() {
  link_->on_ping_answered();
  if (slots_.depth() > limits_.idle_send_depth && slots_.outstanding() < limits_.idle_send_depth) {
    slots_.set_depth(link_->reserve_send_depth(limits_.idle_send_depth));
  }
}

Violation Lane::review_window() {
  if (rx_credits_.is_overdrawn()) return "it sends without credit";
  const std::uint32_t wanted = state_ == State::up ? rx_credits_.wanted_growth() : 0;
  rx_credits_.grow(wanted != 0 ? link_->add_receives(wanted) : 0);
  return nullptr;
}

void Lane::defer(const Piece& frames, bool withholds_credit) {
  backlog_.push(frames, withholds_credit);
  sink_->on_frames_deferred(frames);
  owner_->on_backlog();
}

bool Lane::deliver_backlog() noexcept {
  try {
    if (const Violation violation = deliver_to_end_of_message()) owner_->on_violation(violation);
  } catch (const std::bad_alloc&) {
    owner_->on_out_of_memory();
  }
  if (sink_ != nullptr && !backlog_.empty()) return sink_->status() < FrameSink::Status::refuses_for_room;
  if (sink_ == nullptr) backlog_.clear();
  if (config_.is_unframed && state_ == State::up) link_->hold_input(false);
  report_drain();
  return false;
}

// The window grows only when the backlog has run empty, because only then would more credit have let the peer do more.
Violation Lane::deliver_to_end_of_message() {
  while (sink_ != nullptr && !backlog_.empty()) {
    Backlog::Entry& entry = backlog_.front();
    if (const Violation violation = sink_->on_frames(entry.frames)) return violation;
    if (sink_ == nullptr) break;
    if (entry.frames.size == 0) {
      if (entry.withholds_credit) rx_credits_.release();
      backlog_.pop();
      if (backlog_.empty() && rx_credits_.owed >= rx_credits_.review_at) return review_window();
    }
    if (sink_->status() != FrameSink::Status::inside_message) break;
    slice_->set_frame_by_frame(true);  // of the next packets, only the rest of this message is due
  }
  return nullptr;
}

// A handler may be reading from the backlog, so the backlog is emptied in a later delivery.
void Lane::discard_input() noexcept {
  sink_ = nullptr;
  if (!backlog_.empty()) owner_->on_backlog();
}

}  // namespace cqpoll::detail
