#pragma once

#include "transport/brpc/brpc_hello.h"
#include "transport/setup/accepting_handshake.h"

namespace cqpoll::detail {

// The server's side of brpc's handshake. A client that begins with a frame is on TCP. Any other offers a link, gets the
// server's link or a refusal of RDMA, and then says in one word whether it will use RDMA or go on over the socket.
class BrpcServerHandshake final : public AcceptingHandshake {
 public:
  // An OtherWire for a listener.
  static std::shared_ptr<AcceptingHandshake> make_if_brpc(const std::shared_ptr<TransportCore>& core, Origin origin,
                                                          std::string_view first_bytes);

  BrpcServerHandshake(const std::shared_ptr<TransportCore>& core, Origin origin);

 private:
  void read_first_bytes() override;
  std::optional<std::string> foreign_bytes() const override;
  void on_hello() override;
  void answer_offer(Destination destination);
  bool try_path(const Candidate& candidate, std::vector<std::string>& reasons);
  void reply(const Error& link_failure);
  void read_word();
  void accept_in_band(const std::string& reason);

  BrpcHelloReader first_bytes_;
  BrpcHello offered_;
  BrpcHello reply_;
  // brpc says yes without a probe, so the history learns only of failures, and `name_in_history_` stays empty.
  std::string client_in_history_;
  PathId path_tried_;
  std::string word_;
  std::string why_no_link_;
};

}  // namespace cqpoll::detail
