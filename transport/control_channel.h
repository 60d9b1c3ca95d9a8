#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/backend.h"
#include "transport/hello.h"
#include "transport/socket.h"

namespace cqpoll::detail {

class Acceptor;
class Shard;
class TransportCore;

// A connection's TCP socket. It carries the handshake, for which it also makes and connects the link, and then stays
// open in silence: its end tells of the peer's death long before the device would.
// The background poller's alone, and kept alive by its watch in the reactor.
class ControlChannel : public std::enable_shared_from_this<ControlChannel> {
 public:
  ControlChannel(std::shared_ptr<TransportCore> core, Shard& shard) : core_(std::move(core)), shard_(shard) {}

  // One of these starts it.
  void dial(std::vector<SocketAddress> addresses, const std::shared_ptr<Endpoint>& endpoint);
  void answer(UninheritedFd socket, std::string peer_address, std::shared_ptr<Acceptor> acceptor);

  void hang_up(bool say_goodbye) noexcept;

 private:
  using Step = void (ControlChannel::*)();

  void run(Step step) noexcept;
  void run_when(std::uint32_t events, Step step);
  void start_deadline();

  void dial_next();
  void on_dialled();
  void read_hello();
  void on_request(const Hello& peer);
  void send_hello();
  void read_goodbye();

  void write(std::string_view bytes);
  void give_up(const Error& error) noexcept;
  void close_socket() noexcept;

  const std::shared_ptr<TransportCore> core_;
  Shard& shard_;
  std::weak_ptr<Endpoint> endpoint_;
  std::shared_ptr<Acceptor> acceptor_;  // only until the endpoint is made
  std::string peer_address_;
  std::vector<SocketAddress> untried_;
  int dial_error_ = 0;
  UninheritedFd socket_;
  HelloReader reader_;
  std::shared_ptr<Link> link_;  // only until the endpoint takes it
  std::string own_hello_;
};

}  // namespace cqpoll::detail
