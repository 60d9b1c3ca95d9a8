#pragma once

#include <memory>
#include <string>
#include <utility>

#include "cqpoll/process.h"
#include "cqpoll/transport.h"
#include "transport/adapters/grpc/grpc_types.h"
#include "transport/adapters/grpc/socket_watcher.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

// A TCP socket to a peer that talks plain gRPC. gRPC's own engine cannot serve it: that engine has no public way to
// take a socket from which bytes have been read, and it dials only while gRPC's Connect() call is running.
//
// Any thread may call, with the monitor's lock unless a comment says otherwise. The observer is called on gRPC's pool.
class PlainSocket final : public Monitor, public SocketWatcher::Client {
 public:
  // These two need no lock. Any failure ends the socket, and is reported by failure().
  static std::shared_ptr<PlainSocket> connect(std::shared_ptr<SocketWatcher> watcher, const ResolvedAddress& address);
  static std::shared_ptr<PlainSocket> adopt(std::shared_ptr<SocketWatcher> watcher, OpenSocket socket);

  explicit PlainSocket(std::shared_ptr<SocketWatcher> watcher) : watcher_(std::move(watcher)) {}
  ~PlainSocket() override { close_socket(); }

  // Stays true after the socket has ended. The two addresses are known from then on.
  bool has_opened() const { return has_opened_; }
  const ResolvedAddress& local_address() const { return local_address_; }
  const ResolvedAddress& peer_address() const { return peer_address_; }
  bool has_ended() const { return !failure_.ok(); }
  const absl::Status& failure() const { return failure_; }

  // For calls that do not block. It is -1 once the socket has ended.
  int descriptor() const { return socket_.get(); }
  // The start of the stream, which the listener has read from the socket. Later calls return nothing.
  std::string take_bytes_read() { return std::exchange(bytes_read_, {}); }

  void close(Lock lock) override;

 private:
  // These two take the lock themselves.
  void on_ready() override;
  void on_watcher_stop() override;

  void start(const std::shared_ptr<PlainSocket>& self);
  void check_for_opening();
  void fail(absl::Status failure);
  void close_socket();

  const std::shared_ptr<SocketWatcher> watcher_;
  UninheritedFd socket_;
  std::string bytes_read_;
  ResolvedAddress local_address_;
  ResolvedAddress peer_address_;
  absl::Status failure_;
  bool has_opened_ = false;
};

}  // namespace cqpoll::detail
