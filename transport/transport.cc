#include "cqpoll/transport.h"

#include <future>

#include "runtime/poller_core.h"
#include "transport/acceptor.h"
#include "transport/control_channel.h"
#include "transport/endpoint.h"
#include "transport/transport_core.h"

namespace cqpoll {
namespace {

// Sets `opened` when the connection opens or fails to. The user's on_close hears only of one that opened.
Handlers reporting_to(const std::shared_ptr<std::promise<Error>>& opened, Handlers handlers) {
  const auto is_open = std::make_shared<bool>(false);
  handlers.on_open = [=, on_open = std::move(handlers.on_open)](Connection& connection) {
    *is_open = true;
    if (on_open) on_open(connection);
    opened->set_value({});
  };
  handlers.on_close = [=, on_close = std::move(handlers.on_close)](Connection& connection, const Error& error) {
    if (!*is_open) return opened->set_value(error);
    if (on_close) on_close(connection, error);
  };
  return handlers;
}

}  // namespace

Listener& Listener::operator=(Listener&& other) noexcept {
  Listener replaced(std::move(other));
  acceptor_.swap(replaced.acceptor_);
  return *this;
}

Listener::~Listener() {
  if (acceptor_) acceptor_->close();
}

std::string Listener::address() const { return acceptor_ ? acceptor_->address() : ""; }

Transport::Transport(const Runtime& runtime, const TransportOptions& options)
    : Transport(runtime, runtime.group().pollers(), options) {}

Transport::Transport(const Runtime& runtime, const std::vector<PollerHandle>& pollers, const TransportOptions& options)
    : core_(std::make_shared<detail::TransportCore>(runtime.background(), pollers, options)) {}

Listener Transport::listen(std::string_view address, std::function<Handlers(Connection&)> on_accept) const {
  if (!on_accept) throw Error(Errc::invalid_option, "a listener needs a handler");
  Listener listener;
  listener.acceptor_ = std::make_shared<detail::Acceptor>(core_, address, std::move(on_accept));
  listener.acceptor_->start();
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
  std::vector<detail::SocketAddress> addresses = detail::resolve(address);
  detail::Shard& shard = core_->next_shard();
  const auto endpoint =
      std::make_shared<detail::Endpoint>(core_, shard, std::string(address), std::move(handlers), nullptr);
  Connection connection = endpoint->new_handle();
  // By way of the poller, so that a stop finds the endpoint from its first moment.
  const bool posted = endpoint->post([core = core_, &shard, addresses = std::move(addresses)](detail::Endpoint& self) {
    const auto channel = std::make_shared<detail::ControlChannel>(core, shard);
    self.enlist(channel);
    const auto dial = [channel, addresses, shared = self.shared_from_this()] { channel->dial(addresses, shared); };
    if (core->background().post(dial)) self.fail(Error(Errc::stopped, "cannot connect: the runtime has stopped"));
  });
  if (!posted) throw Error(Errc::stopped, "cannot connect: the transport's pollers have stopped");
  return connection;
}

Connection Transport::connect(std::string_view address, Handlers handlers) const {
  if (detail::PollerCore::current != nullptr) {
    throw Error(Errc::would_deadlock, "connect() blocks, so a callback cannot call it; use start_connect()");
  }
  const auto opened = std::make_shared<std::promise<Error>>();
  std::future<Error> outcome = opened->get_future();
  Connection connection = start_connect(address, reporting_to(opened, std::move(handlers)));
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
