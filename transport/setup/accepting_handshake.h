#pragma once

#include "transport/setup/handshake.h"

namespace cqpoll::detail {

// What a server's handshake does on any wire. The connection is half-open until the client has been accepted or
// refused. Only then does it get an endpoint.
class AcceptingHandshake : public Handshake {
 public:
  // What the handshake has of its listener while the connection is half-open.
  struct Origin {
    std::shared_ptr<const ListenerState> listener;
    Shard* shard = nullptr;  // for the connection
    // Is called once, when the connection stops being half-open.
    std::function<void()> on_half_open_end;
    // Is offered the socket of a client that speaks another protocol, ahead of ListenOptions::on_foreign. It returns
    // whether it has taken the socket. It may be empty.
    std::function<bool(UninheritedFd& socket, const std::string& bytes_read)> try_other_wire;
  };

  void start(UninheritedFd socket, std::string bytes_read) noexcept;
  // False while the client waits for this side.
  bool awaits_hello() const { return is_half_open() && !owes_reply_; }
  std::chrono::steady_clock::time_point awaits_hello_since() const { return awaits_hello_since_; }
  // Refuses the client if the connection is still half-open.
  void refuse(const Error& error);

 protected:
  AcceptingHandshake(const std::shared_ptr<TransportCore>& core, Origin origin, const ForeignWire* foreign_wire)
      : Handshake(core, *origin.shard, Lane::Role::server, foreign_wire), origin_(std::move(origin)) {}

  bool is_half_open() const { return origin_.listener != nullptr; }
  // Only while the connection is half-open.
  const ListenOptions& listen_options() const { return origin_.listener->options; }
  void screen_client();
  // The endpoint of an earlier link takes the next link too.
  void make_endpoint();
  void give_up(const Error& error) noexcept override;

  virtual void read_first_bytes() = 0;
  // The bytes that have been read, unless they have shown that the client speaks this handshake's protocol.
  virtual std::optional<std::string> foreign_bytes() const = 0;
  virtual void send_refusal(const Error& /*error*/) const {}

  bool owes_reply_ = false;
  std::chrono::steady_clock::time_point awaits_hello_since_ = std::chrono::steady_clock::now();

 private:
  void start_deadline();
  Origin end_half_open();
  bool hand_over_foreign_client(const Origin& origin);

  Origin origin_;  // empty once the client has been accepted or refused
};

}  // namespace cqpoll::detail
