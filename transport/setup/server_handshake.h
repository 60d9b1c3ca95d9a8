#pragma once

#include "transport/setup/accepting_handshake.h"

namespace cqpoll::detail {

// The server's side of cqpoll's own handshake.
class ServerHandshake final : public AcceptingHandshake {
 public:
  ServerHandshake(const std::shared_ptr<TransportCore>& core, Origin origin);

 private:
  bool client_says(PathNote::Flag flag) const { return has_path_search() && peer_.path.has(flag); }

  // server_answer.cc
  void answer_offer(Destination destination, bool is_first);
  Candidates in_order(Candidates candidates, const Provider& provider);
  void offer_first_link(Candidates candidates);
  void connect_offered_link();
  void ask_for_other_backend(bool is_first);

  // server_handshake.cc
  void read_first_bytes() override { read_hello(); }
  void on_hello() override;
  void on_link_rejected(char byte) override;
  void reply(const Error& link_failure);
  void accept_in_band();
  void accept_offered_link();
  std::optional<std::string> foreign_bytes() const override;
  void send_refusal(const Error& error) const override;
  void give_up(const Error& cause) noexcept override;

  unsigned hellos_read_ = 0;
  Hello reply_;
  Error link_failure_;  // the latest, until the connection stops being half-open
};

}  // namespace cqpoll::detail
