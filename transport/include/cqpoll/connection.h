#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "cqpoll/batch.h"
#include "cqpoll/error.h"
#include "cqpoll/memory.h"
#include "cqpoll/message.h"
#include "cqpoll/poller.h"

namespace cqpoll {

namespace detail {
class Endpoint;
class HandlerSet;
}  // namespace detail

// What a connection speaks. On brpc's wire each message is one whole baidu_std frame, and there are no streams, no
// one-sided operations and no receipts, and a peer gives up on a pause that lasts for its peer timeout. It exists for
// the protobuf adapter; see docs/brpc.md.
enum class Wire { cqpoll, brpc };

// Empty until the connection has opened.
struct ConnectionInfo {
  std::string backend;  // "verbs", "urma", "shm" or "tcp"
  std::string device;
  std::string fallback_reason;       // why the connection is on TCP; empty if this side asked for TCP
  std::string peer_data;             // from the peer's hello
  std::size_t max_message_size = 0;  // the smaller of the two sides' limits
  std::string path{};                // both sides' devices and GIDs, as text; empty on TCP
  std::string local_address{};       // "HOST:PORT" of this side of the hello's socket; empty for a Unix socket
  std::uint32_t features = 0;        // the bits that both ConnectOptions::features and ListenOptions::features have
  Wire wire = Wire::cqpoll;
};

struct Traffic {
  std::uint64_t bytes_sent = 0;  // counts a message once the poller has taken it from send()
  std::uint64_t bytes_received = 0;
  std::uint64_t credit_waits = 0;  // times that messages were held back until the peer had room
  std::uint64_t bytes_read = 0;    // this and the next are of this side's one-sided operations
  std::uint64_t bytes_written = 0;
  std::uint64_t emulated_operations = 0;  // those that the peer's poller had to carry out, in place of the device
  std::uint64_t refused_sends = 0;        // messages and operations that got Errc::would_block
  std::uint64_t rail_failures = 0;        // times that a rail has failed or fallen silent
  std::uint64_t message_failovers = 0;    // times that the messages have moved to another lane
};

// A pair of NICs, one on each side, that a connection has proved for its batches.
struct RailStats {
  std::string device;  // this and the next are "NAME:PORT"
  std::string peer_device;
  bool is_up = false;
  std::uint64_t bytes = 0;  // of this side's batches
};

struct ConnectionStats {
  std::uint64_t id = 0;  // unique among the connections of the process
  std::string peer_address;
  std::string backend;  // this and `device` are empty until the connection has opened
  std::string device;
  Traffic traffic;
  Error first_error;  // what ended the connection, once it has ended
  // Of the latest ping, which passes through both pollers. There is at least one in each peer timeout.
  std::chrono::nanoseconds round_trip{};
  std::size_t queued_bytes = 0;  // what counts against TransportOptions::send_queue_bytes
  std::vector<RailStats> rails{};
};

// Reliable, ordered messages to and from one peer. Copies share the connection; every call is safe on any thread.
//
// When the last copy is destroyed, the connection closes gracefully, and no handler but on_release is called again. A
// message that arrives after that is dropped, and its sender's on_close gets an error. For
// an accepted connection, all this happens only once its Listener has closed too. The destructor waits for a running
// handler as PollerHandle::synchronize() does. An empty Connection acts as a closed one.
class Connection {
 public:
  static constexpr unsigned kStreams = 8;

  Connection() noexcept = default;
  Connection(const Connection& other) noexcept;
  Connection(Connection&& other) noexcept;
  Connection& operator=(Connection other) noexcept;
  ~Connection() {
    if (share_) drop_handle();
  }

  // Never blocks. Success means that the message is queued; on_close tells whether it was delivered.
  // A refused message is left with the caller, and the code says why:
  //   Errc::would_block         TransportOptions::send_queue_bytes are queued; on_writable follows
  //   Errc::message_too_large   above either side's TransportOptions::max_message_size
  //   Errc::closed, or the error that ended the connection
  std::error_code send(Message&& message) const;
  std::error_code send(std::string_view text) const { return send(Message(text)); }
  // Like send(), but it never returns Errc::would_block. It is for the last messages before close(), which you hold in
  // memory already.
  std::error_code send_beyond_limit(Message&& message) const;

  // Like send(), on one of kStreams streams. Each stream has an order of its own, and the streams take turns packet by
  // packet, so small messages pass large ones. send() uses stream 0, and so does every stream with a peer of the first
  // release. Returns Errc::invalid_option for a stream that does not exist.
  std::error_code send_on(unsigned stream, Message&& message) const;
  // Only for on_message: the stream on which the message came.
  unsigned stream_of_message() const noexcept;
  // What counts against TransportOptions::send_queue_bytes.
  std::size_t queued_bytes() const noexcept;
  // Lowers that limit for this connection. It cannot be raised again.
  void limit_send_queue(std::size_t bytes) const noexcept;

  // Like Message::extend(), for a message that you will send on this connection. Where both sides have set
  // ShmSettings::in_place_bytes, the peer reads these bytes where you write them. Otherwise they are from the pool.
  std::span<std::byte> extend(Message& message, std::size_t wanted) const;

