// A lane's life from its probe to its drain, and the packets that it receives.
#include "transport/lane/lane.h"

#include <cstring>
#include <new>

namespace cqpoll::detail {
namespace {

// An inline message needs one SGE for the headers, and one for its bytes.
std::size_t largest_inline_message(const LinkLimits& limits) {
  constexpr std::size_t kHeaderBytes = sizeof(PacketHeader) + sizeof(FrameHeader);
  const std::size_t largest_packet = std::min(limits.max_inline, limits.packet_bytes);
  return limits.max_sges >= 2 && largest_packet > kHeaderBytes ? largest_packet - kHeaderBytes : 0;
}

}  // namespace

Lane::Lane(std::unique_ptr<Link> link, const Config& config)
    : config_(config),
      limits_(link->limits()),
      largest_inline_message_(largest_inline_message(limits_)),
      slots_(limits_.send_depth),
      link_(std::move(link)),
      tx_credits_{.window = config.peer_window} {}

void Lane::attach(LaneOwner& owner, FrameSink& sink, TxBatch& batch) {
  owner_ = &owner;
  sink_ = &sink;
  batch_ = &batch;
  link_->attach(this);
  // The server's link is ready before the client's, so the client sends first.
  if (config_.role == Role::client) ping();
}

void Lane::detach() {
  link_->detach();
  state_ = State::detached;
  discard_input();
}

bool Lane::on_packet(const LinkEvent& packet) try {
  if (sink_ == nullptr) return false;
  if (const Violation violation = receive(packet)) [[unlikely]] {
    owner_->on_violation(violation);
    return false;
  }
  return has_packet_ready();
} catch (const std::bad_alloc&) {
  owner_->on_out_of_memory();
  return false;
}

// Nothing in a packet is trusted.
Violation Lane::receive(const LinkEvent& packet) {
  PacketHeader header;
  if (packet.value < sizeof(header)) return "a packet is shorter than its header";
  std::memcpy(&header, packet.data, sizeof(header));
  if (header.version != kWireVersion) return "a packet has an unknown version";
  if (header.sequence != packets_received_++) return "a packet is out of sequence";
  tx_credits_.granted += header.credits;
  if (tx_credits_.granted - tx_credits_.spent > tx_credits_.window) return "it grants more credits than its window";

  const bool has_frames = packet.value != sizeof(header);
  if (header.flags != 0) [[unlikely]] {
    if (const Violation violation = take_flags(header.flags, has_frames)) return violation;
    if (sink_ == nullptr) return nullptr;  // the user has aborted the connection in on_open
  }
  if (!has_frames) return nullptr;
  if (++rx_credits_.owed >= rx_credits_.review_at) [[unlikely]] {
    if (const Violation violation = review_window()) return violation;
  }
  return sink_->on_frames(packet);
}

Violation Lane::take_flags(std::uint8_t flags, bool has_frames) {
  if (!has_frames) ++control_packets_received_;
  if ((flags & PacketHeader::ping) != 0) raise(PacketHeader::pong);
  if ((flags & PacketHeader::pong) != 0) keepalive_.on_pong();

  // The probe may end while the lane is draining already, because a hang-up can overtake the packet.
  const PacketHeader::Flag ends_probe = config_.role == Role::client ? PacketHeader::pong : PacketHeader::open;
  if ((flags & ends_probe) != 0 && !rx_credits_.is_open()) {
    if (state_ == State::probing) state_ = State::up;
    if (config_.role == Role::client) raise(PacketHeader::open);
    rx_credits_.open(Link::kFirstWindow, config_.max_window);
    owner_->on_lane_up();
  }
  return (flags & PacketHeader::end_seen) != 0 ? owner_->on_end_seen() : nullptr;
}

Violation Lane::review_window() {
  if (rx_credits_.is_overdrawn()) return "it sends without credit";
  const std::uint32_t wanted = state_ == State::up ? rx_credits_.wanted_growth() : 0;
  rx_credits_.grow(wanted != 0 ? link_->add_receives(wanted) : 0);
  return nullptr;
}

void Lane::set_paused(bool is_paused) {
  if (rx_credits_.is_open()) rx_credits_.set_paused(is_paused);
}

// A detached lane can still get events from the batch in which it was drained.
void Lane::on_event(const LinkEvent& event) {
  if (state_ == State::detached) return;
  if (event.kind == LinkEvent::Kind::sent) {
    slots_.on_sent(event.value);
    if (end_seen_ == EndSeen::posted && is_at_or_before(end_seen_request_, event.value)) end_seen_ = EndSeen::sent;
    owner_->on_sent(event.value);
  } else if (event.kind == LinkEvent::Kind::failed) {
    owner_->on_link_failure();
  } else {
    on_flushed();
    if (event.kind == LinkEvent::Kind::drained && state_ == State::flushed) owner_->on_drained();
  }
}

Lane::Health Lane::tick() {
  // The blocks that the device holds while it retries may be scratch blocks, which other lanes need.
  const bool is_waiting_for_device = limits_.may_retry_for_ever && slots_.holds_blocks();
  keepalive_.tick({packets_received_, packets_made_, slots_.completed()}, is_waiting_for_device);
  if (keepalive_.has_peer_timed_out()) return Health::peer_is_silent;
  if (keepalive_.is_ping_due()) ping();

  // If this side reads slowly, the peer's ping is queued behind the peer's data. So this side sends credits unasked,
  // and the peer does not time it out. A peer with its own receive queue has no room for more grants, and gets a ping.
  if (keepalive_.was_silent_for_a_tick() && rx_credits_.owed != 0) {
    if (limits_.peer_has_own_receives) {
      ping();
    } else {
      flags_ |= kEarlyGrant;
    }
  }
  return keepalive_.have_sends_timed_out() ? Health::peer_has_no_room : Health::good;
}

void Lane::ping() {
  if (keepalive_.awaits_pong()) return;
  keepalive_.on_ping_raised();
  raise(PacketHeader::ping);
}

void Lane::begin_drain() {
  state_ = State::draining;
  link_->begin_drain();
}

void Lane::on_flushed() {
  if (state_ != State::draining) return;
  state_ = State::flushed;
  owner_->on_flushed();
}

// A link that the device has not even flushed is kept until the last timeout. Its completions may still come, and would
// be taken for those of the next link with the same number.
void Lane::on_drain_timeout(bool is_last) {
  on_flushed();
  if (is_last && !link_->may_be_destroyed()) link_->stop_waiting_for_drain();
  if (link_->may_be_destroyed()) owner_->on_drained();
}

}  // namespace cqpoll::detail
