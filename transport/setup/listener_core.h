#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "runtime/resource.h"
#include "transport/setup/accepting_handshake.h"

namespace cqpoll::detail {

// Makes the handshake for a client that does not speak cqpoll, or returns null if its first bytes are not of this wire.
using OtherWire = std::shared_ptr<AcceptingHandshake>(const std::shared_ptr<TransportCore>& core,
                                                      AcceptingHandshake::Origin origin, std::string_view first_bytes);

// The state behind a Listener. It accepts sockets on the background poller, and starts a handshake on each.
class ListenerCore final : public Resource, public std::enable_shared_from_this<ListenerCore> {
 public:
  // Any thread may make the public calls. The first three throw Error.
  ListenerCore(std::shared_ptr<TransportCore> core, std::optional<std::string_view> address,
               std::function<Handlers(Connection&)> on_accept, ListenOptions options, OtherWire* other_wire);
  void start();
  void adopt(OpenSocket socket);
  void release(const ReleaseToken& token) noexcept override;
  const std::string& address() const { return address_; }
  bool is_open() const;

 private:
  // Only the background poller makes the private calls.
  void watch_socket();
  void accept_next();
  void start_handshake(UninheritedFd socket, std::string bytes_read);
  bool start_other_handshake(Shard* shard, UninheritedFd& socket, const std::string& bytes_read);
  AcceptingHandshake::Origin origin_of(std::uint64_t serial, Shard* shard);
  bool make_room(std::chrono::nanoseconds least_age);
  void pause_accepting(std::chrono::milliseconds length);
  void pause_for_shortage(const Error& cause);
  void report_if_closed();

  const std::shared_ptr<TransportCore> core_;
  const std::shared_ptr<ListenerState> state_ = std::make_shared<ListenerState>();
  OtherWire* const other_wire_;  // may be null
  std::string address_;

  // Once the listener has started, only the background poller uses the remaining members.
  UninheritedFd socket_;
  std::function<void()> on_close_;
  TimerHandle resume_timer_;
  bool has_warned_of_shortage_ = false;
  std::map<std::uint64_t, std::weak_ptr<AcceptingHandshake>> half_open_;  // by serial number, and so the oldest first
  std::uint64_t handshakes_started_ = 0;
};

}  // namespace cqpoll::detail
