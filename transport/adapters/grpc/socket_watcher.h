#pragma once

#include <absl/functional/any_invocable.h>

#include <memory>
#include <mutex>
#include <unordered_map>

#include "cqpoll/process.h"
#include "cqpoll/transport.h"
#include "transport/adapters/grpc/grpc_types.h"

namespace cqpoll::detail {

// Tells sockets when they may have become readable or writable. It tells them on gRPC's thread pool, which thereby does
// all their reading and parsing. Any thread may call.
class SocketWatcher final : public Source {
 public:
  class Client {
   public:
    // Calls may be spurious, and may overlap.
    virtual void on_ready() = 0;
    virtual void on_watcher_stop() = 0;

   protected:
    ~Client() = default;
  };

  // Throws Error.
  explicit SocketWatcher(std::shared_ptr<EventEngine> pool);

  // The watch is edge-triggered, so the client must read or write until it gets EAGAIN before it waits.
  absl::Status watch(int socket, std::weak_ptr<Client> client);
  // Call this before you close the socket.
  void unwatch(int socket);

 private:
  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return epoll_.get(); }
  void consume_events() noexcept override { has_events_ = true; }
  void on_stop() noexcept override;

  void tell(std::weak_ptr<Client> client, void (Client::*news)());

  const std::shared_ptr<EventEngine> pool_;
  const UninheritedFd epoll_;
  bool has_events_ = false;  // only the poller uses this

  std::mutex mutex_;  // guards the members below
  std::unordered_map<int, std::weak_ptr<Client>> clients_;
  bool has_stopped_ = false;
};

// A SocketWatcher on a poller of its own, so that its system calls delay no connection of the transport. The poller
// sleeps whenever it is idle, and stops when the transport's runtime does.
class SocketWatcherThread {
 public:
  // Throws Error.
  SocketWatcherThread(const Transport& transport, std::shared_ptr<EventEngine> pool);

  const std::shared_ptr<SocketWatcher>& watcher() const { return watcher_; }

 private:
  const std::shared_ptr<SocketWatcher> watcher_;
  const PollerGroup group_;
  const Registration registration_;
  const TimerHandle stop_notice_;
};

}  // namespace cqpoll::detail
