#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "cqpoll/connection.h"
#include "runtime/resource.h"
#include "transport/socket.h"

namespace cqpoll::detail {

class TransportCore;

// The state behind a Listener.
class Acceptor final : public Resource, public std::enable_shared_from_this<Acceptor> {
 public:
  // Any thread. The first two throw Error.
  Acceptor(std::shared_ptr<TransportCore> core, std::string_view address,
           std::function<Handlers(Connection&)> on_accept);
  void start();
  void release(const Hold& hold) noexcept override;
  const std::string& address() const { return address_; }
  bool is_open() const;
  // While true, the listener counts as an owner of every connection that it accepted.
  const std::atomic<bool>& listener_alive() const { return listener_alive_; }

  // On the connection's poller, while the listener is alive.
  Handlers accept(Connection& connection) const { return on_accept_(connection); }

 private:
  // On the background poller.
  void watch();
  void accept_next();
  void pause(const Error& cause);

  const std::shared_ptr<TransportCore> core_;
  std::function<Handlers(Connection&)> on_accept_;
  UninheritedFd socket_;
  std::string address_;
  std::atomic<bool> listener_alive_{true};
  bool warned_ = false;
};

}  // namespace cqpoll::detail
