#pragma once

#include "transport/brpc/brpc_hello.h"
#include "transport/setup/connecting_handshake.h"

namespace cqpoll::detail {

// The client's side of brpc's handshake. It offers one link, and probes it before it tells the server to use it. After
// any failure it dials again and sends no hello, because a server that is not set to RDMA may hang up on a hello or
// ignore it, and some servers drop a socket on which a request follows the client's word at once.
class BrpcClientHandshake final : public ConnectingHandshake {
 public:
  // Throws Error for options that this wire cannot follow.
  BrpcClientHandshake(const std::shared_ptr<TransportCore>& core, Target target, const ConnectOptions& options);

  void on_probe_acknowledged() noexcept override;
  void on_probe_failure(const Error& cause) noexcept override;

 private:
  void on_connected() override;
  void make_offer(const Destination& destination);
  void on_offer_made(const Error& failure);
  void read_reply();
  void on_hello() override;
  void on_link_connected(const Error& error);
  void fall_back(const Error& cause);
  void on_dialed_again(UninheritedFd socket, const Error& error) override;

  const std::string wanted_device_;
  SocketAddress server_;
  BrpcHelloReader reply_;
  BrpcHello::Offer own_offer_;
  BrpcHello::Offer peer_offer_;
  bool is_probing_ = false;
  std::string fallback_reason_;
};

}  // namespace cqpoll::detail
