#pragma once

#include <vector>

#include "transport/setup/handshake.h"

namespace cqpoll::detail {

// The client's side of the handshake.
class Dialer final : public ControlChannel {
 public:
  // Any thread. Either addresses to try in turn, or a socket that is connected already.
  Dialer(std::shared_ptr<TransportCore> core, Shard& shard, const ConnectOptions& options,
         std::vector<SocketAddress> addresses);
  Dialer(std::shared_ptr<TransportCore> core, Shard& shard, const ConnectOptions& options, UninheritedFd socket,
         std::string bytes_read);

  void start(const std::shared_ptr<Endpoint>& endpoint);

 private:
  void dial_next();
  void on_dialled();
  void say_hello();
  void offer(const std::vector<Backend>& kinds, bool is_first);
  void on_hello() override;

  std::string data_;
  const std::chrono::milliseconds timeout_;
  std::vector<SocketAddress> untried_;
  int dial_error_ = 0;
  std::string why_no_link_;
  std::optional<Backend> other_kind_;  // that it has said it would offer
};

}  // namespace cqpoll::detail
