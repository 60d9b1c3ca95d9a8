// The ways in which an endpoint ends: a graceful close, and a failure. None of this needs memory, except for texts.
#include "runtime/log.h"
#include "runtime/poller_access.h"
#include "transport/connection/endpoint.h"
#include "transport/lane/lane_reaper.h"

namespace cqpoll::detail {

void Endpoint::release(const ReleaseToken& token) {
  handlers_.abandon();
  sender_.gate().close();
  request(Request::release);
  if (wait_for_callbacks(poller(), token)) leave_scope();
}

// A hang-up may overtake packets that have arrived but have not been polled. Those may still make the close graceful,
// so the outcome is decided after the flush.
void Endpoint::on_request(Request request) noexcept {
  shard_.run_marked_busy([&] {
    switch (request) {
      case Request::close: begin_close(); break;
      case Request::release: close_if_abandoned(); break;
      case Request::hang_up: on_hang_up(); break;
      case Request::abort: discard_input_for_abort(); begin_drain(State::draining);
    }
  });
}

void Endpoint::close_if_abandoned() noexcept {
  if (!handlers_.is_abandoned()) return;
  begin_close();
  handlers_.release();
  leave_scope();
}

void Endpoint::hold_until_closed(const std::shared_ptr<void>& token) noexcept {
  if (!close_.has_begun() || state_ == State::closed) return;
  if (!unless_out_of_memory([&] { held_until_closed_.push_back(token); })) on_out_of_memory();
}

void Endpoint::begin_close() noexcept {
  if (is_stopping_) return;
  close_.begin();
  sender_.gate().close();
  shard_.schedule_transmit(*this);
}

void Endpoint::on_peer_closing() noexcept {
  is_peer_closing_ = true;
  apply_pause();
  shard_.schedule_transmit(*this);
}

void Endpoint::on_peer_end() noexcept {
  close_.on_peer_end();
  answer_peer_end();
  begin_close();
}

void Endpoint::answer_peer_end() noexcept {
  lane_->raise(close_.has_dropped_message() ? PacketHeader::dropped : PacketHeader::end_seen);
}

Violation Endpoint::on_end_seen(bool has_dropped) noexcept {
  if (!sender_.has_written_end()) return "it has seen an end that was not sent";
  close_.on_end_seen(has_dropped);
  shard_.schedule_transmit(*this);
  return nullptr;
}

// This side's own messages are still delivered. It then hangs up, and the peer gets an error.
void Endpoint::on_message_dropped() noexcept {
  close_.on_message_dropped();
  shard_.schedule_transmit(*this);
}

void Endpoint::on_peer_giving_up(const std::string& reason) {
  reason_of_peer_ = {
      Errc::peer_lost,
      record_.peer_address() + " is running, but has given the connection up; it says: " + in_quotes(reason)};
}

void Endpoint::on_violation(Violation violation) noexcept {
  fail(make_error(
      [&] { return Error(Errc::protocol_error, record_.peer_address() + " broke the protocol: " + violation); }));
}

void Endpoint::fail(const Error& error) noexcept {
  discard_input(error);
  begin_drain(State::draining);
}

void Endpoint::discard_input_for_abort() noexcept {
  discard_input(make_error([] { return Error(Errc::aborted, "the connection was aborted by this side"); }));
}

void Endpoint::discard_input(const Error& cause) noexcept {
  if (state_ == State::closed) return;
  if (!record_.first_error()) record_.note_error(with_path(cause));
  rx_queue_.discard();
  if (lane_) lane_->discard_input();
}

void Endpoint::begin_drain(State draining) noexcept {
  if (state_ > State::open) return;
  state_ = draining;
  sender_.on_draining();
  rx_queue_.on_draining();
  if (rails_) rails_->close();
  apply_pause();
  if (lane_) {
    drain_lane(shard_, *lane_, timer_, context_->options.peer_timeout);
  } else {
    on_flushed();
    on_drained();
  }
}

Error Endpoint::outcome() const {
  if (record_.first_error()) return record_.first_error();
  if (close_.is_graceful()) return {};
  const std::string& peer = record_.peer_address();
  const Error failure = lane_ ? lane_->failure() : Error();
  const bool has_hung_up = state_ == State::draining_after_hang_up;
  const bool seems_peer_lost = failure ? failure.code() == Errc::peer_lost : has_hung_up;
  if (const Error outage = lane_ ? lane_->outage() : Error(); outage && seems_peer_lost) {
    const std::string_view symptom = failure ? failure.what() : "the peer hung up";
    return blame_link(
        {outage.code(), std::string(symptom.substr(0, symptom.find(';'))) + ", because " + outage.what()});
  }
  if (seems_peer_lost && reason_of_peer_) return reason_of_peer_;
  if (seems_peer_lost && has_hung_up && !record_.has_opened()) {
    return {Errc::peer_lost, peer + " hung up before anything had passed both ways"};
  }
  if (seems_peer_lost && unframed_ && (has_hung_up || lane_->config().is_in_band)) {
    return {Errc::peer_lost, peer + " has hung up or become unreachable"};  // its wire has no way to say that it closes
  }
  if (seems_peer_lost && close_.has_peer_ended() && !close_.is_delivered()) {
    return {Errc::peer_lost, peer + " closed the connection, and left before it had taken every message"};
  }
  if (seems_peer_lost && has_hung_up) {
    return {Errc::peer_lost, peer + " ended without closing the connection: it died or aborted"};
  }
  if (!failure) return {Errc::device_failure, "the link to " + peer + " failed, and the device gave no cause"};
  return blame_link(failure);
}

Error Endpoint::blame_link(const Error& cause) const {
  return {cause.code(), "the link to " + record_.peer_address() + " failed: " + cause.what()};
}

// Whoever is on call needs to know which NICs to look at, unless the cause is this side's own doing.
Error Endpoint::with_path(const Error& cause) const noexcept {
  const std::error_code code = cause.code();
  const bool is_own_doing = code == Errc::aborted || code == Errc::cancelled || code == Errc::stopped;
  if (!cause || is_own_doing || !lane_ || record_.path().empty()) return cause;
  Error named = cause;
  unless_out_of_memory([&] { named = Error(code, cause.what() + (" [" + record_.path() + "]")); });
  return named;
}

// If the background poller cannot be asked to hang up, the socket closes with the channel's last owner.
void Endpoint::hang_up(const Error& outcome) noexcept {
  const std::error_code code = outcome.code();
  const bool blames_link = code == Errc::timed_out || code == Errc::peer_lost || code == Errc::device_failure;
  if (!channel_) return;
  const bool says_why = blames_link && record_.has_opened();
  try_post(context_->background, [channel = std::move(channel_), why = says_why ? outcome : Error()] {
    if (why) channel->say_why(why);
    channel->hang_up();
  });
}

void Endpoint::on_flushed() noexcept {
  discard_input(make_error([this] { return outcome(); }));
  const Error& error = record_.first_error();
  state_ = State::closed;
  sender_.on_closed(error.code());
  hang_up(error);
  record_.mark_ended();
  context_->registry.note_end(record_);
  if (!close_.is_delivered() && sender_.has_taken_any()) context_->registry.note_possible_loss(error);
  if (!may_device_use_memory()) fail_operations();
  if (batches_) batches_->close(error_for_unfinished());
  handlers_.on_close(error);
  handlers_.release();
  held_until_closed_.clear();
  leave_scope();
}

void Endpoint::on_drained() noexcept {
  timer_ = {};
  if (lane_ && !is_lane_drained_) shard_.detach(*lane_);
  is_lane_drained_ = true;
  leave_if_drained();
}

void Endpoint::leave_if_drained() noexcept {
  if (!is_lane_drained_ || (rails_ && !rails_->is_empty())) return;
  fail_operations();
  shard_.remove(*this);
}

bool Endpoint::may_device_use_memory() const {
  const Rma* rma = sender_.rma();
  if (rma == nullptr || !lane_) return false;
  return (rma->awaits_device() && lane_->may_use_memory()) || (rails_ && rails_->has_earlier_message_lane());
}

void Endpoint::on_removed() noexcept {
  unless_out_of_memory([this] { shard_.blocking().destroy(sender_.take_buffers(std::move(lane_))); });
}

// Failing an operation returns its memory to the user. If the link never drained, the device may still access that
// memory. So the link, which is detached by then, is destroyed first, although that is slow.
void Endpoint::fail_operations() noexcept {
  Rma* rma = sender_.rma();
  if (rma == nullptr) return;
  if (may_device_use_memory()) lane_->destroy_link();
  rma->fail(error_for_unfinished());
}

Error Endpoint::error_for_unfinished() const noexcept {
  const Error& error = record_.first_error();
  return error ? error : make_error([] { return Error(Errc::closed, "the connection has closed"); });
}

}  // namespace cqpoll::detail
