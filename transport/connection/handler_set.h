#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>

#include "cqpoll/transport.h"
#include "runtime/out_of_memory.h"
#include "runtime/poller_access.h"

namespace cqpoll::detail {

// What a listener shares with its handshakes and with the connections that it has accepted.
struct ListenerState {
  // While this is true, the listener counts as an owner of those connections, and the hooks below may be called.
  std::atomic<bool> is_open{true};
  std::function<Handlers(Connection&)> on_accept;
  ListenOptions options;
};

// The user's handlers for one connection, and the count of the user's handles to the connection. A connection with no
// handle and no open listener is abandoned, and its handlers are no longer called.
class HandlerSet {
 public:
  // Handlers are given a handle to `endpoint`. `listener` is null on the side that connects.
  HandlerSet(Endpoint* endpoint, Handlers handlers, std::shared_ptr<const ListenerState> listener)
      : endpoint_(endpoint), listener_(std::move(listener)), handlers_(std::move(handlers)) {}

  // Any thread may call this group.
  Connection make_handle() const {
    const Connection borrowed(Connection::Borrowed(), endpoint_);
    return Connection(borrowed);  // unlike the borrowed handle, a copy is counted and owns the endpoint
  }
  void add_handle() { handles_.fetch_add(1); }
  // Returns whether that has left the connection abandoned.
  bool drop_handle() { return handles_.fetch_sub(1) == 1 && is_abandoned(); }
  // Abandons the connection for good, whatever handles and listener remain.
  void abandon() { handles_.fetch_or(std::numeric_limits<std::int64_t>::min()); }
  bool is_abandoned() const {
    const std::int64_t handles = handles_.load();
    return handles <= 0 && (handles < 0 || !listener_ || !listener_->is_open.load());
  }

  // Only the connection's poller may make the remaining calls.

  // On the side that accepted the connection, this first asks the listener for the handlers.
  void on_open() {
    if (listener_ && !is_abandoned()) {
      Connection borrowed(Connection::Borrowed(), endpoint_);
      handlers_ = listener_->on_accept(borrowed);
    }
    call(handlers_.on_open);
  }
  // Returns false if the connection has been abandoned. `make` returns the message, which thus needs no move.
  template <class Make>
  [[gnu::always_inline]] bool on_message(Make make) {
    if (is_abandoned()) return false;
    Connection borrowed(Connection::Borrowed(), endpoint_);
    if (handlers_.on_message) handlers_.on_message(borrowed, make());
    return true;
  }
  void on_writable() { call(handlers_.on_writable); }
  // If one of the calls above runs out of memory, the connection fails. For these two it has ended already.
  void on_close(const Error& error) noexcept {
    if (is_lingering_at_exit()) return;
    unless_out_of_memory([&] { call(handlers_.on_close, error); });
  }
  // Calls on_release, and destroys the handlers.
  void release() noexcept {
    if (is_lingering_at_exit()) return;
    const Handlers released = std::exchange(handlers_, {});
    if (released.on_release) unless_out_of_memory(std::ref(released.on_release));
  }

 private:
  template <class Handler, class... Arguments>
  void call(const Handler& handler, Arguments&&... arguments) {
    if (is_abandoned()) return;
    Connection borrowed(Connection::Borrowed(), endpoint_);
    if (handler) handler(borrowed, std::forward<Arguments>(arguments)...);
  }

  Endpoint* const endpoint_;
  const std::shared_ptr<const ListenerState> listener_;
  std::atomic<std::int64_t> handles_{0};  // negative after abandon()
  Handlers handlers_;
};

}  // namespace cqpoll::detail
