#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

#include "cqpoll/error.h"
#include "cqpoll/memory.h"
#include "cqpoll/message.h"
#include "cqpoll/poller.h"

namespace cqpoll {

namespace detail {
class Endpoint;
}

// Empty until the connection has opened.
struct ConnectionInfo {
  std::string backend;  // "verbs", "urma" or "tcp"
  std::string device;
  std::string fallback_reason;       // why it is on TCP, unless both sides asked for that
  std::string peer_data;             // from the peer's hello
  std::size_t max_message_size = 0;  // the smaller of the two sides'
};

struct Traffic {
  std::uint64_t bytes_sent = 0;  // of the messages that its poller has taken from send()
  std::uint64_t bytes_received = 0;
  std::uint64_t credit_waits = 0;  // times that messages were held back until the peer had room
};

struct ConnectionStats {
  std::uint64_t id = 0;  // no other connection of the process has it
  std::string peer_address;
  std::string backend;  // empty, like the next, until it has opened
  std::string device;
  Traffic traffic;
  Error first_error;  // what ended it, once it has ended
};

// Reliable, ordered messages to and from one peer. Copies share the connection; every call is safe on any thread.
//
// When the last copy is destroyed (and, for an accepted connection, its Listener), the connection closes gracefully and
// its handlers are not called again; the destructor waits for a running one as PollerHandle::synchronize() does.
// An empty Connection acts as a closed one.
class Connection {
 public:
  Connection() noexcept = default;
  Connection(const Connection& other) noexcept;
  Connection(Connection&& other) noexcept;
  Connection& operator=(Connection other) noexcept;
  ~Connection() {
    if (share_) let_go();
  }

  // Never blocks. Success means queued: whatever becomes of the message later, on_close tells.
  // A refused message is left with the caller, and the code says why:
  //   Errc::would_block         TransportOptions::send_queue_bytes are queued; on_writable follows
  //   Errc::message_too_large   above either side's TransportOptions::max_message_size
  //   Errc::closed, or the error that ended the connection
  std::error_code send(Message&& message) const;
  std::error_code send(std::string_view text) const { return send(Message(text)); }

  // One-sided operations on what the peer has exposed under `key`, from `offset` on. `bytes` lies in `memory`, and is
  // not yours until `done` is called. They begin in order with the messages, so a message sent after a write finds it
  // in place. If one is taken, `done` is called exactly once, on the poller, even if the handlers have been silenced. A
  // refusal is as for send(), or Errc::access_denied for what the key does not allow, or Errc::invalid_option.
  using Done = std::function<void(const Error&)>;
  std::error_code read(std::string_view key, std::uint64_t offset, const Memory& memory, std::span<std::byte> bytes,
                       Done done) const;
  std::error_code write(std::string_view key, std::uint64_t offset, const Memory& memory,
                        std::span<const std::byte> bytes, Done done) const;

  // Withdraws the messages and operations that are waiting and have not begun. Those operations end with
  // Errc::cancelled. `done`, if the poller is running, is told there how many messages were dropped: always the last
  // ones sent.
  void cancel_waiting(std::function<void(std::size_t)> done = {}) const;

  // While paused, the peer gets no more credit, and so is pushed back. What it has credit for already still arrives.
  // A pause is suspended while the connection closes, or waits for the peer's poller to answer an operation.
  void pause() const;
  void resume() const;

  // Takes no more messages, delivers those that it took, and then ends. The peer does the same.
  void close() const;
  // Ends at once. Messages on their way may be lost, and the peer sees an error.
  void abort() const;

  // Whether send() still takes messages.
  bool is_open() const noexcept;
  // "HOST:PORT"
  std::string peer_address() const;
  ConnectionInfo info() const;
  ConnectionStats stats() const;
  // Where its handlers run.
  PollerHandle poller() const;

  explicit operator bool() const noexcept { return endpoint_ != nullptr; }

 private:
  friend detail::Endpoint;
  friend std::shared_ptr<detail::Resource> resource_of(const Connection& handle);
  // The one that handlers are lent, which costs nothing to make and owns nothing.
  explicit Connection(detail::Endpoint& endpoint) noexcept : endpoint_(&endpoint) {}
  void let_go() noexcept;
  std::error_code operate(Access access, std::string_view key, std::uint64_t offset, const Memory& memory,
                          std::span<const std::byte> bytes, Done done) const;

  detail::Endpoint* endpoint_ = nullptr;
  std::shared_ptr<detail::Endpoint> share_;
};

using MessageHandler = std::function<void(Connection&, Message)>;

// All run to completion on the connection's poller, so they must not block or throw. Any may be empty.
// They are destroyed after on_close. Copy the Connection that they are given to keep it.
struct Handlers {
  // The path works in both directions.
  std::function<void(Connection&)> on_open;
  MessageHandler on_message;
  // After send() said Errc::would_block, once half of the queue is free.
  std::function<void(Connection&)> on_writable;
  // The last call, made once, even if the connection never opened. No error means that the close was graceful, and
  // every message that either side's send() took has arrived.
  std::function<void(Connection&, const Error&)> on_close;
};

}  // namespace cqpoll
