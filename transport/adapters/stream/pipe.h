#pragma once

#include "cqpoll/transport.h"
#include "transport/adapters/stream/monitor.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// A connection that is read when its owner likes, as bytes or as messages. Among bytes, an empty message means that the
// peer will send no more. It lives at least until the connection has ended.
class Pipe final : public Monitor, public std::enable_shared_from_this<Pipe> {
 public:
  // These three: without the lock. A failure to connect, even a bad address, is how the pipe ends.
  static std::shared_ptr<Pipe> connect(const Transport& transport, std::string_view address,
                                       const ConnectOptions& options);
  Handlers handlers();
  void on_open(const Connection& connection);

  bool has_opened() const { return has_opened_; }
  bool is_over() const override { return is_over_; }
  // None while it lasts, or if it ended gracefully.
  const Error& failure() const { return failure_; }
  const ConnectionInfo& info() const { return info_; }
  const std::string& peer_address() const { return peer_address_; }

  // If so and nothing is there, nothing will come: failure_to_read() says why, unless it is the stream's proper end.
  bool is_readable() const { return !arrived_.empty() || is_over_ || has_read_end_; }
  Error failure_to_read() const { return has_read_end_ ? Error() : failure_; }
  std::size_t available() const { return available_; }
  std::size_t read(std::span<std::byte> destination);
  // What is left of the next message.
  std::optional<Message> receive();

  bool is_writable() const { return (has_opened_ && !is_full_) || is_over_ || has_written_end_; }
  // The most bytes of a stream that should go in one message.
  std::size_t largest_write() const { return largest_write_; }
  // As Connection::send().
  std::error_code send(Message&& message);

  void end_reading();
  void end_writing();
  void abort() const { connection_.abort(); }
  void close(Lock lock) override;

 private:
  void on_message(Message&& message);
  void on_writable();
  void on_end(const Error& error);
  void pop();

  Connection connection_;  // until it ends, so that closing never waits for the poller
  ConnectionInfo info_;
  std::string peer_address_;
  Error failure_;
  Ring<Message> arrived_;
  std::size_t piece_ = 0;  // these three: how far the first has been read
  std::size_t piece_offset_ = 0;
  std::size_t offset_ = 0;
  std::size_t available_ = 0;
  std::size_t largest_write_ = 256 * 1024;  // so that the reader can begin while the writer goes on
  bool has_opened_ = false;
  bool is_over_ = false;
  bool is_paused_ = false;
  bool is_full_ = false;
  bool has_read_end_ = false;
  bool has_written_end_ = false;
  bool owes_end_ = false;
};

}  // namespace cqpoll::detail
