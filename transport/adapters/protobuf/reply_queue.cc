#include "transport/adapters/protobuf/reply_queue.h"

#include <new>
#include <utility>

namespace cqpoll::detail {
namespace {

std::size_t cost_of(const Message& reply) { return reply.footprint() + sizeof(Message); }

}  // namespace

void ReplyQueue::send(Message&& reply, RpcStream stream) {
  if (waiting_[stream].empty()) {
    const std::error_code refusal = try_send(reply, stream);
    if (!refusal || refusal != Errc::would_block) return;
  }
  const std::size_t cost = cost_of(reply);
  waiting_[stream].push(std::move(reply));
  bytes_ += cost;
  load_.add_bytes(cost);
}

std::error_code ReplyQueue::try_send(Message& reply, RpcStream stream) {
  const std::error_code refusal = outbox_.send(std::move(reply), stream);
  if (refusal && refusal == Errc::message_too_large) connection().abort();
  return refusal;
}

// The large replies go first, or a steady flow of others could keep them out for ever. They leave room for the others.
void ReplyQueue::send_waiting() {
  for (const RpcStream stream : {RpcStream::large, RpcStream::ordinary}) {
    for (Fifo<Message>& replies = waiting_[stream]; !replies.empty(); replies.pop()) {
      const std::size_t cost = cost_of(replies.front());
      if (try_send(replies.front(), stream)) break;
      bytes_ -= cost;
      load_.remove_bytes(cost);
    }
  }
}

ReplyQueue::Leftovers ReplyQueue::close() noexcept {
  try {
    for (const RpcStream stream : kRpcStreams) {
      Fifo<Message>& replies = waiting_[stream];
      while (!replies.empty() && !connection().send_beyond_limit(std::move(replies.front()))) replies.pop();
    }
    connection().close();
  } catch (const std::bad_alloc&) {
    connection().abort();
  }
  load_.remove_bytes(std::exchange(bytes_, 0));
  return {outbox_.take_connection(), std::exchange(waiting_, PerStream<Fifo<Message>>())};
}

}  // namespace cqpoll::detail
