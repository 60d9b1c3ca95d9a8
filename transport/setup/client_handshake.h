#pragma once

#include "transport/setup/dialer.h"
#include "transport/setup/handshake.h"
#include "transport/setup/name_lookup.h"

namespace cqpoll::detail {

class ClientHandshake final : public Handshake {
 public:
  // Where the server is: the addresses that a look-up will find, or a socket that is connected already.
  struct Target {
    std::string peer_address;
    std::shared_ptr<NameLookup> lookup;
    UninheritedFd socket;
    std::string bytes_read;  // from that socket
  };

  // Any thread. Makes an endpoint and starts its handshake. Throws Error for bad options or a stopped poller.
  static Connection connect(const std::shared_ptr<TransportCore>& core, Target target, Handlers handlers,
                            const ConnectOptions& options);

  ClientHandshake(std::shared_ptr<TransportCore> core, Shard& shard, Target target, const ConnectOptions& options);

  void hang_up() noexcept override;
  bool is_looking_up_name() const noexcept override { return is_looking_up_name_.load(); }

 private:
  std::weak_ptr<ClientHandshake> weak_self() { return std::static_pointer_cast<ClientHandshake>(share()); }
  void start(const std::shared_ptr<Endpoint>& endpoint) noexcept;
  void on_lookup_end();
  void dial();
  void on_dialed(UninheritedFd socket, const Error& error);
  void make_hello(Providers providers);
  void send_hello();
  void on_hello() override;
  void probe_offered_link();
  void on_link_connected(const Error& error);

  const std::chrono::milliseconds timeout_;
  std::shared_ptr<NameLookup> lookup_;
  std::atomic<bool> is_looking_up_name_;
  std::shared_ptr<Dialer> dialer_;  // until a server has answered
  Hello hello_;                     // the latest that was made; only the first carries the user's data
};

}  // namespace cqpoll::detail
