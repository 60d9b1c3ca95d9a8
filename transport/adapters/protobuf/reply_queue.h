#pragma once

#include <cstddef>

#include "transport/adapters/protobuf/outbox.h"
#include "transport/adapters/protobuf/server_load.h"
#include "transport/adapters/stream/fifo.h"

namespace cqpoll::detail {

// Sends a session's replies, and keeps those for which the connection has no room yet. The owner must lock around every
// call. Calls that send may throw std::bad_alloc.
class ReplyQueue {
 public:
  // The owner must drop these without the lock, because that may wait for a handler or release an attachment.
  struct Leftovers {
    Connection connection;
    PerStream<Fifo<Message>> replies;
  };

  // The waiting replies count against `load`, which must outlive the queue.
  ReplyQueue(Connection connection, ServerLoad& load) : outbox_(std::move(connection)), load_(load) {}

  // Empty after close().
  const Connection& connection() const { return outbox_.connection(); }
  bool empty() const { return bytes_ == 0; }
  // Large replies wait as a matter of course. If the others have to, the client is not reading.
  bool has_ordinary_replies() const { return !waiting_[RpcStream::ordinary].empty(); }
  // The memory that the waiting replies hold.
  std::size_t bytes() const { return bytes_; }

  // If the connection takes no more messages, the reply is left with the caller. One that is too large aborts it.
  void send(Message&& reply, RpcStream stream = RpcStream::ordinary);
  // Call it when the connection is writable again.
  void send_waiting();
  // Gives the connection all the waiting replies, and closes it.
  [[nodiscard]] Leftovers close() noexcept;

 private:
  std::error_code try_send(Message& reply, RpcStream stream);

  Outbox outbox_;
  ServerLoad& load_;
  PerStream<Fifo<Message>> waiting_;
  std::size_t bytes_ = 0;
};

}  // namespace cqpoll::detail
