#include "cqpoll/transport.h"

#include <future>

#include "runtime/poller_core.h"
#include "transport/connection/endpoint.h"
#include "transport/lane/shard.h"
#include "transport/setup/client_handshake.h"
#include "transport/setup/listener_core.h"
#include "transport/setup/transport_core.h"

namespace cqpoll {
namespace {

// How a blocking connect() learns its outcome. A scope that closes drops the handlers unheard, which also is one.
class Opening {
 public:
  ~Opening() { settle(Error(Errc::closed, "cannot connect: the connection's scope has closed")); }

  std::future<Error> outcome() { return promise_.get_future(); }
  // Returns whether this was the first word.
  bool settle(const Error& error) {
    if (std::exchange(settled_, true)) return false;
    promise_.set_value(error);
    return true;
  }

 private:
  std::promise<Error> promise_;
  bool settled_ = false;
};

// The user's on_close hears only of a connection that opened.
Handlers reporting_to(std::shared_ptr<Opening> opening, Handlers handlers) {
  handlers.on_open = [opening, on_open = std::move(handlers.on_open)](Connection& connection) {
    if (on_open) on_open(connection);
    opening->settle({});
  };
  handlers.on_close = [opening = std::move(opening), on_close = std::move(handlers.on_close)](Connection& connection,
                                                                                              const Error& error) {
    if (!opening->settle(error) && on_close) on_close(connection, error);
  };
  return handlers;
}

template <class... Target>
Connection dial(const std::shared_ptr<detail::TransportCore>& core, std::string peer_address, Handlers handlers,
                const ConnectOptions& options, Target&&... target) {
  core->require_running("cannot connect");
  detail::check_range("the length of a hello's data", options.data.size(), 0, kMaxHelloData);
  if (options.timeout)
    detail::check_range("a connect's timeout (ms)", static_cast<std::size_t>(options.timeout->count()), 1, 86'400'000);
  detail::Shard& shard = core->next_shard();
  const auto dialer = std::make_shared<detail::Dialer>(core, shard, options, std::forward<Target>(target)...);
  const auto endpoint =
      detail::make_guarded<detail::Endpoint>(core, shard, std::move(peer_address), std::move(handlers), nullptr);
  Connection connection = endpoint->new_handle();

  // By way of the poller, so that a stop finds the endpoint from its first moment.
  const bool posted = endpoint->post([core, dialer](detail::Endpoint& self) {
    self.enlist(dialer);
    if (core->background().post([dialer, shared = self.shared_from_this()] { dialer->start(shared); })) {
      self.fail(Error(Errc::stopped, "cannot connect: the runtime has stopped"));
    }
  });
  if (!posted) throw detail::PollerCore::refusal_of(shard.poller(), "cannot connect");
  detail::join_current_scope(endpoint);
  return connection;
}

Connection wait_until_open(const detail::TransportCore& core, Handlers handlers, const ConnectOptions& options,
                           const std::function<Connection(Handlers)>& start) {
  if (detail::PollerCore::current != nullptr) {
    throw Error(Errc::would_deadlock, "connect() blocks, so a callback cannot call it; use start_connect()");
  }
  auto opening = std::make_shared<Opening>();
  std::future<Error> outcome = opening->outcome();
  handlers = reporting_to(std::move(opening), std::move(handlers));
  Connection connection = start(std::move(handlers));
  const std::stop_callback on_cancel(options.cancel, [endpoint = resource_of(connection)] {
    static_cast<detail::Endpoint&>(*endpoint).post([](detail::Endpoint& self) { self.cancel_opening(); });
  });

  // The handshake has its own deadline. This one is for a poller that is stuck, or that nobody drives.
  if (outcome.wait_for(options.timeout.value_or(core.options().peer_timeout) + std::chrono::seconds(3)) !=
      std::future_status::ready) {
    connection.abort();
    throw Error(Errc::timed_out,
                "cannot connect: the poller is not running its tasks; on its own thread, use start_connect()");
  }
  if (const Error error = outcome.get()) throw Error(error);
  return connection;
}

}  // namespace

Listener& Listener::operator=(Listener&& other) noexcept {
  Listener replaced(std::move(other));
  acceptor_.swap(replaced.acceptor_);
  return *this;
}

Listener::~Listener() { close(); }

void Listener::close() const noexcept {
  if (const std::shared_ptr<detail::Acceptor> acceptor = acceptor_) acceptor->release({});
}

bool Listener::is_open() const noexcept { return acceptor_ && acceptor_->is_open(); }
std::shared_ptr<detail::Resource> resource_of(const Listener& handle) { return handle.acceptor_; }

void Listener::adopt(OpenSocket socket) const {
  if (acceptor_) return acceptor_->adopt(std::move(socket));
  detail::adopt_socket(socket.fd);
  throw Error(Errc::closed, "cannot adopt a socket: the listener is empty");
}

std::string Listener::address() const { return acceptor_ ? acceptor_->address() : ""; }

Transport::Transport(const Runtime& runtime, const TransportOptions& options)
    : Transport(runtime, runtime.group().pollers(), options) {}

Transport::Transport(const Runtime& runtime, const std::vector<PollerHandle>& pollers,
                     const TransportOptions& options) {
  const detail::LibraryCallGuard guard;
  const PollerHandle background = runtime.background();
  if (!guard || background.state() != RunState::running) {
    throw detail::PollerCore::refusal_of(background, "cannot open a transport");
  }
  core_ = detail::make_guarded<detail::TransportCore>(background, pollers, options);
}

Listener Transport::start(std::optional<std::string_view> address, std::function<Handlers(Connection&)> on_accept,
                          ListenOptions options) const {
  Listener listener;
  listener.acceptor_ = std::make_shared<detail::Acceptor>(core_, address, std::move(on_accept), std::move(options));
  listener.acceptor_->start();
  detail::join_current_scope(listener.acceptor_);
  return listener;
}

Listener Transport::listen(std::string_view address, std::function<Handlers(Connection&)> on_accept,
                           ListenOptions options) const {
  return start(address, std::move(on_accept), std::move(options));
}

Listener Transport::listen(std::function<Handlers(Connection&)> on_accept, ListenOptions options) const {
  return start(std::nullopt, std::move(on_accept), std::move(options));
}

// Shared, not copied, so that the handler's own state is one for all connections, as its author would assume.
Listener Transport::listen(std::string_view address, MessageHandler on_message, ListenOptions options) const {
  if (!on_message) throw Error(Errc::invalid_option, "a listener needs a handler");
  const auto on_accept = [shared = std::make_shared<MessageHandler>(std::move(on_message))](Connection&) {
    return Handlers{.on_message = [shared](Connection& peer, Message message) { (*shared)(peer, std::move(message)); }};
  };
  return start(address, on_accept, std::move(options));
}

Connection Transport::start_connect(std::string_view address, Handlers handlers, const ConnectOptions& options) const {
  return dial(core_, std::string(address), std::move(handlers), options, detail::resolve(address));
}

Connection Transport::start_connect(OpenSocket socket, Handlers handlers, const ConnectOptions& options) const {
  detail::UninheritedFd adopted = detail::adopt_socket(socket.fd);
  return dial(core_, detail::peer_address_of(socket.fd), std::move(handlers), options, std::move(adopted),
              std::move(socket.bytes_read));
}

Connection Transport::connect(std::string_view address, Handlers handlers, const ConnectOptions& options) const {
  return wait_until_open(*core_, std::move(handlers), options,
                         [&](Handlers wrapped) { return start_connect(address, std::move(wrapped), options); });
}

Connection Transport::connect(OpenSocket socket, Handlers handlers, const ConnectOptions& options) const {
  detail::UninheritedFd adopted = detail::adopt_socket(socket.fd);
  return wait_until_open(*core_, std::move(handlers), options, [&](Handlers wrapped) {
    return start_connect({adopted.release(), std::move(socket.bytes_read)}, std::move(wrapped), options);
  });
}

Memory Transport::register_memory(std::span<std::byte> bytes, std::function<void()> on_release) const {
  const detail::LibraryCallGuard guard;
  core_->require_running("cannot register memory");
  Memory memory;
  memory.lease_ = std::make_shared<detail::MemoryLease>(detail::make_guarded<detail::RegisteredMemory>(
      core_->devices().devices(), bytes, std::nullopt, core_->background(), std::move(on_release)));
  detail::join_current_scope(memory.lease_);
  return memory;
}

Exposure Transport::expose(std::span<std::byte> bytes, Access access) const {
  const detail::LibraryCallGuard guard;
  core_->require_running("cannot expose memory");
  detail::check_range("access", static_cast<std::size_t>(access), 1, 3);
  Exposure exposure;
  exposure.core_ =
      std::make_shared<detail::ExposureCore>(core_->exposures(), core_->devices().devices(), bytes, access);
  core_->exposures()->add(exposure.core_);
  detail::join_current_scope(exposure.core_);
  return exposure;
}

void Transport::call_after(std::chrono::nanoseconds delay, std::function<void()> action) const {
  core_->call_after(delay, std::move(action));
}

std::string_view Transport::backend() const noexcept { return detail::name_of(core_->first_backend()); }
std::string_view Transport::device() const noexcept { return core_->first_device(); }
std::string Transport::explain() const { return core_->devices().explain(); }
TransportStats Transport::stats() const { return core_->stats(); }

}  // namespace cqpoll
