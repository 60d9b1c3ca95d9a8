// The data path of an endpoint: messages in from send() and out to the handler, packets to and from the link.
#include <new>

#include "transport/connection/endpoint.h"
#include "transport/lane/shard.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {
namespace {

Error out_of_memory() { return {std::make_error_code(std::errc::not_enough_memory), "the process is out of memory"}; }

}  // namespace

// Carries a message from another thread to the poller. It lives in a pool block, so sending allocates nothing.
class Endpoint::SendTask final : public Task {
 public:
  SendTask(BlockRef home, std::shared_ptr<Endpoint> endpoint, Message&& message)
      : home_(std::move(home)), endpoint_(std::move(endpoint)), message_(std::move(message)) {}

  void run() noexcept override {
    endpoint_->take_from_afar(std::move(message_));
    dissolve();
  }

  Message dissolve() noexcept {
    const BlockRef home = std::move(home_);
    Message message = std::move(message_);
    this->~SendTask();
    return message;
  }

 private:
  BlockRef home_;
  std::shared_ptr<Endpoint> endpoint_;
  Message message_;
};

std::error_code Endpoint::send(Message&& message) {
  if (!poller_.is_current() || !admission_.is_clear_for(message.size())) [[unlikely]] {
    return send_slowly(std::move(message));
  }
  shard_.has_head_start() && sender_.can_send_alone(message) ? send_alone(std::move(message))
                                                             : enqueue(std::move(message));
  return {};
}

void Endpoint::send_alone(Message&& message) {
  shard_.take_head_start();
  LoneHeaders headers;
  if (!link_->post_inline(sender_.make_lone_packet(message, headers))) on_link_failure();
  bytes_sent_.add(message.size());
  message = {};
}

std::error_code Endpoint::refusal_for(std::size_t size) {
  if (generation_.is_inherited()) return Errc::forked;
  const std::error_code refusal = admission_.check(size);
  if (refusal != Errc::would_block) return refusal;
  if (!room_wanted_.exchange(true)) post([](Endpoint& self) { self.watch_for_room(); });
  return poller_.state() == RunState::running ? refusal : Errc::stopped;
}

std::error_code Endpoint::send_slowly(Message&& message) {
  if (const std::error_code refusal = refusal_for(message.size())) return refusal;
  BlockRef home(allocate_block(sizeof(SendTask)));
  const std::size_t cost = Sender::cost_of(message);
  if (!admission_.depart(cost)) return admission_.reason();
  std::byte* place = home->data;
  auto* task = new (place) SendTask(std::move(home), shared_from_this(), std::move(message));
  const std::error_code refusal = poller_.post(*task);
  if (refusal) {
    message = task->dissolve();
    admission_.arrive(cost);
  }
  return refusal;
}

void Endpoint::enqueue(Message&& message) {
  if (phase_ != Phase::live) return;
  bytes_sent_.add(message.size());
  sender_.push(std::move(message));
  request_flush();
  if (sender_.fills_a_packet()) [[unlikely]] {
    post_early();
  }
  admission_.note_backlog(sender_.backlog_bytes());
}

// The peer can begin on it, and its messages' blocks are free again while they are still in the cache.
void Endpoint::post_early() try {
  const std::span<const Packet> packets = sender_.make_packets(*queue_, 1);
  if (!packets.empty() && !link_->post(packets)) on_link_failure();
} catch (const std::bad_alloc&) {
  fail(out_of_memory());
}

void Endpoint::watch_for_room() {
  watching_for_room_ = true;
  request_flush();
}

void Endpoint::request_flush() {
  if (phase_ == Phase::live && !std::exchange(flush_requested_, true)) shard_.flush_later(*this);
}

void Endpoint::take_from_afar(Message&& message) {
  if (message.size() > admission_.max_message_size()) fail(too_large());
  if (phase_ == Phase::live && one_sided_ && one_sided_->holds_back_messages())
    return one_sided_->add(std::move(message));
  const std::size_t cost = Sender::cost_of(message);
  enqueue(std::move(message));
  admission_.arrive(cost);
}

std::error_code Endpoint::operate(Operation operation) {
  if (const std::error_code refusal = refusal_for(0)) return refusal;
  if (!admission_.depart(Operation::kCost)) return admission_.reason();
  const bool posted = post([operation = std::move(operation)](Endpoint& self) mutable {
    if (self.phase_ >= Phase::closed) {
      const std::error_code reason = self.admission_.reason();
      return operation.done(Error(reason, "the connection has ended: " + reason.message()));
    }
    if (!self.one_sided_) self.one_sided_ = std::make_unique<OneSided>(self.admission_);
    self.one_sided_->add(std::move(operation));
    self.request_flush();
  });
  return posted ? std::error_code() : Errc::stopped;
}

void Endpoint::cancel_waiting(std::function<void(std::size_t)> done) {
  post([done = std::move(done)](Endpoint& self) {
    // The sender's first, as an operation's callback may send again.
    std::size_t dropped = self.sender_.cancel_waiting();
    self.admission_.note_backlog(self.sender_.backlog_bytes());
    if (self.one_sided_) dropped += self.one_sided_->cancel_waiting();
    self.request_flush();
    if (done) done(dropped);
  });
}

void Endpoint::set_paused(bool paused) {
  const auto apply = [paused](Endpoint& self) {
    self.is_paused_ = paused;
    self.apply_pause();
    self.request_flush();
  };
  poller_.is_current() ? apply(*this) : static_cast<void>(post(apply));
}

// The peer's end-of-stream, and its answers to operations, need credit too.
void Endpoint::apply_pause() {
  const bool awaits_frames = closing_ || (one_sided_ && one_sided_->awaits_reply());
  if (opened_.load()) sender_.window().set_paused(is_paused_ && !awaits_frames);
}

