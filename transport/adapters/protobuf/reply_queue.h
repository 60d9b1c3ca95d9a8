#pragma once

#include <cstddef>

#include "cqpoll/connection.h"
#include "transport/adapters/stream/fifo.h"

namespace cqpoll::detail {

// Sends a session's replies in order, and keeps those for which the connection has no room yet. The owner must lock
// around every call. Calls that send may throw std::bad_alloc.
class ReplyQueue {
 public:
  explicit ReplyQueue(Connection connection) : connection_(std::move(connection)) {}

  // Empty after close().
  const Connection& connection() const { return connection_; }
  bool empty() const { return waiting_.empty(); }
  // The memory that the waiting replies hold.
  std::size_t bytes() const { return bytes_; }

  void send(Message&& reply);
  // Call it when the connection is writable again.
  void send_waiting();
  // Gives the connection all the waiting replies, and closes it. The caller must drop the result without the lock.
  [[nodiscard]] Connection close() noexcept;

 private:
  enum class Limit { applies, ignored };

  bool try_send(Message& reply, Limit limit);
  void send_waiting(Limit limit);

  Connection connection_;
  Fifo<Message> waiting_;
  std::size_t bytes_ = 0;
};

}  // namespace cqpoll::detail
