// The ways in which an endpoint ends: a graceful close, a failure, and a stop of its poller.
#include "runtime/poller_access.h"
#include "transport/connection/endpoint.h"
#include "transport/lane/lane_reaper.h"

namespace cqpoll::detail {
namespace {

bool device_may_use_memory(const Rma* rma, const Lane* lane) {
  return rma != nullptr && rma->awaits_device() && lane != nullptr && lane->may_use_memory();
}

}  // namespace

void Endpoint::release(const ReleaseToken& token) {
  handlers_.abandon();
  sender_.gate().close();
  post([](Endpoint& self) { self.close_if_abandoned(); });
  if (wait_for_callbacks(poller(), token)) leave_scope();
}

void Endpoint::close_if_abandoned() {
  if (!handlers_.is_abandoned()) return;
  begin_close();
  handlers_.release();
  leave_scope();
}

void Endpoint::begin_close() {
  close_.begin();
  sender_.gate().close();
  shard_.schedule_transmit(*this);
}

void Endpoint::on_peer_end() {
  close_.on_peer_end();
  lane_->raise(PacketHeader::end_seen);
  begin_close();
}

Violation Endpoint::on_end_seen() {
  if (!sender_.has_written_end()) return "it has seen an end that was not sent";
  close_.on_end_seen();
  shard_.schedule_transmit(*this);
  return nullptr;
}

// The hang-up may overtake packets that have arrived but have not been polled. Those may still make the close graceful,
// so the outcome is decided after the flush.
void Endpoint::on_hang_up() { begin_drain(State::draining_after_hang_up); }

void Endpoint::on_violation(Violation violation) {
  fail(Error(Errc::protocol_error, record_.peer_address() + " broke the protocol: " + violation));
}

void Endpoint::fail(const Error& error) {
  discard_input(error);
  begin_drain(State::draining);
}

void Endpoint::discard_input(const Error& cause) {
  if (state_ == State::closed) return;
  record_.note_error(cause);
  rx_queue_.discard();
  if (lane_) lane_->discard_input();
}

void Endpoint::begin_drain(State draining) {
  if (state_ > State::open) return;
  state_ = draining;
  sender_.on_draining();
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
  if (state_ == State::draining_after_hang_up && (!failure || failure.code() == Errc::peer_lost)) {
    return {Errc::peer_lost, peer + " ended without closing the connection: it died or aborted"};
  }
  if (!failure) return {Errc::device_failure, "the link to " + peer + " failed, and the device gave no cause"};
  return {failure.code(), "the link to " + peer + " failed: " + failure.what()};
}

void Endpoint::on_flushed() {
  const Error error = outcome();
  discard_input(error);
  state_ = State::closed;
  sender_.on_closed(error.code());
  context_->background.post([weak = channel_] {
    if (const auto channel = weak.lock()) channel->hang_up();
  });
  record_.mark_ended();
  context_->registry.note_end(record_);
  if (!device_may_use_memory(sender_.rma(), lane_.get())) fail_operations();
  handlers_.on_close(error);
  handlers_.release();
  leave_scope();
}

void Endpoint::on_drained() {
  timer_ = {};
  if (lane_) shard_.detach(*lane_);
  fail_operations();
  shard_.destroy_in_background(sender_.take_buffers(std::move(lane_)));
  shard_.remove(*this);
}

// No poller is left to see the lane drained. So the lane and its blocks stay until the endpoint's last owner goes.
void Endpoint::finish_stop() {
  timer_ = {};
  shard_.detach(*lane_);
  if (state_ != State::closed) on_flushed();
  fail_operations();
  shard_.remove(*this);
}

// Failing an operation returns its memory to the user. If the link never drained, the device may still access that
// memory. So the link, which is detached by then, is destroyed first, although that is slow.
void Endpoint::fail_operations() {
  Rma* rma = sender_.rma();
  if (rma == nullptr) return;
  if (device_may_use_memory(rma, lane_.get())) lane_->destroy_link();
  const Error& error = record_.first_error();
  rma->fail(error ? error : Error(Errc::closed, "the connection has closed"));
}

}  // namespace cqpoll::detail
