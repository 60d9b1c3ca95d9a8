// An endpoint's work while the connection is open.
#include "transport/connection/endpoint.h"

#include <new>

namespace cqpoll::detail {

Endpoint::Endpoint(std::shared_ptr<ConnectionContext> context, Shard& shard, std::string peer_address,
                   Handlers handlers, std::shared_ptr<const ListenerState> listener)
    : context_(std::move(context)),
      shard_(shard),
      record_(std::move(peer_address)),
      handlers_(this, std::move(handlers), std::move(listener)),
      sender_(*this, shard, record_, context_->options),
      rx_queue_(context_->options, shard.reassembly_room(), handlers_, *this, record_.bytes_received) {}

void Endpoint::transmit() try {
  if (state_ > State::open || !lane_) return;
  // An operation waits until the messages before it are posted, and starting it lets the messages behind it follow.
  do {
    if (close_.has_begun()) sender_.end_stream_if_empty();
    if (is_paused_) apply_pause();
    if (!sender_.post_packets()) return;
  } while (sender_.advance_operations());
  if (state_ > State::open) return;
  sender_.finish_transmit();

  if (close_.is_graceful() && lane_->has_sent_end_seen()) {
    begin_drain(State::draining);
  } else if (sender_.gate().take_writable() && sender_.gate().is_open()) {
    handlers_.on_writable();
  }
} catch (const std::bad_alloc&) {
  on_out_of_memory();
}

void Endpoint::on_sent(std::uint32_t request_number) {
  Rma* rma = sender_.rma();
  if (rma != nullptr) rma->on_sent(request_number);
  if (close_.has_begun() || rma != nullptr || lane_->has_packet_ready()) shard_.schedule_transmit(*this);
}

void Endpoint::set_paused(bool is_paused) {
  is_paused_ = is_paused;
  apply_pause();
  shard_.schedule_transmit(*this);
}

// The peer needs credits for its end of stream and for its replies to operations, so a pause yields to those.
void Endpoint::apply_pause() {
  const Rma* rma = sender_.rma();
  const bool awaits_frames = close_.has_begun() || (rma != nullptr && rma->awaits_reply());
  if (lane_) lane_->set_paused(is_paused_ && !awaits_frames);
}

Violation Endpoint::on_operation(const Message& operation) {
  using Kind = OperationHeader::Kind;
  if (operation.size() < sizeof(OperationHeader)) return "an operation is shorter than its header";
  shard_.schedule_transmit(*this);
  const Kind kind = header_of(operation).kind;
  if (kind == Kind::denied) {
    fail(Error(Errc::access_denied, record_.peer_address() + " denied a read or write; has it revoked that memory?"));
    return nullptr;
  }
  if (kind == Kind::done) {
    return sender_.rma() != nullptr ? sender_.rma()->on_reply(operation) : "it answers a request that was not made";
  }

  Message reply;
  if (const Violation violation = serve_operation(*context_->exposures, operation, reply)) return violation;
  if (header_of(reply).kind == Kind::denied) {
    // The connection stays up to send the reply. The peer then hangs up; if it does not, it times out as silent.
    discard_input(
        Error(Errc::access_denied, record_.peer_address() + " tried to reach memory that is not exposed to that"));
  }
  return sender_.send_reply(std::move(reply));
}

void Endpoint::tick() {
  if (state_ != State::open) return;
  const auto time_out = [this](const char* before, const char* after) {
    const std::string timeout = std::to_string(context_->options.peer_timeout.count());
    fail(Error(Errc::timed_out, record_.peer_address() + before + timeout + " ms" + after));
  };
  const Lane::Health health = lane_->tick();
  const std::uint32_t chunks_done = sender_.rma() != nullptr ? sender_.rma()->chunks_done() : 0;
  if (health == Lane::Health::peer_is_silent) {
    time_out(" has been silent for ", "; it is frozen or cut off");
  } else if (health == Lane::Health::peer_has_no_room) {
    time_out(" has had no room to receive for ", "");
  } else if (close_.has_timed_out(lane_->useful_packets_received() + chunks_done)) {
    time_out(" has taken nothing for ", " while closing");
  } else if (lane_->has_packet_ready()) {
    shard_.schedule_transmit(*this);
  }
}

}  // namespace cqpoll::detail
