#include "transport/api/blocking_connect.h"

#include <atomic>
#include <future>

#include "transport/connection/endpoint.h"

namespace cqpoll::detail {
namespace {

// Tells the waiting thread how the attempt ended. The connection's poller sets the outcome, unless the waiting thread
// has given up first.
class ConnectOutcome {
 public:
  std::future<Error> get_future() { return promise_.get_future(); }
  bool is_pending() const { return state_.load() == State::pending; }
  bool has_opened() const { return state_.load() == State::opened; }

  // Only the first call counts. Returns whether this call was the first.
  bool set(const Error& error) {
    State pending = State::pending;
    if (!state_.compare_exchange_strong(pending, error ? State::failed : State::opened)) return false;
    promise_.set_value(error);
    return true;
  }

 private:
  enum class State : std::uint8_t { pending, opened, failed };

  std::promise<Error> promise_;
  std::atomic<State> state_{State::pending};
};

// The user's on_close and on_release are called only for a connection that has opened.
Handlers reporting_to(const std::shared_ptr<ConnectOutcome>& outcome, Handlers handlers) {
  handlers.on_open = [outcome, on_open = std::move(handlers.on_open)](Connection& connection) {
    if (outcome->is_pending() && on_open) on_open(connection);
    outcome->set({});
  };
  handlers.on_close = [outcome, on_close = std::move(handlers.on_close)](Connection& connection, const Error& error) {
    outcome->set(error);
    if (outcome->has_opened() && on_close) on_close(connection, error);
  };
  handlers.on_release = [outcome, on_release = std::move(handlers.on_release)] {
    outcome->set(Error(Errc::closed, "cannot connect: the connection's scope has closed"));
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
    const Error stuck(Errc::timed_out,
                      "cannot connect: the poller is not running its tasks; on its own thread, use start_connect()");
    if (outcome->set(stuck)) connection.abort();
  }
  if (const Error error = result.get()) throw Error(error);
  return connection;
}

}  // namespace cqpoll::detail
