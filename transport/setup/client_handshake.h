#pragma once

#include "transport/setup/connecting_handshake.h"
#include "transport/setup/path_search.h"

namespace cqpoll::detail {

// A connection over one given pair of paths, which leaves the history alone.
struct PathTrial {
  Candidate own;
  std::uint8_t peer_path = 0;  // counts the server's paths that agree with `own`
  bool is_large = false;       // the probe's packets are as long as they may be, if the server can do that
  // Is called on the background poller, with the server's hello.
  std::function<void(const Hello& reply, const std::string& own_end)> on_reply;
};

// The client's side of cqpoll's own handshake.
class ClientHandshake final : public ConnectingHandshake {
 public:
  ClientHandshake(const std::shared_ptr<TransportCore>& core, Target target, const ConnectOptions& options,
                  std::shared_ptr<const PathTrial> trial = nullptr);

  void on_opened() noexcept override;
  void on_probe_failure(const Error& cause) noexcept override;

 private:
  void on_connected() override;
  void on_dialed_again(UninheritedFd socket, const Error& error) override;
  void make_hello();
  void offer_next_link();
  void send_hello();
  void on_hello() override;
  void on_no_link();
  void probe_offered_link();
  void on_link_connected(const Error& error);
  void note_failure(PathFailure failure, const Error& reason);
  void try_another_link(PathFailure failure, const Error& cause);

  std::shared_ptr<const PathTrial> trial_;
  std::unique_ptr<PathSearch> search_;  // until the connection has a link that works
  bool server_awaits_probe_ = false;    // so the next hello has to be announced
  Hello hello_;                         // the latest that was made; only the first carries the user's data
};

}  // namespace cqpoll::detail
