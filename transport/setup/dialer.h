#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "transport/setup/socket.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {

// Connects a socket to one of a host's addresses. As in RFC 8305, the next address is tried as soon as an attempt
// fails, and also when the attempts so far have been silent for a moment; the first to connect wins. Only the
// background poller may call it. The watches on its sockets keep it alive.
class Dialer : public std::enable_shared_from_this<Dialer> {
 public:
  // Gets the connected socket, or an empty socket and the last attempt's error. It must not throw.
  using Done = std::function<void(UninheritedFd, const Error&)>;

  Dialer(std::shared_ptr<TransportCore> core, const std::vector<SocketAddress>& addresses);

  // Calls `done` once, unless cancel() comes first. It may be called again afterwards, for the addresses that are left.
  void dial(Done done) noexcept;
  void cancel() noexcept;
  // The addresses that have neither failed nor connected.
  std::size_t addresses_left() const { return untried_.size() + attempts_.size(); }

 private:
  struct Attempt {
    SocketAddress address;
    UninheritedFd socket;
  };
  using Attempts = std::list<Attempt>;

  void try_next_address() noexcept;
  void start_attempt(Attempts::iterator attempt);
  void on_writable(Attempts::iterator attempt) noexcept;
  UninheritedFd end_attempt(Attempts::iterator attempt) noexcept;
  void finish(UninheritedFd socket, const Error& error) noexcept;

  const std::shared_ptr<TransportCore> core_;
  Attempts untried_;  // these have no socket
  Attempts attempts_;
  Error last_error_;
  Done done_;
  TimerHandle next_attempt_timer_;
};

}  // namespace cqpoll::detail
