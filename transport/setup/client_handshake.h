#pragma once

#include "transport/setup/dialer.h"
#include "transport/setup/handshake.h"
#include "transport/setup/name_lookup.h"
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

class ClientHandshake final : public Handshake {
 public:
  // Where the server is: the addresses that a look-up will find, or a socket that is connected already.
  struct Target {
    std::string peer_address;
    std::shared_ptr<NameLookup> lookup;
    UninheritedFd socket;
    std::string bytes_read;  // from that socket
    std::shared_ptr<const PathTrial> trial{};
  };

  // Any thread. Makes an endpoint and starts its handshake. Throws Error for bad options or a stopped poller.
  static Connection connect(const std::shared_ptr<TransportCore>& core, Target target, Handlers handlers,
                            const ConnectOptions& options);

  ClientHandshake(std::shared_ptr<TransportCore> core, Shard& shard, Target target, const ConnectOptions& options);

  void hang_up() noexcept override;
  void on_opened() noexcept override;
  void on_probe_failure(const Error& cause) noexcept override;
  bool is_looking_up_name() const noexcept override { return is_looking_up_name_.load(); }

 private:
  std::weak_ptr<ClientHandshake> weak_self() { return std::static_pointer_cast<ClientHandshake>(share()); }
  void start(const std::shared_ptr<Endpoint>& endpoint) noexcept;
  void on_lookup_end();
  void dial();
  void on_dialed(UninheritedFd socket, const Error& error);
  void begin_search();
  void make_hello();
  void offer_next_link();
  void send_hello();
  void on_hello() override;
  void on_no_link();
  void probe_offered_link();
  void on_link_connected(const Error& error);
  void note_failure(PathFailure failure, const Error& reason);
  void try_another_link(PathFailure failure, const Error& cause);

  const std::chrono::milliseconds timeout_;
  std::shared_ptr<NameLookup> lookup_;
  std::atomic<bool> is_looking_up_name_;
  std::shared_ptr<Dialer> dialer_;  // until a server has answered
  std::shared_ptr<const PathTrial> trial_;
  std::unique_ptr<PathSearch> search_;  // until the connection has a link that works
  bool server_awaits_probe_ = false;    // so the next hello has to be announced
  Hello hello_;                         // the latest that was made; only the first carries the user's data
};

}  // namespace cqpoll::detail
