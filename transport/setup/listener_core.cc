#include "transport/setup/listener_core.h"

#include <sys/epoll.h>

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "transport/lane/shard.h"
#include "transport/setup/server_handshake.h"
#include "transport/setup/transport_core.h"

namespace cqpoll::detail {

Acceptor::Acceptor(std::shared_ptr<TransportCore> core, std::optional<std::string_view> address,
                   std::function<Handlers(Connection&)> on_accept, ListenOptions options)
    : core_(std::move(core)), on_accept_(std::move(on_accept)), options_(std::move(options)) {
  core_->require_running("cannot listen");
  if (!on_accept_) throw Error(Errc::invalid_option, "a listener needs a handler");
  check_range("the length of a hello's data", options_.data.size(), 0, kMaxHelloData);
  check_range("max_half_open", options_.max_half_open, 1, 1 << 20);
  if (!address) return;
  SocketAddress bound;
  socket_ = listen_on(*address, bound);
  address_ = bound.to_string();
}

void Acceptor::adopt(OpenSocket socket) {
  const auto adopted = std::make_shared<UninheritedFd>(adopt_socket(socket.fd));
  const auto begin = [self = shared_from_this(), adopted, bytes = std::move(socket.bytes_read)] {
    self->make_room({});
    self->answer(std::move(*adopted), bytes);
  };
  if (!listener_alive_.load()) throw Error(Errc::closed, "cannot adopt a socket: the listener is closed");
  if (core_->background().post(begin)) throw PollerCore::refusal_of(core_->background(), "cannot adopt a socket");
}

std::optional<std::string> Acceptor::screen(const std::string& address, std::string_view data) const {
  if (!listener_alive_.load()) return "the listener is closed";
  return options_.screen ? options_.screen(address, data) : std::nullopt;
}

void Acceptor::start() {
  if (core_->background().post([self = shared_from_this()] { self->watch(); })) {
    throw PollerCore::refusal_of(core_->background(), "cannot listen");
  }
}

bool Acceptor::is_open() const {
  const auto is_running = [](const auto& shard) { return shard->poller().state() == RunState::running; };
  return listener_alive_.load() && core_->background().state() == RunState::running &&
         std::ranges::any_of(core_->shards(), is_running);
}

void Acceptor::watch() {
  // When the reactor drops this, at its stop, callers are refused at once instead of left waiting in the backlog.
  const auto stop_listening = [self = shared_from_this()](Acceptor*) {
    if (self->core_->background().state() != RunState::running) self->socket_ = {};
  };
  try {
    const std::shared_ptr<Acceptor> watched(this, stop_listening);
    if (socket_) core_->reactor().watch(socket_.get(), EPOLLIN, [watched] { watched->accept_next(); });
  } catch (const Error& error) {
    pause_for_shortage(error);
  }
}

void Acceptor::accept_next() {
  // A caller in a burst may be slow to speak, so it is given a little time before it has to make way.
  if (!make_room(core_->options().peer_timeout / 10)) return pause(std::chrono::milliseconds(5));
  UninheritedFd socket([this] { return ::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (socket) {
    warned_ = false;
    answer(std::move(socket), {});
  } else if (const int error = errno; error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
    pause_for_shortage(system_failure("cannot accept on " + address_, error));
  }
}

void Acceptor::answer(UninheritedFd socket, std::string bytes_read) {
  const auto answerer = std::make_shared<Answerer>(core_, shared_from_this(), ++tickets_);
  half_open_[tickets_] = {answerer, std::chrono::steady_clock::now()};
  answerer->start(std::move(socket), std::move(bytes_read));
}

bool Acceptor::make_room(std::chrono::nanoseconds least_age) {
  if (half_open_.size() < options_.max_half_open) return true;
  if (std::chrono::steady_clock::now() - half_open_.begin()->second.since < least_age) return false;
  if (const auto slowest = half_open_.extract(half_open_.begin()).mapped().answerer.lock()) {
    slowest->turn_away(Error(Errc::refused, "its hello is the slowest of more than max_half_open unfinished ones"));
  }
  return true;
}

// The socket stays readable meanwhile, and would keep the background poller spinning.
void Acceptor::pause(std::chrono::milliseconds length) {
  core_->reactor().unwatch(socket_.get());
  core_->reactor().call_after(length, [self = shared_from_this()] { self->watch(); });
}

void Acceptor::pause_for_shortage(const Error& cause) {
  if (!std::exchange(warned_, true)) log_warning(cause.what());
  pause(std::chrono::milliseconds(100));
}

void Acceptor::release(const ReleaseToken& hold) noexcept {
  const bool is_first = listener_alive_.exchange(false);
  core_->background().post([self = shared_from_this()] {
    self->core_->reactor().unwatch(self->socket_.get());
    self->socket_ = {};
  });
  for (const auto& shard : core_->shards()) shard->poller().post([shard] { shard->close_abandoned_endpoints(); });

  bool quiet = true;
  for (const auto& shard : core_->shards()) quiet = PollerCore::wait_or_hold(shard->poller(), hold) && quiet;
  quiet = PollerCore::wait_or_hold(core_->background(), hold) && quiet;
  if (quiet) leave_scope();
  if (!quiet || !is_first) return;  // the hooks may be running, and go with the last connection
  on_accept_ = nullptr;
  options_.screen = nullptr;
  options_.on_foreign = nullptr;
}

}  // namespace cqpoll::detail
