#include "transport/acceptor.h"

#include <sys/epoll.h>

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "transport/control_channel.h"
#include "transport/shard.h"
#include "transport/transport_core.h"

namespace cqpoll::detail {

Acceptor::Acceptor(std::shared_ptr<TransportCore> core, std::string_view address,
                   std::function<Handlers(Connection&)> on_accept)
    : core_(std::move(core)), on_accept_(std::move(on_accept)) {
  core_->require_running("cannot listen");
  SocketAddress bound;
  socket_ = listen_on(address, bound);
  address_ = bound.to_string();
}

void Acceptor::start() {
  if (core_->background().post([self = shared_from_this()] { self->watch(); })) {
    throw PollerCore::refusal_of(core_->background(), "cannot listen");
  }
}

bool Acceptor::is_open() const { return listener_alive_.load() && core_->background().state() == RunState::running; }

void Acceptor::watch() {
  // When the reactor drops this, at its stop, callers are refused at once instead of left waiting in the backlog.
  const auto stop_listening = [self = shared_from_this()](Acceptor*) {
    if (self->core_->background().state() != RunState::running) self->socket_ = {};
  };
  try {
    const std::shared_ptr<Acceptor> watched(this, stop_listening);
    if (socket_) core_->reactor().watch(socket_.get(), EPOLLIN, [watched] { watched->accept_next(); });
  } catch (const Error& error) {
    pause(error);
  }
}

void Acceptor::accept_next() {
  SocketAddress peer;
  UninheritedFd socket([&] { return ::accept4(socket_.get(), peer.get(), &peer.size, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (socket) {
    warned_ = false;
    const auto channel = std::make_shared<ControlChannel>(core_, core_->next_shard());
    channel->answer(std::move(socket), peer.to_string(), shared_from_this());
  } else if (const int error = errno; error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
    pause(system_failure("cannot accept on " + address_, error));
  }
}

// The socket stays readable while the shortage lasts, and would keep the background poller spinning.
void Acceptor::pause(const Error& cause) {
  if (!std::exchange(warned_, true)) log_warning(cause.what());
  core_->reactor().unwatch(socket_.get());
  core_->reactor().call_after(std::chrono::milliseconds(100), [self = shared_from_this()] { self->watch(); });
}

void Acceptor::release(const Hold& hold) noexcept {
  const bool is_first = listener_alive_.exchange(false);
  core_->background().post([self = shared_from_this()] {
    self->core_->reactor().unwatch(self->socket_.get());
    self->socket_ = {};
  });
  for (const auto& shard : core_->shards()) shard->poller().post([shard] { shard->close_abandoned_endpoints(); });

  bool quiet = true;
  for (const auto& shard : core_->shards()) quiet = PollerCore::wait_or_hold(shard->poller(), hold) && quiet;
  core_->background().synchronize();
  if (quiet) leave_scope();
  if (quiet && is_first) on_accept_ = nullptr;  // otherwise it may be running, and goes with the last connection
}

}  // namespace cqpoll::detail
