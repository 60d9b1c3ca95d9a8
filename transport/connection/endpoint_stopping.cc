// What an endpoint does while its shard stops. A connection that is closing goes on with its close. An open one takes
// and delivers nothing more, sends what it had taken, and then fails.
#include "runtime/log.h"
#include "transport/connection/endpoint.h"

namespace cqpoll::detail {
namespace {

Error stop_error() noexcept {
  return make_error([] { return Error(Errc::stopped, "the connection's poller or its runtime has stopped"); });
}

}  // namespace

bool Endpoint::linger() noexcept {
  if (requests_.has(Request::hang_up)) on_hang_up();  // an abandoned poller runs no new task
  if (state_ > State::open) return state_ != State::closed && lane_->has_backlog();
  if (batches_) batches_->stop_waiting_for_rails();
  if (state_ == State::connecting) {
    const bool can_open = context_->background.state() == RunState::running && !is_lingering_at_exit();
    if (close_.has_begun() && can_open && sender_.has_unsent_messages()) return true;
  } else if (close_.has_begun()) {
    if (unframed_) shard_.schedule_transmit(*this);  // the timer of its close may no longer run
    return true;
  } else {
    if (!std::exchange(is_stopping_, true)) {
      record_.note_error(stop_error());
      sender_.gate().close();
      rx_queue_.drop_messages();
      apply_pause();
    }
    if (sender_.has_unsent_messages() || !lane_->confirm_sends() || (unframed_ && !has_left_time_to_read())) {
      if (lane_->has_packet_ready()) shard_.schedule_transmit(*this);
      return true;
    }
  }
  fail(stop_error());
  return false;
}

// An endpoint that is draining keeps the outcome that its drain will give, unless that would hide a loss.
void Endpoint::end_linger() noexcept {
  if (state_ == State::closed || (state_ > State::open && !lane_->has_backlog())) return;
  if (state_ <= State::open && (sender_.has_unsent_messages() || (lane_ && lane_->has_sends_in_flight()))) {
    unless_out_of_memory([this] {
      log_warning("messages to " + record_.peer_address() + " are lost: they did not leave within the linger time of " +
                  std::to_string(context_->options.linger.count()) + " ms; call wait_for_closes() before the stop");
    });
  }
  fail(stop_error());
}

// No turn is left to see the lane drained.
void Endpoint::finish_stop() noexcept {
  if (!lane_) return;  // fail() has removed the endpoint already
  if (state_ != State::closed) on_flushed();
  on_drained();
}

// The rest of an interrupted packet is lost, so the peer must not be told that all its messages have arrived.
void Endpoint::on_abandoned(bool was_interrupted) noexcept {
  handlers_.abandon();
  if (!was_interrupted) return;
  rx_queue_.discard();
  close_.on_message_dropped();
  shard_.schedule_delivery(*this);  // the handler may have been called from the backlog
}

}  // namespace cqpoll::detail
