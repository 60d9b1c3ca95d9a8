// A lane's life from its probe to its drain.
#include "transport/lane/lane.h"

#include <algorithm>

namespace cqpoll::detail {
namespace {

// An inline message needs one SGE for the headers, and one for its bytes.
std::uint32_t largest_inline_message(const LinkLimits& limits) {
  constexpr std::uint32_t kHeaderBytes = sizeof(PacketHeader) + sizeof(FrameHeader);
  const std::uint32_t largest_packet = std::min(limits.max_inline, limits.packet_bytes);
  return limits.max_sges >= 2 && largest_packet > kHeaderBytes ? largest_packet - kHeaderBytes : 0;
}

}  // namespace

Lane::Lane(std::unique_ptr<Link> link, const Config& config)
    : config_(config),
      limits_(link->limits()),
      largest_inline_message_(config.has_failover || config.is_unframed ? 0 : largest_inline_message(limits_)),
      slots_(limits_),
      link_(std::move(link)) {}

void Lane::attach(LaneOwner& owner, FrameSink& sink, TxBatch& batch, TimeSlice& slice) {
  link_->attach(this);
  owner_ = &owner;
  sink_ = &sink;
  batch_ = &batch;
  slice_ = &slice;
  // The server's link is ready before the client's, so the client sends first.
  if (config_.role == Role::client && !config_.is_unframed) ping_for_keepalive();
  // An unframed client's probe is an empty packet, which only the peer's device has to acknowledge.
  if (config_.role == Role::client && config_.is_unframed && !config_.is_in_band) flags_ |= kSendNow;
  if (config_.pads_probe) raise(PacketHeader::padded);
}

void Lane::take_over(Lane& earlier) noexcept {
  owner_ = earlier.owner_;
  sink_ = std::exchange(earlier.sink_, nullptr);
  // Otherwise each new lane would let the peer add to the backlog.
  for (std::uint32_t left = backlog_.take_over(earlier.backlog_, rx_credits_.owed); left != 0; --left) {
    --rx_credits_.owed;
    rx_credits_.withhold();
  }
  if (!backlog_.empty()) owner_->on_backlog();
}

void Lane::detach() noexcept {
  link_->detach();
  state_ = State::detached;
  sink_ = nullptr;
}

// A detached lane can still get events from the batch in which it was drained.
void Lane::on_event(const LinkEvent& event) noexcept {
  if (state_ == State::detached) return;
  if (event.kind == LinkEvent::Kind::sent) {
    slots_.on_sent(event.value);
    if (end_seen_ == EndSeen::posted && is_at_or_before(end_seen_request_, event.value)) end_seen_ = EndSeen::sent;
    owner_->on_sent(event.value);
  } else if (event.kind == LinkEvent::Kind::failed) {
    owner_->on_link_failure();
  } else {
    note_drain(event.kind == LinkEvent::Kind::drained ? DeviceDrain::drained : DeviceDrain::flushed);
  }
}

Lane::Health Lane::tick() {
  if (config_.is_unframed) return tick_unframed();
  // The blocks that the device holds while it retries may be scratch blocks, which other lanes need.
  const bool is_waiting_for_device = limits_.may_retry_for_ever && slots_.holds_blocks();
  keepalive_.tick({packets_received_, packets_made_, slots_.completed()}, is_waiting_for_device);
  if (keepalive_.has_peer_timed_out()) return Health::peer_is_silent;
  if (keepalive_.is_ping_due()) ping_for_keepalive();

  // On a slow link, the peer's ping is queued behind the peer's data. So this side sends credits unasked, and the peer
  // does not time it out. A peer with its own receive queue has no room for more grants, and gets a ping.
  if (keepalive_.was_silent_for_a_tick() && rx_credits_.owed != 0) {
    if (limits_.peer_has_own_receives) {
      ping_for_keepalive();
    } else {
      flags_ |= kSendNow;
    }
  }
  return keepalive_.have_sends_timed_out() ? Health::peer_has_no_room : Health::good;
}

bool Lane::ping(const std::string* note) {
  if (keepalive_.awaits_pong()) return false;
  keepalive_.on_ping_raised();
  raise_for_keepalive(PacketHeader::ping);
  note_ = note;
  if (note != nullptr) raise(PacketHeader::note);
  return true;
}

void Lane::ping_for_keepalive() {
  keepalive_.want_timed_ping();
  ping();
}

// A peer that is closing waits for as long as this side says `busy`. A pause may last for ever, and so does not count.
void Lane::raise_for_keepalive(PacketHeader::Flag flag) {
  raise(flag);
  if (has_backlog() && sink_ != nullptr && sink_->status() != FrameSink::Status::refuses_for_pause) {
    raise(PacketHeader::busy);
  }
}

void Lane::begin_drain() noexcept {
  state_ = State::draining;
  link_->begin_drain();
}

void Lane::note_drain(DeviceDrain progress) noexcept {
  device_drain_ = std::max(device_drain_, progress);
  if (backlog_.empty()) report_drain();
}

void Lane::report_drain() noexcept {
  if (state_ == State::draining && device_drain_ != DeviceDrain::under_way) {
    state_ = State::flushed;
    owner_->on_flushed();
  }
  if (state_ == State::flushed && device_drain_ == DeviceDrain::drained) owner_->on_drained();
}

// A link that the device has not even flushed is kept until the last timeout. Its completions may still come, and would
// be taken for those of the next link with the same number.
void Lane::on_drain_timeout(bool is_last) noexcept {
  if (is_last && !link_->may_be_destroyed()) link_->stop_waiting_for_drain();
  note_drain(link_->may_be_destroyed() ? DeviceDrain::drained : DeviceDrain::flushed);
}

}  // namespace cqpoll::detail
