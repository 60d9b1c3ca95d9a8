#include "cqpoll/transport.h"

#include "runtime/poller_access.h"
#include "transport/api/blocking_connect.h"
#include "transport/api/wait_for_closes.h"
#include "transport/backends/providers.h"
#include "transport/brpc/brpc_client_handshake.h"
#include "transport/brpc/brpc_server_handshake.h"
#include "transport/setup/client_handshake.h"
#include "transport/setup/listener_core.h"
#include "transport/setup/option_ranges.h"

namespace cqpoll {
namespace {

Connection start_handshake(const std::shared_ptr<detail::TransportCore>& core,
                           detail::ConnectingHandshake::Target target, Handlers handlers,
                           const ConnectOptions& options) {
  std::shared_ptr<detail::ConnectingHandshake> handshake;
  if (options.wire == Wire::brpc) {
    handshake = std::make_shared<detail::BrpcClientHandshake>(core, std::move(target), options);
  } else {
    handshake = std::make_shared<detail::ClientHandshake>(core, std::move(target), options);
  }
  return detail::ConnectingHandshake::connect(handshake, std::move(handlers));
}

}  // namespace

Transport::Transport(const Runtime& runtime, const TransportOptions& options)
    : Transport(runtime, runtime.group().pollers(), options) {}

Transport::Transport(const Runtime& runtime, const std::vector<PollerHandle>& pollers,
                     const TransportOptions& options) {
  const detail::LibraryCallGuard guard;
  const PollerHandle background = runtime.background();
  if (!guard || background.state() != RunState::running)
    throw detail::refusal_of(background, "cannot open a transport");
  detail::reserve_standard_descriptors();
  core_ = detail::make_guarded<detail::TransportCore>(detail::all_providers(), runtime, pollers, options);
}

Listener Transport::start(std::optional<std::string_view> address, std::function<Handlers(Connection&)> on_accept,
                          ListenOptions options) const {
  Listener listener;
  detail::OtherWire* const other_wire = options.takes_brpc ? detail::BrpcServerHandshake::make_if_brpc : nullptr;
  listener.core_ =
      std::make_shared<detail::ListenerCore>(core_, address, std::move(on_accept), std::move(options), other_wire);
  listener.core_->start();
  detail::join_current_scope(listener.core_);
  return listener;
}

Listener Transport::listen(std::string_view address, std::function<Handlers(Connection&)> on_accept,
                           ListenOptions options) const {
  return start(address, std::move(on_accept), std::move(options));
}

Listener Transport::listen(std::function<Handlers(Connection&)> on_accept, ListenOptions options) const {
  return start(std::nullopt, std::move(on_accept), std::move(options));
}

// All connections call the same handler object and not copies of it, so that they share its state, as its author would
// expect. Each connection's on_release keeps that object alive.
Listener Transport::listen(std::string_view address, MessageHandler on_message, ListenOptions options) const {
  if (!on_message) throw Error(Errc::invalid_option, "a listener needs a handler");
  const auto on_accept = [shared = std::make_shared<MessageHandler>(std::move(on_message))](Connection&) {
    Handlers handlers{.on_release = [shared] {}};
    handlers.on_message = std::ref(*shared);
    return handlers;
  };
  return start(address, on_accept, std::move(options));
}

Connection Transport::start_connect(std::string_view address, Handlers handlers, const ConnectOptions& options) const {
  const std::shared_ptr<detail::NameLookup> lookup = detail::NameLookup::start(core_->name_lookups(), address);
  core_->require_running("cannot connect");
  const bool may_wait = options.lookup_wait.count() > 0 && !PollerHandle::is_any_current();
  if (may_wait && lookup->wait_for(options.lookup_wait)) static_cast<void>(lookup->addresses());  // which may throw
  return start_handshake(core_, {std::string(address), lookup}, std::move(handlers), options);
}

Connection Transport::start_connect(OpenSocket socket, Handlers handlers, const ConnectOptions& options) const {
  UninheritedFd adopted = detail::adopt_socket(socket.fd);
  return start_handshake(core_,
                         {detail::peer_address_of(socket.fd), {}, std::move(adopted), std::move(socket.bytes_read)},
                         std::move(handlers), options);
}

Connection Transport::connect(std::string_view address, Handlers handlers, const ConnectOptions& options) const {
  ConnectOptions without_wait = options;
  without_wait.lookup_wait = {};
  const auto start = [&](Handlers wrapped) { return start_connect(address, std::move(wrapped), without_wait); };
  return detail::connect_and_wait(std::move(handlers), options, core_->options.peer_timeout, start);
}

// The socket is adopted first, so that it is closed whatever is thrown.
Connection Transport::connect(OpenSocket socket, Handlers handlers, const ConnectOptions& options) const {
  UninheritedFd adopted = detail::adopt_socket(socket.fd);
  const auto start = [&](Handlers wrapped) {
    return start_connect({adopted.release(), std::move(socket.bytes_read)}, std::move(wrapped), options);
  };
  return detail::connect_and_wait(std::move(handlers), options, core_->options.peer_timeout, start);
}

Error Transport::wait_for_closes(std::chrono::milliseconds timeout) const {
  return detail::wait_for_closes(*core_, timeout);
}

TimerHandle Transport::start_timer(std::chrono::nanoseconds delay, std::function<void(std::error_code)> handler) const {
  return core_->timers().start(delay, std::move(handler));
}

void Transport::call_after(std::chrono::nanoseconds delay, std::function<void()> action) const {
  core_->timers().start_detached(delay, [action = std::move(action)](std::error_code stopped) {
    if (!stopped) action();
  });
}

std::string_view Transport::backend() const noexcept { return core_->devices().first_backend(); }
std::string_view Transport::device() const noexcept { return core_->devices().first_device(); }
bool Transport::allows_tcp() const noexcept { return core_->devices().in_band_provider() != nullptr; }
std::chrono::milliseconds Transport::peer_timeout() const noexcept { return core_->options.peer_timeout; }
std::string Transport::explain() const { return core_->devices().explain(); }
TransportStats Transport::stats() const { return core_->stats(); }

std::vector<int> cpus_near_device(const TransportOptions& options) try {
  const detail::LibraryCallGuard guard;
  if (!guard) return {};
  detail::reserve_standard_descriptors();
  for (const detail::Provider* provider : detail::allowed_providers(detail::all_providers(), options)) {
    if (const std::optional<std::vector<int>> cpus = provider->cpus_near_device(options)) return *cpus;
  }
  return {};
} catch (const Error&) {
  return {};
}

}  // namespace cqpoll
