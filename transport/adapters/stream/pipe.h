#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"
#include "transport/adapters/stream/fifo.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

// A connection with a receive buffer, which the owner reads at its own pace, as bytes or as messages. To a reader of
// bytes, an empty message means that the peer will send no more.
//
// Any thread may call, with the monitor's lock unless a comment says otherwise. The connection's handlers own the pipe,
// so the pipe lives at least until the connection has ended.
class Pipe final : public Monitor, public std::enable_shared_from_this<Pipe> {
 public:
  // Starts to connect. Any failure, even a bad address, ends the pipe and is reported by failure().
  static std::shared_ptr<Pipe> connect(const Transport& transport, std::string_view address, ConnectOptions options);
  // These two attach a new pipe to an accepted connection. Call them without the lock.
  Handlers handlers();
  void on_open(const Connection& connection);

  // Stays true after the connection has ended.
  bool has_opened() const { return has_opened_; }
  bool has_ended() const { return has_ended_; }
  // Holds no error while the connection lasts, or if the connection ended gracefully.
  const Error& failure() const { return failure_; }
  const ConnectionInfo& info() const { return info_; }
  // Empty once the connection has ended.
  const Connection& connection() const { return connection_; }
  const std::string& peer_address() const { return peer_address_; }

  // Whether a read need not wait. If the pipe is readable and a read finds nothing, no more data will come.
  bool is_readable() const { return !received_.empty() || has_ended_ || is_read_shut_down_; }
  // Why no more data will come. There is no error at the proper end of the stream.
  Error read_failure() const { return is_read_shut_down_ ? Error() : failure_; }
  // The number of unread bytes.
  std::size_t available() const { return available_; }
  // Returns the number of bytes copied. Never blocks.
  std::size_t read(std::span<std::byte> destination);
  // Returns the unread part of the next message, or nothing if no message is buffered.
  std::optional<Message> receive();

  // Whether send() is worth trying: the send queue may have room, or the send would fail at once.
  bool is_writable() const { return (has_opened_ && !is_send_queue_full_) || has_ended_ || is_write_shut_down_; }
  // The most bytes of a stream that should go in one message.
  std::size_t max_write_size() const { return max_write_size_; }
  // These behave as the calls of Connection do.
  std::error_code send(Message&& message);
  std::error_code send_beyond_limit(Message&& message);

  // Discards what is buffered and whatever arrives later.
  void shutdown_read();
  // Sends the empty message that ends the stream, and refuses later sends.
  void shutdown_write();
  void abort() const { connection_.abort(); }
  // Closes an open connection gracefully, and aborts a connection that has not opened yet.
  void close(Lock lock) override;

 private:
  // These take the lock themselves.
  void on_message(Message&& message);
  void on_writable();
  void on_end(const Error& error);

  Message pop_message();

  // Dropping the last handle waits for the poller. The pipe keeps this handle until the connection has ended, so that
  // close() never waits.
  Connection connection_;
  ConnectionInfo info_;
  std::string peer_address_;
  Error failure_;
  Fifo<Message> received_;
  std::size_t held_bytes_ = 0;  // the memory that the received messages hold
  // The read position in the first received message: as a piece and an offset in that piece, and as a total.
  std::size_t piece_ = 0;
  std::size_t piece_offset_ = 0;
  std::size_t offset_ = 0;
  std::size_t available_ = 0;
  // A large write is split, so that the reader can begin while the writer goes on.
  std::size_t max_write_size_ = 256 * 1024;
  bool has_opened_ = false;
  bool has_ended_ = false;
  bool is_paused_ = false;
  bool is_send_queue_full_ = false;
  bool is_read_shut_down_ = false;
  bool is_write_shut_down_ = false;
};

}  // namespace cqpoll::detail
