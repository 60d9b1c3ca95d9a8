#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cqpoll/connection.h"
#include "transport/adapters/stream/fifo.h"

namespace cqpoll::detail {

// Messages keep their order within a stream of the connection. A large attachment has a stream of its own, so that the
// other messages pass it.
enum class RpcStream : std::uint8_t { ordinary, large };
inline constexpr std::array kRpcStreams{RpcStream::ordinary, RpcStream::large};

inline RpcStream stream_for_attachment(std::size_t size) {
  return size > 64 * 1024 ? RpcStream::large : RpcStream::ordinary;
}

// One T for each stream.
template <class T>
class PerStream {
 public:
  T& operator[](RpcStream stream) { return items_[static_cast<std::size_t>(stream)]; }
  const T& operator[](RpcStream stream) const { return items_[static_cast<std::size_t>(stream)]; }

 private:
  std::array<T, kRpcStreams.size()> items_;
};

// A connection's send queue, as calls and replies use it. One large attachment can fill that queue. So each earns the
// ordinary messages an allowance by which they may exceed the queue's limit. The owner must lock around every call.
class Outbox {
 public:
  Outbox() = default;
  explicit Outbox(Connection connection) : connection_(std::move(connection)) {}

  const Connection& connection() const { return connection_; }
  Connection take_connection() { return std::move(connection_); }

  // Refuses as Connection::send() does. Throws std::bad_alloc.
  std::error_code send(Message&& message, RpcStream stream) {
    if (stream == RpcStream::large) [[unlikely]] {
      return send_large(std::move(message));
    }
    const std::error_code refusal = connection_.send(std::move(message));
    // NOLINTNEXTLINE(bugprone-use-after-move): send() does not move from a message that it refuses
    return refusal && refusal == Errc::would_block ? send_on_allowance(std::move(message)) : refusal;
  }

  // For a cancellation, which waits here if the send queue is full. The calls that were sent before bound their number.
  void send_notice(Message&& notice, RpcStream stream) {
    notices_[stream].push(std::move(notice));
    send_waiting_notices();
  }
  // Call it when the connection is writable again.
  void send_waiting_notices() {
    Fifo<Message>& ordinary = notices_[RpcStream::ordinary];
    while (!ordinary.empty() && !send(std::move(ordinary.front()), RpcStream::ordinary)) ordinary.pop();
    Fifo<Message>& large = notices_[RpcStream::large];  // these earn no allowance
    while (!large.empty() && !connection_.send_on(kLargeStream, std::move(large.front()))) large.pop();
  }

 private:
  static constexpr unsigned kLargeStream = 1;

  std::error_code send_large(Message&& message) {
    constexpr std::size_t kLeastAllowance = 4 << 20;
    const std::size_t size = message.size();
    const std::error_code refusal = connection_.send_on(kLargeStream, std::move(message));
    if (!refusal) allowance_ = std::max({allowance_, size, kLeastAllowance});
    return refusal;
  }

  std::error_code send_on_allowance(Message&& message) {
    const std::size_t cost = message.footprint();
    if (cost > allowance_) return Errc::would_block;
    allowance_ -= cost;
    return connection_.send_beyond_limit(std::move(message));
  }

  Connection connection_;
  std::size_t allowance_ = 0;
  PerStream<Fifo<Message>> notices_;
};

}  // namespace cqpoll::detail
