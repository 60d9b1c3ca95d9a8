#pragma once

#include "transport/setup/handshake.h"

namespace cqpoll::detail {

// The connection is half-open until the client's hello has been accepted or refused. Only then does it get an endpoint.
class ServerHandshake final : public Handshake {
 public:
  // `on_half_open_end` is called once, when the connection stops being half-open.
  ServerHandshake(const std::shared_ptr<TransportCore>& core, std::shared_ptr<const ListenerState> listener,
                  std::function<void()> on_half_open_end);

  void start(UninheritedFd socket, std::string bytes_read) noexcept;
  // False while the client waits for this side.
  bool awaits_hello() const { return is_half_open() && !owes_reply_; }
  std::chrono::steady_clock::time_point awaits_hello_since() const { return awaits_hello_since_; }
  // Refuses the client if the connection is still half-open.
  void refuse(const Error& error);

 private:
  bool is_half_open() const { return listener_ != nullptr; }
  bool client_says(PathNote::Flag flag) const { return has_path_search() && peer_.path.has(flag); }

  // server_answer.cc
  void answer_offer(Destination destination, bool is_first);
  Candidates in_order(Candidates candidates, const Provider& provider);
  void offer_first_link(Candidates candidates);
  void connect_offered_link();
  void ask_for_other_backend(bool is_first);

  // server_handshake.cc
  void start_deadline();
  void on_hello() override;
  void on_link_rejected(char byte) override;
  void screen_client();
  void reply(const Error& link_failure);
  void accept_in_band();
  void accept_offered_link();
  void make_endpoint();
  std::shared_ptr<const ListenerState> end_half_open();
  void send_refusal(const Error& error) const;
  void give_up(const Error& cause) noexcept override;

  unsigned hellos_read_ = 0;
  bool owes_reply_ = false;
  std::chrono::steady_clock::time_point awaits_hello_since_ = std::chrono::steady_clock::now();
  Hello reply_;
  Error link_failure_;  // the latest, until the connection stops being half-open
  // These two are empty once the client has been accepted or refused.
  std::shared_ptr<const ListenerState> listener_;
  std::function<void()> on_half_open_end_;
};

}  // namespace cqpoll::detail
