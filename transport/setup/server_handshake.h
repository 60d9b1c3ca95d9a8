#pragma once

#include "transport/setup/handshake.h"

namespace cqpoll::detail {

// The server's side of the handshake.
class Answerer final : public ControlChannel {
 public:
  // `ticket` is its place among the acceptor's half-open callers.
  Answerer(const std::shared_ptr<TransportCore>& core, std::shared_ptr<Acceptor> acceptor, std::uint64_t ticket);

  void start(UninheritedFd socket, std::string bytes_read);
  // Does nothing once the hello is whole.
  void turn_away(const Error& error);

 private:
  void on_hello() override;
  void give_up(const Error& error) noexcept override;
  void make_endpoint(std::shared_ptr<Acceptor> acceptor);

  std::shared_ptr<Acceptor> acceptor_;  // only until the endpoint is made
  const std::uint64_t ticket_;
  std::optional<std::string> screened_data_;  // of the first hello, while a second is awaited
};

}  // namespace cqpoll::detail
