// How an endpoint gets a lane that works. No frame is sent until the lane's probe has succeeded, so falling back to
// another lane loses nothing.
#include "transport/connection/endpoint.h"
#include "transport/lane/lane_reaper.h"

namespace cqpoll::detail {
namespace {

const char* stage_of_opening(const ControlChannel& channel, const Lane* lane) {
  if (channel.is_looking_up_name()) return " could not be looked up; check the name server";
  if (lane == nullptr) return " did not answer the handshake";
  if (lane->config().is_in_band) return " sent a hello, and nothing after it";
  return " answered over TCP, but nothing arrived through the device; check the GID and the route";
}

}  // namespace

void Endpoint::start(std::shared_ptr<ControlChannel> channel, std::chrono::milliseconds timeout) {
  channel_ = std::move(channel);
  shard_.add(*this);
  timer_ = shard_.start_timer(timeout, [this, timeout] {
    fail(make_error([&] {
      return Error(Errc::timed_out, record_.peer_address() + stage_of_opening(*channel_, lane_.get()) + " (waited " +
                                        std::to_string(timeout.count()) + " ms)");
    }));
  });
}

void Endpoint::attach_lane(std::shared_ptr<Lane> lane, ConnectionTerms terms) {
  if (record_.has_opened()) on_violation("it falls back after opening");
  try {
    if (state_ == State::connecting) {
      reap_current_lane();
      shard_.attach(*lane, *this, unframed_ ? static_cast<FrameSink&>(unframed_->sink) : rx_queue_);
    }
  } catch (const Error& error) {
    fail(error);
  } catch (const std::bad_alloc&) {
    on_out_of_memory();
  }
  if (state_ != State::connecting) {
    shard_.blocking().destroy(std::move(lane));
    return;
  }

  lane_ = std::move(lane);
  features_ = terms.features;
  sender_.set_lane(lane_.get());
  rx_queue_.set_lane(*lane_, has_bulk_peer());
  sender_.limit_message_size(terms.info.max_message_size);
  record_.set_info(std::move(terms.info));
  shard_.schedule_transmit(*this);
  if (unframed_ && lane_->config().is_in_band) open_unframed_lane();
}

void Endpoint::reap_current_lane() {
  if (!lane_) return;
  reap_lane(shard_, lane_, context_, context_->options.peer_timeout);
  sender_.set_lane(nullptr);
}

// Only the client decides to try another link. A server waits for the client's word, or for the deadline.
void Endpoint::give_up_lane(const Error& cause) {
  if (state_ != State::connecting || !lane_ || !lane_->config().has_alternative) return;
  const bool is_client = lane_->config().role == Lane::Role::client;
  reap_current_lane();
  if (!is_client) return;
  context_->background.post([channel = channel_, cause] { channel->on_probe_failure(cause); });
}

void Endpoint::on_link_failure() noexcept try {
  if (rails_ && rails_->on_message_lane_failure()) return;
  if (state_ != State::connecting || !lane_->config().has_alternative) {
    begin_drain(State::draining);
    return;
  }
  // The decision waits for a task, because a later event of this turn may still complete the probe.
  post_until_stopped([failed = lane_.get()](Endpoint& self) {
    if (self.lane_.get() != failed) return;
    if (self.state_ != State::connecting) {
      self.begin_drain(State::draining);
      return;
    }
    // The device's event may come before the completion that names the cause, and that completion leads here again.
    if (const Error failure = failed->failure()) self.give_up_lane(failure);
  });
} catch (const std::bad_alloc&) {
  on_out_of_memory();
}

// The connection also opens if it is draining already, so that the user learns of a peer that left at once.
void Endpoint::on_lane_up() {
  if (state_ == State::connecting) {
    state_ = State::open;
    timer_ = {};
  }
  sender_.on_lane_up(has_bulk_peer());
  if (state_ == State::open && lane_->config().has_failover) rails().want_rails();
  record_.mark_opened();
  if (channel_ && !lane_->config().is_in_band) {
    try_post(context_->background, [channel = channel_] { channel->on_opened(); });
  }
  context_->registry.note_opening({shared_from_this(), &record_});
  apply_pause();
  shard_.schedule_transmit(*this);
  handlers_.on_open();
  if (handlers_.is_abandoned()) begin_close();
}

}  // namespace cqpoll::detail
