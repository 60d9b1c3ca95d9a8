#include "transport/adapters/grpc/plain_socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "transport/adapters/grpc/addresses.h"
#include "transport/adapters/stream/inherited.h"

namespace cqpoll::detail {

std::shared_ptr<PlainSocket> PlainSocket::connect(std::shared_ptr<SocketWatcher> watcher,
                                                  const ResolvedAddress& address) {
  auto self = make_uninherited<PlainSocket>(std::move(watcher));
  const Lock held = self->lock();
  self->socket_ =
      UninheritedFd([&] { return ::socket(family_of(address), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (self->socket_ &&
      (::connect(self->socket_.get(), address.address(), address.size()) == 0 || errno == EINPROGRESS)) {
    self->start(self);
  } else {
    self->fail(unavailable("cannot connect", errno));
  }
  return self;
}

std::shared_ptr<PlainSocket> PlainSocket::adopt(std::shared_ptr<SocketWatcher> watcher, OpenSocket socket) {
  UninheritedFd adopted([&] { return socket.fd; });
  auto self = make_uninherited<PlainSocket>(std::move(watcher));
  const Lock held = self->lock();
  self->socket_ = std::move(adopted);
  self->bytes_read_ = std::move(socket.bytes_read);
  self->check_for_opening();
  if (self->has_opened_) self->start(self);
  return self;
}

void PlainSocket::start(const std::shared_ptr<PlainSocket>& self) {
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (absl::Status refusal = watcher_->watch(socket_.get(), self); !refusal.ok()) fail(std::move(refusal));
}

void PlainSocket::check_for_opening() {
  int error = 0;
  socklen_t size = sizeof(error);
  ::getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) {
    fail(unavailable("cannot connect", error));
    return;
  }
  local_address_ = socket_name(socket_.get());
  peer_address_ = peer_name(socket_.get());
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

void PlainSocket::close_socket() {
  if (const UninheritedFd closed = std::move(socket_)) watcher_->unwatch(closed.get());
}

}  // namespace cqpoll::detail
