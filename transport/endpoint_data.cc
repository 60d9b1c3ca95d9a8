// The data path of an endpoint: messages in from send() and out to the handler, packets to and from the link.
#include <new>

#include "transport/endpoint.h"
#include "transport/shard.h"

namespace cqpoll::detail {
namespace {

Error out_of_memory() { return {std::make_error_code(std::errc::not_enough_memory), "the buffer pool cannot grow"}; }

}  // namespace

// Carries a message from another thread to the poller. It lives in a pool block, so sending allocates nothing.
class Endpoint::SendTask final : public Task {
 public:
  SendTask(BlockRef home, std::shared_ptr<Endpoint> endpoint, Message&& message)
      : home_(std::move(home)), endpoint_(std::move(endpoint)), message_(std::move(message)) {}

  void run() noexcept override {
    const std::size_t cost = Sender::cost_of(message_);
    endpoint_->enqueue(std::move(message_));
    endpoint_->admission_.arrive(cost);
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
  if (!poller_.is_current() || !admission_.is_clear_for(message.size())) return send_slowly(std::move(message));
  if (sender_.can_send_alone(message) && shard_.take_head_start()) {
    LonePacket lone;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled in on the next line
    sender_.make_lone_packet(message, lone);
    if (!link_->post({&lone.packet, 1})) on_link_failure();
    const Message sent = std::move(message);
  } else {
    enqueue(std::move(message));
  }
  return {};
}

std::error_code Endpoint::send_slowly(Message&& message) {
  if (birth_.is_inherited()) return Errc::forked;
  if (const std::error_code refusal = admission_.check(message.size())) {
    if (refusal == Errc::would_block && poller_.state() != RunState::running) return Errc::stopped;
    if (refusal == Errc::would_block && !room_wanted_.exchange(true))
      post([](Endpoint& self) { self.watch_for_room(); });
    return refusal;
  }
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
  sender_.push(std::move(message));
  admission_.note_backlog(sender_.backlog_bytes());
  request_flush();
}

void Endpoint::watch_for_room() {
  watching_for_room_ = true;
  request_flush();
}

void Endpoint::request_flush() {
  if (phase_ == Phase::live && !std::exchange(flush_requested_, true)) shard_.flush_later(*this);
}

void Endpoint::flush(Workbench& bench) try {
  flush_requested_ = false;
  if (phase_ != Phase::live) return;
  if (closing_ && admission_.is_closed_and_empty()) sender_.end();
  while (sender_.has_packet_ready()) {
    if (!link_->post(sender_.make_packets(bench))) return on_link_failure();
  }
  admission_.note_backlog(sender_.backlog_bytes());
  if (closing_ || watching_for_room_) [[unlikely]] {
    after_flush();
  }
} catch (const std::bad_alloc&) {
  fail(out_of_memory());
}

void Endpoint::after_flush() {
  if (has_closed_gracefully()) return shut_down();
  if (!watching_for_room_ || !admission_.is_half_free()) return;
  watching_for_room_ = false;
  room_wanted_.store(false);
  if (admission_.is_open()) call(handlers_.on_writable);
}

void Endpoint::on_sent(std::uint32_t packet_number) {
  sender_.on_sent(packet_number);
  if (closing_ || sender_.has_packet_ready()) request_flush();
}

void Endpoint::on_packet(Block& buffer, std::size_t length) try {
  if (discarding_) return;
  if (const Receiver::Violation violation = take_packet(buffer, length)) [[unlikely]] {
    return fail(Error(Errc::protocol_error, peer_address_ + " broke the protocol: " + violation));
  }
  if (receiver_.has_ended()) [[unlikely]] {
    begin_close();
  }
  if (sender_.has_packet_ready()) request_flush();
} catch (const std::bad_alloc&) {
  fail(out_of_memory());
}

Receiver::Violation Endpoint::take_packet(Block& buffer, std::size_t length) {
  PacketHeader header;
  if (const Receiver::Violation violation = receiver_.read_header(buffer, length, header)) return violation;
  if (!sender_.add_credits(header.credits)) return "it grants more credits than its window";
  if (!opened_) [[unlikely]] {
    open();
  }
  if (length == sizeof(header)) return nullptr;
  if (!sender_.owe_credit()) return "it sends without credit";
  return receiver_.read_frames(buffer, length, [this](Message&& message) {
    if (!discarding_) call(handlers_.on_message, std::move(message));
  });
}

}  // namespace cqpoll::detail
