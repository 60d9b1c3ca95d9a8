// An endpoint's work while the connection is open.
#include "transport/connection/endpoint.h"

#include <new>

#include "transport/connection/served_operations.h"
#include "transport/lane/lane_reaper.h"

namespace cqpoll::detail {

Endpoint::Endpoint(std::shared_ptr<ConnectionContext> context, Shard& shard, std::string peer_address,
                   Handlers handlers, std::shared_ptr<const ListenerState> listener, const ForeignWire* foreign_wire)
    : context_(std::move(context)),
      shard_(shard),
      record_(std::move(peer_address)),
      handlers_(this, std::move(handlers), std::move(listener)),
      sender_(*this, shard, record_, context_->options),
      rx_queue_(context_->options, shard.reassembly_budget(), shard.time_slice(), handlers_, *this,
                record_.bytes_received),
      unframed_(foreign_wire != nullptr
                    ? new Unframed{{*foreign_wire, rx_queue_, shard.time_slice(), context_->options.max_message_size}}
                    : nullptr) {
  if (unframed_) sender_.leave_out_frames();
}

void Endpoint::transmit() noexcept try {
  if (batches_) [[unlikely]] {
    advance_batches();
  }
  if (state_ > State::open || !lane_) return;
  // An operation waits until the messages before it are posted, and starting it lets the messages behind it follow.
  // The end of stream waits for the other streams in the same way.
  do {
    if (close_.has_begun()) sender_.end_stream_if_empty();
    if (is_paused_) apply_pause();
    if (!sender_.post_packets()) return;
  } while (sender_.advance_operations() || (close_.has_begun() && sender_.end_stream_if_empty()));
  if (state_ > State::open) return;
  sender_.finish_transmit();
  if (lane_->has_packet_ready()) shard_.schedule_next_turn(*this);

  const bool has_closed = close_.has_begun() && (unframed_ ? advance_unframed_close() : lane_->has_sent_end_seen());
  if (has_closed && close_.is_graceful()) {
    begin_drain(State::draining);
  } else if (close_.must_hang_up() && (has_closed || !unframed_)) {
    fail(Error(Errc::aborted, "a message from " + record_.peer_address() + " arrived after the last handle had gone"));
  } else if (sender_.gate().take_writable() && sender_.gate().is_open()) {
    handlers_.on_writable();
  }
} catch (const std::bad_alloc&) {
  on_out_of_memory();
}

bool Endpoint::deliver() noexcept {
  if (!lane_) return false;
  const bool has_more = lane_->deliver_backlog();
  if (lane_->has_packet_ready()) shard_.schedule_transmit(*this);
  return has_more;
}

void Endpoint::on_sent(std::uint32_t request_number) noexcept {
  if (state_ == State::connecting && unframed_) report_acknowledged_probe();
  Rma* rma = sender_.rma();
  if (rma != nullptr) rma->on_sent(request_number);
  if (close_.has_begun() || rma != nullptr || lane_->has_packet_ready()) shard_.schedule_transmit(*this);
}

void Endpoint::set_paused(bool is_paused) noexcept {
  is_paused_ = is_paused;
  apply_pause();
  shard_.schedule_transmit(*this);
}

std::size_t Endpoint::cancel_waiting() {
  const std::size_t dropped = sender_.cancel_waiting();
  if (batches_) batches_->cancel_waiting();
  return dropped;
}

// The peer's end of stream and its replies to operations come behind its messages, so a pause yields to those.
void Endpoint::apply_pause() noexcept {
  const Rma* rma = sender_.rma();
  const bool is_ending = close_.has_begun() || is_peer_closing_ || is_stopping_ || state_ > State::open;
  const bool awaits_reply = (rma != nullptr && rma->awaits_reply()) || (batches_ && batches_->awaits_reply());
  const bool holds = is_paused_ && !is_ending && !awaits_reply;
  rx_queue_.set_paused(holds);
  if (lane_) lane_->set_paused(holds);
}

Violation Endpoint::on_operation(Message operation) {
  using Kind = OperationHeader::Kind;
  if (operation.size() < sizeof(OperationHeader)) return "an operation is shorter than its header";
  shard_.schedule_transmit(*this);
  const Kind kind = header_of(operation).kind;
  if ((kind >= Kind::read_pieces) != (rx_queue_.stream() == kBatchStream)) return "an operation is of an unknown kind";
  if (kind == Kind::pieces_done || kind == Kind::pieces_denied) {
    return batches_ ? batches_->on_reply(std::move(operation)) : "it answers a request that was not made";
  }
  if (kind == Kind::denied) {
    fail(Error(Errc::access_denied, record_.peer_address() + " denied a read or write; has it revoked that memory?"));
    return nullptr;
  }
  if (kind == Kind::done) {
    return sender_.rma() != nullptr ? sender_.rma()->on_reply(operation) : "it answers a request that was not made";
  }

  if (is_stopping_) return nullptr;  // serving would keep the stop waiting for as long as the peer likes
  Message reply;
  if (const Violation violation = serve_operation(*context_->exposures, std::move(operation), reply)) return violation;
  if (header_of(reply).kind == Kind::denied) {
    // The connection stays up to send the reply. The peer then hangs up; if it does not, it times out as silent.
    discard_input(
        Error(Errc::access_denied, record_.peer_address() + " tried to reach memory that is not exposed to that"));
  }
  return sender_.send_reply(kind >= Kind::read_pieces ? kBatchStream : 0, std::move(reply));
}

void Endpoint::tick() {
  if (state_ > State::open && !is_lane_drained_) watch_drain(shard_, *lane_, timer_, context_->options.peer_timeout);
  if (state_ != State::open) return;
  // A listener that closed without memory could not tell its connections.
  if (handlers_.is_abandoned() && !close_.has_begun()) request(Request::release);
  sender_.shrink_if_idle();

  const auto timeout = [this](const char* before, const char* after) {
    const std::string length = std::to_string(context_->options.peer_timeout.count());
    return Error(Errc::timed_out, record_.peer_address() + before + length + " ms" + after);
  };
  const Lane::Health health = lane_->tick();
  const std::uint32_t chunks_done =
      (sender_.rma() != nullptr ? sender_.rma()->chunks_done() : 0) + (batches_ ? batches_->slices_done() : 0);
  const std::uint32_t progress =
      unframed_ ? lane_->slots().completed() : lane_->useful_packets_received() + chunks_done;
  // A peer that is closing sees nothing of the slices on the rails, and would take the wait for a stall.
  if (batches_ && batches_->has_progressed_since_last_call() && close_.has_begun() && lane_->ping())
    lane_->raise(PacketHeader::busy);
  if (health != Lane::Health::good && lane_->outage()) {
    fail(blame_link(lane_->outage()));
  } else if (health == Lane::Health::peer_is_silent) {
    fail(timeout(" has been silent for ", "; it is frozen or cut off"));
  } else if (health == Lane::Health::peer_has_no_room) {
    fail(timeout(" has had no room to receive for ", ""));
  } else if (close_.has_timed_out(progress, lane_->has_backlog())) {
    fail(timeout(" has taken nothing for ", " while closing"));
  } else if (rx_queue_.has_stalled_others(lane_->has_backlog())) {
    fail(timeout(" has stalled inside a message for ", ", while other peers wait for its part of reassembly_bytes"));
  } else if (lane_->has_packet_ready()) {
    shard_.schedule_ping(*this);
  }
}

}  // namespace cqpoll::detail
