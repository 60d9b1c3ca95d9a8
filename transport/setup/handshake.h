#pragma once

#include <memory>
#include <string>

#include "transport/connection/endpoint.h"
#include "transport/setup/device_set.h"
#include "transport/setup/socket.h"
#include "transport/wire/hello.h"

namespace cqpoll::detail {

// A connection's TCP socket. It carries the handshake, for which it also makes and connects the link. Then it either
// becomes the link, or stays open in silence: its end tells of the peer's death long before the device would. The
// background poller's alone, and kept alive by its watch in the reactor.
class ControlChannel : public std::enable_shared_from_this<ControlChannel> {
 public:
  virtual ~ControlChannel() = default;

  void hang_up() noexcept;
  // On the client, when the device's path does not work.
  void fall_back(const std::string& reason);

 protected:
  ControlChannel(std::shared_ptr<TransportCore> core, Shard& shard) : core_(std::move(core)), shard_(shard) {}

  // Steps throw Error, which ends in give_up().
  void run(const std::function<void()>& step) noexcept;
  void run_when(std::uint32_t events, std::function<void()> step);
  void read_hello();
  void write(std::string_view bytes);
  Hello own_hello(const std::string& data) const;
  // Offers a link of one of those kinds in `hello`, or says there why not, and returns that.
  Error make_link(Hello& hello, const std::vector<Backend>& kinds, const LinkOffer* peer);

  // One of these hands the endpoint its path. `then` runs on its poller afterwards.
  void use_device(std::function<void()> then = {});
  void use_tcp(const std::string& reason);

  virtual void on_hello() = 0;
  virtual void give_up(const Error& error) noexcept;

  const std::shared_ptr<TransportCore> core_;
  Shard& shard_;
  std::weak_ptr<Endpoint> endpoint_;
  std::string peer_address_;
  UninheritedFd socket_;
  std::string read_ahead_;  // what the host read before it handed over the socket
  HelloReader reader_;
  Hello peer_;
  DeviceSet::MadeLink made_;  // only until the endpoint takes it
  bool is_server_ = false;
  bool has_had_a_hello_ = false;

 private:
  bool may_fall_back() const;
  void attach(Path path, std::function<void()> then);
  void read_after_hello();
};

}  // namespace cqpoll::detail
