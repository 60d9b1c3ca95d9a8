#pragma once

#include <memory>
#include <string>

#include "transport/connection/endpoint.h"
#include "transport/setup/socket.h"
#include "transport/setup/transport_core.h"
#include "transport/wire/hello.h"

namespace cqpoll::detail {

// What the two sides of a handshake have in common. A handshake exchanges hellos on a TCP socket, makes and connects a
// link, and gives that link to the endpoint as a lane. An in-band link then takes the socket. Otherwise the socket
// stays open and silent, because its end tells of the peer's death long before the device would. Only the background
// poller may call a handshake. The watch on its socket keeps it alive.
class Handshake : public ControlChannel, public std::enable_shared_from_this<Handshake> {
 public:
  virtual ~Handshake() = default;

  void hang_up() noexcept override;
  void fall_back(const std::string& reason) override;

 protected:
  Handshake(std::shared_ptr<TransportCore> core, Shard& shard, Lane::Role role);

  // A step may throw Error, which leads to give_up().
  void run(const std::function<void()>& step) noexcept;
  // Runs the step whenever the socket has one of those epoll events.
  void run_when(std::uint32_t events, std::function<void()> step);
  // Calls on_hello() once `peer_` holds the peer's next hello.
  void read_hello();
  void write(std::string_view bytes);

  Hello own_hello(const std::string& data) const;
  // Makes a link with one of the providers, connects it to `peer` if that is given, and offers it in `hello`. If that
  // fails, this puts the reason in `hello` and returns the error.
  Error offer_link(Hello& hello, const Providers& providers, const LinkOffer* peer);
  void connect_link(std::string_view peer_address);
  bool takes_tcp() const { return core_->devices().in_band_provider() != nullptr; }
  bool both_take_tcp() const { return takes_tcp() && peer_.takes_tcp; }
  bool takes_only_tcp() const { return core_->devices().offered_providers().empty(); }

  // One of these two gives the endpoint its lane. `then` runs on the endpoint's poller afterwards.
  void use_offered_link(std::function<void()> then = {});
  void use_in_band_link(const std::string& fallback_reason);

  virtual void on_hello() = 0;
  virtual void give_up(const Error& error) noexcept;

  const std::shared_ptr<TransportCore> core_;
  Shard& shard_;
  std::weak_ptr<Endpoint> endpoint_;
  std::string peer_address_;
  UninheritedFd socket_;
  std::string read_ahead_;  // the bytes that the host had read before it handed over the socket
  HelloReader reader_;
  Hello peer_;
  DeviceSet::NewLink new_link_;  // empty once the endpoint has the link
  TimerHandle timer_;            // for the deadline of the current step

 private:
  void hand_over_link(const std::string& fallback_reason, std::function<void()> then);
  void read_after_hello();

  const Lane::Role role_;
};

}  // namespace cqpoll::detail
