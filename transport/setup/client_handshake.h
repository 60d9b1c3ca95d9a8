#pragma once

#include <vector>

#include "transport/setup/handshake.h"

namespace cqpoll::detail {

class ClientHandshake final : public Handshake {
 public:
  // Where the server is: addresses to try in turn, or a socket that is connected already.
  struct Target {
    std::string peer_address;
    std::vector<SocketAddress> addresses;
    UninheritedFd socket;
    std::string bytes_read;  // from that socket
  };

  // Any thread. Makes an endpoint and starts its handshake. Throws Error for bad options or a stopped poller.
  static Connection connect(const std::shared_ptr<TransportCore>& core, Target target, Handlers handlers,
                            const ConnectOptions& options);

  ClientHandshake(std::shared_ptr<TransportCore> core, Shard& shard, Target target, const ConnectOptions& options);

 private:
  void start(const std::shared_ptr<Endpoint>& endpoint);
  void connect_to_next_address();
  void on_socket_connected();
  void send_first_hello();
  void send_hello(const Providers& providers);
  void on_hello() override;
  void probe_offered_link();

  std::string data_;  // the user's; only the first hello carries it
  const std::chrono::milliseconds timeout_;
  std::vector<SocketAddress> untried_addresses_;
  int connect_error_ = 0;
  // These two are as in the last hello that was sent.
  std::string why_no_link_;
  std::optional<BackendCode> other_backend_;
};

}  // namespace cqpoll::detail
