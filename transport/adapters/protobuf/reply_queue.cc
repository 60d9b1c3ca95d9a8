#include "transport/adapters/protobuf/reply_queue.h"

#include <new>
#include <utility>

#include "transport/adapters/protobuf/envelope.h"

namespace cqpoll::detail {
namespace {

std::size_t cost_of(const Message& reply) { return reply.footprint() + sizeof(Message); }

}  // namespace

void ReplyQueue::send(Message&& reply) {
  if (waiting_.empty() && try_send(reply, Limit::applies)) return;
  const std::size_t cost = cost_of(reply);
  waiting_.push(std::move(reply));
  bytes_ += cost;
}

// Returns false if the send queue is full, in which case `reply` holds the message to send later. A reply that is too
// large is replaced with an error. If the connection has ended, the reply counts as sent.
bool ReplyQueue::try_send(Message& reply, Limit limit) {
  const std::error_code refusal =
      limit == Limit::applies ? connection_.send(std::move(reply)) : connection_.send_beyond_limit(std::move(reply));
  if (!refusal) return true;
  if (refusal == Errc::would_block) return false;
  if (refusal != Errc::message_too_large) return true;
  // NOLINTNEXTLINE(bugprone-use-after-move): send() does not move from a message that it refuses
  const Envelope envelope = *read_envelope(reply);
  if (envelope.code == static_cast<std::uint8_t>(Errc::message_too_large)) {
    connection_.abort();  // even the error is too large, so the client cannot be told in any other way
    return true;
  }
  reply = encode_error(Envelope::Kind::failure, envelope.call, Errc::message_too_large,
                       "the reply is above either side's max_message_size");
  return try_send(reply, limit);
}

void ReplyQueue::send_waiting() { send_waiting(Limit::applies); }

void ReplyQueue::send_waiting(Limit limit) {
  while (!waiting_.empty()) {
    Message& reply = waiting_.front();
    const std::size_t cost = cost_of(reply);
    const bool is_sent = try_send(reply, limit);
    bytes_ -= cost;
    if (!is_sent) {
      bytes_ += cost_of(reply);  // try_send() may have replaced the reply
      return;
    }
    waiting_.pop();
  }
}

Connection ReplyQueue::close() noexcept {
  try {
    send_waiting(Limit::ignored);
    connection_.close();
  } catch (const std::bad_alloc&) {
    connection_.abort();
  }
  waiting_ = Fifo<Message>();
  bytes_ = 0;
  return std::move(connection_);
}

}  // namespace cqpoll::detail
