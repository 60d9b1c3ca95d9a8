#include "transport/adapters/grpc/socket_watcher.h"

#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <span>
#include <utility>

#include "cqpoll/scope.h"

namespace cqpoll::detail {

SocketWatcher::SocketWatcher(std::shared_ptr<EventEngine> pool)
    : pool_(std::move(pool)), epoll_([] { return ::epoll_create1(EPOLL_CLOEXEC); }) {
  if (epoll_) return;
  const std::error_code code(errno, std::system_category());
  throw Error(code, "cannot make an epoll set for plain gRPC sockets: " + code.message());
}

absl::Status SocketWatcher::watch(int socket, std::weak_ptr<Client> client) {
  const std::lock_guard lock(mutex_);
  if (has_stopped_) return unavailable("the runtime has stopped");
  epoll_event event{EPOLLIN | EPOLLOUT | EPOLLET, {}};
  event.data.fd = socket;
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0) return unavailable("cannot watch a socket", errno);
  clients_[socket] = std::move(client);
  return absl::OkStatus();
}

// Closing the socket would not take it out of the set while a child that is being spawned has a copy of it.
void SocketWatcher::unwatch(int socket) {
  const std::lock_guard lock(mutex_);
  if (clients_.erase(socket) != 0) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
}

// Events beyond one batch keep the descriptor readable, so the poller comes back for them in place of sleeping.
std::size_t SocketWatcher::drain(std::size_t /*budget*/) noexcept {
  if (!std::exchange(has_events_, false)) return 0;
  std::array<epoll_event, 64> events{};
  const auto count = static_cast<std::size_t>(std::max(::epoll_wait(epoll_.get(), events.data(), events.size(), 0), 0));
  const std::lock_guard lock(mutex_);
  for (const epoll_event& event : std::span(events).first(count)) {
    if (const auto found = clients_.find(event.data.fd); found != clients_.end()) {
      tell(found->second, &Client::on_ready);
    }
  }
  return count;
}

void SocketWatcher::on_stop() noexcept {
  const std::lock_guard lock(mutex_);
  has_stopped_ = true;
  for (const auto& entry : clients_) tell(entry.second, &Client::on_watcher_stop);
}

void SocketWatcher::tell(std::weak_ptr<Client> client, void (Client::*news)()) {
  pool_->Run([client = std::move(client), news] {
    if (const std::shared_ptr<Client> alive = client.lock()) (alive.get()->*news)();
  });
}

// The registration stays out of the caller's scope, whose close would leave the sockets unwatched and their reads
// waiting. The timer never expires; it is there because a timer is told when its runtime stops.
SocketWatcherThread::SocketWatcherThread(const Transport& transport, std::shared_ptr<EventEngine> pool)
    : watcher_(std::make_shared<SocketWatcher>(std::move(pool))),
      group_({.tag = "grpc", .spin_for = {}, .pin = false}),
      registration_(ResourceScope(nullptr).run([this] { return group_.pollers().front().add(watcher_); })),
      stop_notice_(transport.start_timer(std::chrono::nanoseconds::max(),
                                         [poller = group_.pollers().front()](std::error_code stopped) {
                                           if (stopped) poller.request_stop();
                                         })) {}

}  // namespace cqpoll::detail
