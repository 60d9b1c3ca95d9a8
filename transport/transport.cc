#include "cqpoll/transport.h"

#include <future>

#include "runtime/poller_core.h"
#include "transport/acceptor.h"
#include "transport/control_channel.h"
#include "transport/endpoint.h"
#include "transport/shard.h"
#include "transport/transport_core.h"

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

std::string Listener::address() const { return acceptor_ ? acceptor_->address() : ""; }

Transport::Transport(const Runtime& runtime, const TransportOptions& options)
    : Transport(runtime, runtime.group().pollers(), options) {}

Transport::Transport(const Runtime& runtime, const std::vector<PollerHandle>& pollers,
                     const TransportOptions& options) {
  const detail::Permit permit;
  const PollerHandle background = runtime.background();
  if (!permit || background.state() != RunState::running) {
    throw detail::PollerCore::refusal_of(background, "cannot open a transport");
  }
  core_ = detail::make_guarded<detail::TransportCore>(background, pollers, options);
}

Listener Transport::listen(std::string_view address, std::function<Handlers(Connection&)> on_accept) const {
  if (!on_accept) throw Error(Errc::invalid_option, "a listener needs a handler");
  Listener listener;
  listener.acceptor_ = std::make_shared<detail::Acceptor>(core_, address, std::move(on_accept));
  listener.acceptor_->start();
  detail::join_current_scope(listener.acceptor_);
  return listener;
}

// Shared, not copied, so that the handler's own state is one for all connections, as its author would assume.
Listener Transport::listen(std::string_view address, MessageHandler on_message) const {
  if (!on_message) throw Error(Errc::invalid_option, "a listener needs a handler");
  return listen(address, [shared = std::make_shared<MessageHandler>(std::move(on_message))](Connection&) {
    return Handlers{.on_message = [shared](Connection& peer, Message message) { (*shared)(peer, std::move(message)); }};
  });
}

Connection Transport::start_connect(std::string_view address, Handlers handlers) const {
  core_->require_running("cannot connect");
  std::vector<detail::SocketAddress> addresses = detail::resolve(address);
  detail::Shard& shard = core_->next_shard();
  const auto endpoint =
      detail::make_guarded<detail::Endpoint>(core_, shard, std::string(address), std::move(handlers), nullptr);
  Connection connection = endpoint->new_handle();
  // By way of the poller, so that a stop finds the endpoint from its first moment.
  const bool posted = endpoint->post([core = core_, &shard, addresses = std::move(addresses)](detail::Endpoint& self) {
    const auto channel = std::make_shared<detail::ControlChannel>(core, shard);
    self.enlist(channel);
    const auto dial = [channel, addresses, shared = self.shared_from_this()] { channel->dial(addresses, shared); };
    if (core->background().post(dial)) self.fail(Error(Errc::stopped, "cannot connect: the runtime has stopped"));
  });
  if (!posted) throw detail::PollerCore::refusal_of(shard.poller(), "cannot connect");
  detail::join_current_scope(endpoint);
  return connection;
}

Connection Transport::connect(std::string_view address, Handlers handlers) const {
  if (detail::PollerCore::current != nullptr) {
    throw Error(Errc::would_deadlock, "connect() blocks, so a callback cannot call it; use start_connect()");
  }
  auto opening = std::make_shared<Opening>();
  std::future<Error> outcome = opening->outcome();
  handlers = reporting_to(std::move(opening), std::move(handlers));
  Connection connection = start_connect(address, std::move(handlers));
  // The handshake has its own deadline. This one is for a poller that is stuck, or that nobody drives.
  if (outcome.wait_for(core_->options().peer_timeout + std::chrono::seconds(3)) != std::future_status::ready) {
    connection.abort();
    throw Error(Errc::timed_out,
                "cannot connect: the poller is not running its tasks; on its own thread, use start_connect()");
  }
  if (const Error error = outcome.get()) throw Error(error);
  return connection;
}

std::string_view Transport::backend() const noexcept { return detail::name_of(core_->device().backend()); }

std::string_view Transport::device() const noexcept { return core_->device().name(); }

}  // namespace cqpoll
