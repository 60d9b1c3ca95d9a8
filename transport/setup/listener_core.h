#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "cqpoll/transport.h"
#include "runtime/resource.h"
#include "transport/setup/socket.h"

namespace cqpoll::detail {

class Answerer;
class TransportCore;

// The state behind a Listener.
class Acceptor final : public Resource, public std::enable_shared_from_this<Acceptor> {
 public:
  // Any thread. The first three throw Error.
  Acceptor(std::shared_ptr<TransportCore> core, std::optional<std::string_view> address,
           std::function<Handlers(Connection&)> on_accept, ListenOptions options);
  void start();
  void adopt(OpenSocket socket);
  void release(const ReleaseToken& hold) noexcept override;
  const std::string& address() const { return address_; }
  bool is_open() const;
  // While true, the listener counts as an owner of every connection that it accepted.
  const std::atomic<bool>& listener_alive() const { return listener_alive_; }

  // On the connection's poller, while the listener is alive.
  Handlers accept(Connection& connection) const { return on_accept_(connection); }

  // For its answerers, on the background poller.
  const std::string& data() const { return options_.data; }
  std::optional<std::string> screen(const std::string& address, std::string_view data) const;
  bool takes_foreigners() const { return listener_alive_.load() && options_.on_foreign; }
  void hand_back(OpenSocket socket) const { options_.on_foreign(std::move(socket)); }
  void forget_caller(std::uint64_t ticket) { half_open_.erase(ticket); }

 private:
  struct Caller {
    std::weak_ptr<Answerer> answerer;
    std::chrono::steady_clock::time_point since;
  };

  // On the background poller.
  void watch();
  void accept_next();
  void answer(UninheritedFd socket, std::string bytes_read);
  bool make_room(std::chrono::nanoseconds least_age);
  void pause(std::chrono::milliseconds length);
  void pause_for_shortage(const Error& cause);

  const std::shared_ptr<TransportCore> core_;
  std::function<Handlers(Connection&)> on_accept_;
  ListenOptions options_;
  UninheritedFd socket_;
  std::string address_;
  std::atomic<bool> listener_alive_{true};
  bool warned_ = false;
  std::map<std::uint64_t, Caller> half_open_;  // by ticket, and so by age
  std::uint64_t tickets_ = 0;
};

}  // namespace cqpoll::detail