void Endpoint::flush() try {
  flush_requested_ = false;
  if (phase_ != Phase::live || !link_) return;
  // A transfer waits until the messages before it are out, and those behind it follow it.
  for (bool again = true; again; again = one_sided_ && sender_.has_packet_ready()) {
    if (closing_ && admission_.is_closed_and_empty()) sender_.end();
    if (is_paused_) apply_pause();
    if (!post_packets()) return;
    if (one_sided_ && opened_.load() && !one_sided_->advance({*link_, sender_, own_device_, peer_device_}))
      return on_link_failure();
  }
  admission_.note_backlog(sender_.backlog_bytes());
  if (sender_.begins_to_wait_for_credit()) credit_waits_.add(1);
  if (closing_ || watching_for_room_) [[unlikely]] {
    after_flush();
  }
} catch (const std::bad_alloc&) {
  fail(out_of_memory());
}

// Returns false if it could not post all that is ready.
bool Endpoint::post_packets() {
  while (sender_.has_packet_ready()) {
    const std::span<const Packet> packets = sender_.make_packets(*queue_, Packet::kMaxBatch);
    if (packets.empty()) [[unlikely]] {
      flush_requested_ = true;
      shard_.flush_when_fed(*this);
      return false;
    }
    if (!link_->post(packets)) [[unlikely]] {
      on_link_failure();
      return false;
    }
  }
  return true;
}

void Endpoint::after_flush() {
  if (has_closed_gracefully() && sender_.has_sent_end_seen()) return begin_drain();
  if (!watching_for_room_ || !admission_.is_half_free()) return;
  watching_for_room_ = false;
  room_wanted_.store(false);
  if (admission_.is_open()) call(handlers_.on_writable);
}

void Endpoint::on_sent(std::uint32_t packet_number) {
  sender_.on_sent(packet_number);
  if (one_sided_) one_sided_->on_sent(packet_number);
  if (closing_ || one_sided_ || sender_.has_packet_ready()) request_flush();
}

void Endpoint::on_packet(const LinkEvent& packet) try {
  if (discarding_) return;
  if (const Violation violation = take_packet(packet)) [[unlikely]] {
    return fail(Error(Errc::protocol_error, peer_address_ + " broke the protocol: " + violation));
  }
  if (receiver_.has_ended() && !discarding_ && !std::exchange(has_answered_end_, true)) [[unlikely]] {
    sender_.raise(PacketHeader::end_seen);
    begin_close();
  }
  if (sender_.has_packet_ready()) request_flush();
} catch (const std::bad_alloc&) {
  fail(out_of_memory());
}

Violation Endpoint::take_packet(const LinkEvent& packet) {
  PacketHeader header;
  if (const Violation violation = receiver_.read_header(packet, header)) return violation;
  if (!sender_.add_credits(header.credits)) return "it grants more credits than its window";
  const bool has_frames = packet.value != sizeof(header);
  if (header.flags != 0) [[unlikely]] {
    if (const Violation violation = take_flags(header.flags, has_frames)) return violation;
  }
  if (!has_frames) return nullptr;
  if (sender_.window().take()) [[unlikely]] {
    if (const Violation violation = attend_to_window()) return violation;
  }
  const auto deliver = [this](Message&& message) {
    if (discarding_) return;
    bytes_received_.add(message.size());
    call(handlers_.on_message, std::move(message));
  };
  return receiver_.read_frames(packet, deliver, [this](const Message& message) { return take_operation(message); });
}

Violation Endpoint::take_flags(std::uint8_t flags, bool has_frames) {
  small_talk_ += has_frames ? 0 : 1;
  if ((flags & PacketHeader::ping) != 0) sender_.raise(PacketHeader::pong);
  if ((flags & PacketHeader::pong) != 0) awaits_pong_ = false;
  if ((flags & (acceptor_ ? PacketHeader::open : PacketHeader::pong)) != 0 && !opened_.load()) open();
  if ((flags & PacketHeader::end_seen) == 0) return nullptr;
  if (!sender_.has_posted_end()) return "it has seen an end that was not sent";
  peer_has_seen_end_ = true;
  request_flush();
  return nullptr;
}

Violation Endpoint::attend_to_window() {
  Window& window = sender_.window();
  if (window.is_overdrawn()) return "it sends without credit";
  const std::uint32_t wanted = phase_ == Phase::live ? window.wanted_growth() : 0;
  window.widen(wanted != 0 ? link_->widen_window(wanted) : 0);
  return nullptr;
}

Violation Endpoint::take_operation(const Message& message) {
  if (discarding_) return nullptr;
  if (message.size() < sizeof(OperationHeader)) return "an operation is shorter than its header";
  request_flush();
  const OperationHeader::Kind kind = header_of(message).kind;
  if (kind == OperationHeader::Kind::denied) {
    fail(Error(Errc::access_denied, peer_address_ + " denied a read or write; has it revoked that memory?"));
    return nullptr;
  }
  if (kind == OperationHeader::Kind::done)
    return one_sided_ ? one_sided_->on_reply(message) : "it answers a request that was not made";
  Message reply;
  if (const Violation violation = serve_operation(*core_->exposures(), message, reply)) return violation;
  if (header_of(reply).kind == OperationHeader::Kind::denied) {
    // Nothing more of this peer's counts. It hangs up on the reply, or is timed out.
    first_error_ = Error(Errc::access_denied, peer_address_ + " tried to reach memory that is not exposed to that");
    discarding_ = true;
  }
  // This side's own requests are among them.
  return sender_.push_operation(std::move(reply)) <= 2 * OperationHeader::kMaxOutstanding
             ? nullptr
             : "it has too many operations outstanding";
}

}  // namespace cqpoll::detail
