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
  bool awaits_hello() const { return state_ == State::awaiting_first_hello || state_ == State::awaiting_second_hello; }
  // Refuses the client if the connection is still half-open.
  void refuse(const Error& error);

 private:
  enum class State : std::uint8_t { awaiting_first_hello, answering, awaiting_second_hello, decided };

  void start_deadline();
  void on_hello() override;
  void screen_client();
  void make_link_or_ask_for_other(bool may_ask);
  void reply(const Error& link_failure);
  void accept_in_band();
  void accept_offered_link();
  void make_endpoint();
  std::shared_ptr<const ListenerState> end_half_open();
  void give_up(const Error& error) noexcept override;

  State state_ = State::awaiting_first_hello;
  Hello reply_;
  // These two are empty once the client has been accepted or refused.
  std::shared_ptr<const ListenerState> listener_;
  std::function<void()> on_half_open_end_;
  std::string screened_data_;  // from the first hello; a second hello cannot replace what was screened
};

}  // namespace cqpoll::detail
