#include "transport/adapters/grpc/plain_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "transport/adapters/grpc/addresses.h"
#include "transport/adapters/stream/inherited.h"

namespace cqpoll::detail {

PlainSocket::PlainSocket(std::shared_ptr<SocketWatcher> watcher, OpenSocket socket)
    : watcher_(std::move(watcher)), socket_(std::move(socket)) {}

std::shared_ptr<PlainSocket> PlainSocket::connect(std::shared_ptr<SocketWatcher> watcher,
                                                  const ResolvedAddress& address) {
  auto self = make_uninherited<PlainSocket>(std::move(watcher), OpenSocket());
  const Lock held = self->lock();
  const int fd = self->socket_.fd = ::socket(family_of(address), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd >= 0 && (::connect(fd, address.address(), address.size()) == 0 || errno == EINPROGRESS)) {
    self->start(self);
  } else {
    self->fail(unavailable("cannot connect", errno));
  }
  return self;
}

std::shared_ptr<PlainSocket> PlainSocket::adopt(std::shared_ptr<SocketWatcher> watcher, OpenSocket socket) {
  auto self = make_uninherited<PlainSocket>(std::move(watcher), std::move(socket));
  const Lock held = self->lock();
  self->check_for_opening();
  if (self->has_opened_) self->start(self);
  return self;
}

void PlainSocket::start(const std::shared_ptr<PlainSocket>& self) {
  const int on = 1;
  ::setsockopt(socket_.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (absl::Status refusal = watcher_->watch(socket_.fd, self); !refusal.ok()) fail(std::move(refusal));
}

void PlainSocket::check_for_opening() {
  int error = 0;
  socklen_t size = sizeof(error);
  ::getsockopt(socket_.fd, SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) {
    fail(unavailable("cannot connect", error));
    return;
  }
  local_address_ = socket_name(socket_.fd);
  peer_address_ = peer_name(socket_.fd);
  has_opened_ = is_ip(peer_address_);
}

void PlainSocket::on_ready() {
  Lock held = lock();
  if (!has_opened_ && !has_ended()) check_for_opening();
  notify_change(std::move(held));
}

void PlainSocket::on_watcher_stop() {
  Lock held = lock();
  fail(unavailable("the runtime has stopped"));
  notify_change(std::move(held));
}

void PlainSocket::close(Lock lock) {
  fail(unavailable("the socket is closed"));
  notify_change(std::move(lock));
}

void PlainSocket::fail(absl::Status failure) {
  failure_.Update(std::move(failure));  // which keeps the first cause
  close_socket();
}

// The shutdown tells the peer even if a forked child has a copy of the descriptor.
void PlainSocket::close_socket() {
  const int fd = std::exchange(socket_.fd, -1);
  if (fd < 0) return;
  watcher_->unwatch(fd);
  ::shutdown(fd, SHUT_WR);
  ::close(fd);
}

}  // namespace cqpoll::detail
