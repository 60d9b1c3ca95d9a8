#include "transport/api/blocking_connect.h"

#include <future>

#include "transport/connection/endpoint.h"

namespace cqpoll::detail {
namespace {

// Tells the waiting thread how the attempt ended. Only the connection's poller calls settle().
class ConnectOutcome {
 public:
  std::future<Error> get_future() { return promise_.get_future(); }
  bool has_opened() const { return state_ == State::opened; }

  // Only the first call counts.
  void settle(const Error& error) {
    if (state_ != State::pending) return;
    state_ = error ? State::failed : State::opened;
    promise_.set_value(error);
  }

 private:
  enum class State : std::uint8_t { pending, opened, failed };

  std::promise<Error> promise_;
  State state_ = State::pending;
};

// The user's on_close and on_release are called only for a connection that has opened.
Handlers reporting_to(const std::shared_ptr<ConnectOutcome>& outcome, Handlers handlers) {
  handlers.on_open = [outcome, on_open = std::move(handlers.on_open)](Connection& connection) {
    if (on_open) on_open(connection);
    outcome->settle({});
  };
  handlers.on_close = [outcome, on_close = std::move(handlers.on_close)](Connection& connection, const Error& error) {
    outcome->settle(error);
    if (outcome->has_opened() && on_close) on_close(connection, error);
  };
  handlers.on_release = [outcome, on_release = std::move(handlers.on_release)] {
    outcome->settle(Error(Errc::closed, "cannot connect: the connection's scope has closed"));
    if (outcome->has_opened() && on_release) on_release();
  };
  return handlers;
}

void cancel_opening(Endpoint& endpoint) {
  if (endpoint.record().has_opened()) return;
  endpoint.fail(Error(Errc::cancelled, "the connection to " + endpoint.record().peer_address() + " was cancelled"));
}

}  // namespace

Connection connect_and_wait(Handlers handlers, const ConnectOptions& options, std::chrono::milliseconds peer_timeout,
                            const std::function<Connection(Handlers)>& start_connect) {
  if (PollerHandle::is_any_current()) {
    throw Error(Errc::would_deadlock, "connect() blocks, so a callback cannot call it; use start_connect()");
  }
  const auto outcome = std::make_shared<ConnectOutcome>();
  std::future<Error> result = outcome->get_future();
  Connection connection = start_connect(reporting_to(outcome, std::move(handlers)));
  const std::stop_callback on_cancel(
      options.cancel, [endpoint = resource_of(connection)] { static_cast<Endpoint&>(*endpoint).post(cancel_opening); });

  // The handshake has its own deadline. This later deadline is for a poller that is stuck, or that nobody drives.
  if (result.wait_for(options.timeout.value_or(peer_timeout) + std::chrono::seconds(3)) != std::future_status::ready) {
    connection.abort();
    throw Error(Errc::timed_out,
                "cannot connect: the poller is not running its tasks; on its own thread, use start_connect()");
  }
  if (const Error error = result.get()) throw Error(error);
  return connection;
}

}  // namespace cqpoll::detail
