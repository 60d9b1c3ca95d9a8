#pragma once

#include "transport/setup/dialer.h"
#include "transport/setup/handshake.h"
#include "transport/setup/name_lookup.h"

namespace cqpoll::detail {

// What a client's handshake does on any wire: it makes the endpoint, looks the server up, and dials it.
class ConnectingHandshake : public Handshake {
 public:
  // Where the server is: the addresses that a look-up will find, or a socket that is connected already.
  struct Target {
    std::string peer_address;
    std::shared_ptr<NameLookup> lookup;
    UninheritedFd socket;
    std::string bytes_read;  // from that socket
  };

  // Any thread. Makes an endpoint and starts the handshake. Throws Error for a stopped poller.
  static Connection connect(const std::shared_ptr<ConnectingHandshake>& handshake, Handlers handlers);

  void hang_up() noexcept override;
  bool is_looking_up_name() const noexcept override { return is_looking_up_name_.load(); }

 protected:
  // Throws Error for bad options or a stopped poller.
  ConnectingHandshake(const std::shared_ptr<TransportCore>& core, Target target, const ConnectOptions& options,
                      const ForeignWire* foreign_wire);

  // Has `dialer_` connect to one of the addresses that it has left, and calls on_dialed().
  void dial();
  // Stops the probe of the endpoint's lane after that time, which leads to on_probe_failure().
  void limit_probe(std::chrono::milliseconds time);

  // `socket_` is connected, for the first time.
  virtual void on_connected() = 0;
  // A dial() has ended while there was a socket already.
  virtual void on_dialed_again(UninheritedFd socket, const Error& error) = 0;

  const std::chrono::milliseconds timeout_;
  std::shared_ptr<Dialer> dialer_;

 private:
  void start(const std::shared_ptr<Endpoint>& endpoint) noexcept;
  void on_lookup_end();
  void on_dialed(UninheritedFd socket, const Error& error);

  std::shared_ptr<NameLookup> lookup_;
  std::atomic<bool> is_looking_up_name_;
};

}  // namespace cqpoll::detail