  // One-sided operations on the memory that the peer has exposed under `key`, from `offset` on. `bytes` must lie in
  // `memory`, and you must not touch them until `done` is called. Operations take effect in order with stream 0: a
  // message arrives after an earlier write has placed its bytes, and after an earlier read has fetched them. If the
  // call succeeds, `done` is called exactly once, on the poller, even if the handlers are no longer called. The call
  // can fail as send() does, with Errc::access_denied if the key does not allow the operation, with
  // Errc::needs_device, or with Errc::invalid_option. The bytes stay in your memory, so an operation of any size counts
  // as 256 bytes of the send queue.
  using Done = std::function<void(const Error&)>;
  std::error_code read(std::string_view key, std::uint64_t offset, const Memory& memory, std::span<std::byte> bytes,
                       Done done) const;
  std::error_code write(std::string_view key, std::uint64_t offset, const Memory& memory,
                        std::span<const std::byte> bytes, Done done) const;

  // Any number of reads or writes between `memory` and what the peer has exposed under `key`, over all the rails. The
  // call returns at once. It is refused as read() and write() are, and the batch is then left with the caller.
  // Otherwise `done` is called exactly once, on the poller, when the memory is yours again. Its error, if any, is:
  //   Errc::access_denied    the peer has revoked the key; the connection goes on, unless the peer is of the first
  //   release Errc::needs_device     the batch would have to be emulated, which the options or GPU memory rule out
  //   Errc::timed_out, Errc::cancelled, or what a device or the connection has failed with
  std::error_code read_batch(std::string_view key, const Memory& memory, Batch&& batch, Done done) const;
  std::error_code write_batch(std::string_view key, const Memory& memory, Batch&& batch, Done done) const;

  // Withdraws the messages, operations and batches that have not begun to go out; the last two end with
  // Errc::cancelled. If the poller is running, it calls `done` with the number of dropped messages, which are always
  // the last ones sent on their streams.
  void cancel_waiting(std::function<void(std::size_t)> done = {}) const;

  // A paused connection begins no further message and grants no credit, so the peer's sends back up. From a handler the
  // pause takes effect at once, and otherwise as a task of the poller. It is suspended while either side closes, and
  // while the connection waits for the peer's poller to answer an operation.
  void pause() const;
  void resume() const;

  // The connection takes no more messages, delivers the messages that it took, and then ends. The peer does the same.
  void close() const;
  // Ends the connection at once. Messages on their way may be lost, and the peer sees an error.
  void abort() const;

  // Whether send() still takes messages.
  bool is_open() const noexcept;
  // "HOST:PORT"
  std::string peer_address() const;
  ConnectionInfo info() const;
  ConnectionStats stats() const;
  // The poller on which the handlers run.
  PollerHandle poller() const;

  explicit operator bool() const noexcept { return endpoint_ != nullptr; }
  // Handles are equal if they share a connection, or are both empty.
  friend bool operator==(const Connection& one, const Connection& other) noexcept {
    return one.endpoint_ == other.endpoint_;
  }

 private:
  friend std::hash<Connection>;
  friend detail::HandlerSet;
  friend std::shared_ptr<detail::Resource> resource_of(const Connection& handle);
  // Makes the handle that a handler borrows, which costs nothing to make and owns nothing.
  struct Borrowed {};
  Connection(Borrowed /*tag*/, detail::Endpoint* endpoint) noexcept : endpoint_(endpoint) {}
  void drop_handle() noexcept;
  std::error_code start_operation(Access access, std::string_view key, std::uint64_t offset, const Memory& memory,
                                  std::span<const std::byte> bytes, Done done) const;
  std::error_code start_batch(Access access, std::string_view key, const Memory& memory, Batch&& batch,
                              Done done) const;

  detail::Endpoint* endpoint_ = nullptr;
  std::shared_ptr<detail::Endpoint> share_;
};

using MessageHandler = std::function<void(Connection&, Message)>;

// Handlers run to completion on the connection's poller, so they must not block or throw. Any handler may be empty. To
// keep the Connection that a handler is given, copy it.
struct Handlers {
  // Packets have passed in both directions.
  std::function<void(Connection&)> on_open;
  MessageHandler on_message;
  // Called after send() has returned Errc::would_block, once half of the send queue is free.
  std::function<void(Connection&)> on_writable;
  // Called once when the connection has ended, even if it never opened. No error means that the close was graceful, and
  // that every message which either side's send() took has reached a handler.
  std::function<void(Connection&, const Error&)> on_close;
  // The last call, made once, after which all the handlers are destroyed together. It follows on_close. It also comes
  // when on_close does not, because the last handle, the listener or the scope has gone. It is not called if connect()
  // or start_connect() throws, in a forked child, or by a poller that exit() has abandoned.
  std::function<void()> on_release{};
};

}  // namespace cqpoll

template <>
struct std::hash<cqpoll::Connection> {
  std::size_t operator()(const cqpoll::Connection& connection) const noexcept {
    return std::hash<const void*>()(connection.endpoint_);
  }
};
