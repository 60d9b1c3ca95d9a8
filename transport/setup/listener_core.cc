#include "transport/setup/listener_core.h"

#include <sys/epoll.h>

#include "runtime/log.h"
#include "runtime/poller_access.h"
#include "transport/setup/option_ranges.h"
#include "transport/setup/server_handshake.h"

namespace cqpoll::detail {
namespace {

void close_abandoned_endpoints(Shard& shard) {
  shard.for_each_owner([](LaneOwner& owner) {
    if (auto* endpoint = dynamic_cast<Endpoint*>(&owner)) endpoint->close_if_abandoned();
  });
}

}  // namespace

ListenerCore::ListenerCore(std::shared_ptr<TransportCore> core, std::optional<std::string_view> address,
                           std::function<Handlers(Connection&)> on_accept, ListenOptions options, OtherWire* other_wire)
    : core_(std::move(core)), other_wire_(other_wire), on_close_(std::exchange(options.on_close, nullptr)) {
  core_->require_running("cannot listen");
  if (!on_accept) throw Error(Errc::invalid_option, "a listener needs a handler");
  in_range("the length of a hello's data", options.data.size(), kHelloDataSizes);
  in_range("max_half_open", options.max_half_open, {1, 1 << 20});
  state_->on_accept = std::move(on_accept);
  state_->options = std::move(options);
  if (!address) return;
  SocketAddress bound;
  socket_ = listen_on(*address, state_->options.reuse_port, bound);
  address_ = bound.to_string();
}

// The observer keeps this object alive until its socket is closed.
void ListenerCore::start() {
  const std::error_code refusal = core_->background.post([self = shared_from_this()] {
    const bool has_started = unless_out_of_memory([&] {
      self->core_->stop_observers().add(self.get(), [self] { self->report_if_closed(); });
      self->watch_socket();
    });
    if (!has_started) self->state_->is_open.store(false);
    self->report_if_closed();  // a poller may have stopped before the observer was added
  });
  if (refusal) throw refusal_of(core_->background, "cannot listen");
}

void ListenerCore::adopt(OpenSocket socket) {
  const auto adopted = std::make_shared<UninheritedFd>(adopt_socket(socket.fd));
  if (!state_->is_open.load()) throw Error(Errc::closed, "cannot adopt a socket: the listener is closed");
  const std::error_code refusal =
      core_->background.post([self = shared_from_this(), adopted, bytes = std::move(socket.bytes_read)] {
        self->make_room({});
        self->start_handshake(std::move(*adopted), bytes);
      });
  if (refusal) throw refusal_of(core_->background, "cannot adopt a socket");
}

bool ListenerCore::is_open() const {
  const auto is_running = [](const auto& shard) { return shard->poller().state() == RunState::running; };
  return state_->is_open.load() && core_->background.state() == RunState::running &&
         std::ranges::any_of(core_->shards(), is_running);
}

void ListenerCore::watch_socket() try {
  if (socket_) core_->watcher().watch(socket_.get(), EPOLLIN, [self = shared_from_this()] { self->accept_next(); });
} catch (const Error& error) {
  pause_for_shortage(error);
}

void ListenerCore::accept_next() {
  if (!state_->is_open.load()) {
    report_if_closed();
    return;
  }
  // In a burst a client may be slow to send its hello, so it gets a little time before it is refused to make room.
  if (!make_room(core_->options.peer_timeout / 10)) {
    pause_accepting(std::chrono::milliseconds(5));
    return;
  }
  UninheritedFd socket([this] { return ::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (socket) {
    has_warned_of_shortage_ = false;
    start_handshake(std::move(socket), {});
  } else if (const int error = errno; error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) {
    pause_for_shortage(system_failure("cannot accept on " + address_, error));
  }
}

AcceptingHandshake::Origin ListenerCore::origin_of(std::uint64_t serial, Shard* shard) {
  return {state_, shard, [self = shared_from_this(), serial] { self->half_open_.erase(serial); }};
}

void ListenerCore::start_handshake(UninheritedFd socket, std::string bytes_read) {
  const std::uint64_t serial = ++handshakes_started_;
  AcceptingHandshake::Origin origin = origin_of(serial, &core_->next_shard());
  if (other_wire_ != nullptr)
    origin.try_other_wire = std::bind_front(&ListenerCore::start_other_handshake, shared_from_this(), origin.shard);
  const auto handshake = std::make_shared<ServerHandshake>(core_, std::move(origin));
  half_open_[serial] = handshake;
  handshake->start(std::move(socket), std::move(bytes_read));
}

bool ListenerCore::start_other_handshake(Shard* shard, UninheritedFd& socket, const std::string& bytes_read) {
  const std::uint64_t serial = ++handshakes_started_;
  const std::shared_ptr<AcceptingHandshake> handshake = other_wire_(core_, origin_of(serial, shard), bytes_read);
  if (!handshake) return false;
  half_open_[serial] = handshake;
  handshake->start(std::move(socket), bytes_read);
  return true;
}

// At max_half_open, this refuses the oldest client that has owed a hello for `least_age`. Returns false if there is
// none.
bool ListenerCore::make_room(std::chrono::nanoseconds least_age) {
  if (half_open_.size() < state_->options.max_half_open) return true;
  const auto latest = std::chrono::steady_clock::now() - least_age;
  const auto oldest = std::ranges::find_if(half_open_, [&](const auto& entry) {
    const std::shared_ptr<AcceptingHandshake> handshake = entry.second.lock();
    return !handshake || (handshake->awaits_hello() && handshake->awaits_hello_since() <= latest);
  });
  if (oldest == half_open_.end()) return false;
  if (const auto handshake = half_open_.extract(oldest).mapped().lock()) {
    handshake->refuse(Error(Errc::refused, "its hello is the slowest of more than max_half_open unfinished ones"));
  }
  return true;
}

// The socket is not watched during the pause, because it stays readable and would keep the background poller spinning.
void ListenerCore::pause_accepting(std::chrono::milliseconds length) {
  resume_timer_ = core_->timers().start(length, [weak = weak_from_this()](std::error_code stopped) {
    if (const auto self = weak.lock(); self && !stopped) self->watch_socket();
  });
  core_->watcher().unwatch(socket_.get());
}

void ListenerCore::pause_for_shortage(const Error& cause) {
  if (!has_warned_of_shortage_) log_warning(cause.what());
  has_warned_of_shortage_ = true;
  pause_accepting(std::chrono::milliseconds(100));
}

void ListenerCore::report_if_closed() {
  if (is_open()) return;
  // If only the data pollers have stopped, the port stays bound and each handshake fails. Otherwise the socket is
  // closed, so that clients are refused at once and do not wait in the kernel's queue.
  if (!state_->is_open.load() || core_->background.state() != RunState::running) {
    core_->watcher().unwatch(socket_.get());
    socket_ = {};
    resume_timer_ = {};
    core_->stop_observers().remove(this);
  }
  const std::function<void()> on_close = std::exchange(on_close_, nullptr);
  if (on_close) on_close();
}

void ListenerCore::release(const ReleaseToken& token) noexcept {
  const bool was_open = state_->is_open.exchange(false);
  // Without memory for these tasks, the listener closes with its next client, and the connections with their next tick.
  unless_out_of_memory([this] {
    core_->background.post([self = shared_from_this()] { self->report_if_closed(); });
    for (const auto& shard : core_->shards()) shard->post([shard] { close_abandoned_endpoints(*shard); });
  });

  bool is_any_callback_running = false;
  for (const auto& shard : core_->shards()) {
    if (!wait_for_callbacks(shard->poller(), token)) is_any_callback_running = true;
  }
  if (!wait_for_callbacks(core_->background, token)) is_any_callback_running = true;
  // A hook that may be running cannot be destroyed here. The hooks then go with the last connection.
  if (is_any_callback_running) return;
  leave_scope();
  if (!was_open) return;
  state_->on_accept = nullptr;
  state_->options.screen = nullptr;
  state_->options.on_foreign = nullptr;
}

}  // namespace cqpoll::detail
