// How a channel connects to a replica, and connects again after a back-off.
#include <algorithm>
#include <new>
#include <utility>

#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::detail {

void ClientCore::start() try {
  for (const auto& replica : replicas_) connect(*replica);
} catch (const Error&) {
  close();
  throw;
}

// If the attempt cannot start, this reports its end and throws Error.
void ClientCore::connect(Replica& replica) {
  Lock lock(mutex_);
  if (is_closed_) return;
  replica.state = Replica::State::connecting;
  const std::uint64_t attempt = ++replica.attempts;
  lock.unlock();
  // on_release owns this object on behalf of all the handlers. A scope that closes releases the handlers without
  // calling on_close, so on_release ends the attempt if on_close has not done so.
  const auto on_release = [self = shared_from_this(), &replica, attempt] {
    self->on_close(replica, self->scope_closed_, attempt);
  };
  try {
    Connection connection = transport_.start_connect(
        replica.address,
        {.on_open = [this, &replica](Connection& opened) { on_open(replica, opened); },
         .on_message = [this, &replica](Connection& from,
                                        Message message) { on_message(replica, from, std::move(message)); },
         .on_writable = [this, &replica](Connection&) { on_writable(replica); },
         .on_close = [this, &replica, attempt](Connection&, const Error& error) { on_close(replica, error, attempt); },
         .on_release = on_release},
        options_.connect);
    // The handlers may have run already. If so, on_open() has stored its own handle or the attempt has ended.
    const std::lock_guard held(mutex_);
    if (replica.state == Replica::State::connecting && attempt == replica.attempts && !replica.outbox.connection())
      replica.outbox = Outbox(std::move(connection));
  } catch (const Error& error) {
    on_close(replica, error, attempt);
    throw;
  } catch (const std::bad_alloc&) {
    on_close(replica, out_of_memory_, attempt);
  }
}

// The caller must keep this object alive, because a `done` that destroys the channel may run inside this call.
void ClientCore::connect_after_backoff(Replica& replica) noexcept try {
  Lock lock(mutex_);
  const bool has_waiting_call =
      std::ranges::any_of(kRpcStreams, [this](RpcStream each) { return !unsent_[each].empty(); });
  // A runtime or a scope that has stopped never starts again.
  const bool is_wanted =
      reconnect_ == Reconnect::for_a_call ? has_waiting_call : replica.last_error.code() != Errc::stopped;
  if (replica.state != Replica::State::idle || !is_wanted) return;
  replica.state = Replica::State::backing_off;
  const std::uint64_t last_attempt = replica.attempts;
  const Clock::duration delay = replica.next_attempt - Clock::now();
  lock.unlock();  // if the background poller is not running, start_timer() calls the handler, which takes the lock

  // The attempt is made even if the timer reports an error. It then fails, and so ends the waiting calls.
  TimerHandle timer = transport_.start_timer(delay, [weak = weak_from_this(), &replica](std::error_code /*error*/) {
    try {
      if (const auto self = weak.lock()) self->connect(replica);
    } catch (const Error&) {
      return;  // connect() has already reported this error
    }
  });

  // The handler may have run already, and its attempt may have failed and started a newer timer. Storing this timer
  // would then cancel the newer timer.
  lock.lock();
  if (replica.state == Replica::State::backing_off && replica.attempts == last_attempt)
    replica.backoff_timer = std::move(timer);
} catch (const std::bad_alloc&) {
  Lock lock(mutex_);
  if (replica.state != Replica::State::backing_off) return;
  replica.state = Replica::State::idle;
  must_reconnect_ = true;
  if (reconnect_ == Reconnect::for_a_call)
    fail_calls(std::move(lock), out_of_memory_, [](const Call&) { return true; });
}

// On cqpoll's wire the handshake has shown that the server's poller runs. On brpc's, only an answer shows that, because
// the kernel of a frozen or draining server accepts too.
void ClientCore::on_open(Replica& replica, const Connection& connection) {
  const ConnectionInfo info = connection.info();
  const Codec& codec = Codec::of(info);
  Lock lock(mutex_);
  replica.codec = &codec;
  if (is_closed_) {
    connection.close();
    return;
  }
  if (!replica.outbox.connection()) replica.outbox = Outbox(connection);
  if (options_.connect.wire == Wire::brpc) {
    send_probe(replica);
    return;
  }
  replica.announced_methods = 0;
  replica.state = Replica::State::open;
  send_waiting(std::move(lock));
}

void ClientCore::on_writable(Replica& replica) {
  Lock lock(mutex_);
  replica.outbox.send_waiting_notices();
  send_waiting(std::move(lock));
}

// Only the first report of each attempt's end counts. The calls that were sent on the connection fail. The unsent calls
// of a single server wait for one more attempt if the connection had opened, and fail if it never did.
void ClientCore::on_close(Replica& replica, const Error& error, std::uint64_t attempt) noexcept {
  Connection ended;  // declared first, so that the handle is dropped after the lock is released
  Lock lock(mutex_);
  if (attempt != replica.attempts || (replica.state != Replica::State::connecting && !replica.has_connection())) return;
  const bool fails_all = reconnect_ == Reconnect::for_a_call && replica.state == Replica::State::connecting;
  ended = replica.outbox.take_connection();
  if (replica.state == Replica::State::draining) {
    constexpr std::chrono::milliseconds kAfterDrain{250};  // the server would only refuse an earlier attempt
    replica.backoff = std::clamp(kAfterDrain, replica.backoff, options_.longest_backoff);
  }
  // Wait a random 50 to 100% of the back-off, so that the clients of a server do not all return at once.
  replica.next_attempt = Clock::now() + std::chrono::microseconds(replica.backoff) * (500 + random_() % 501) / 1000;
  replica.backoff = std::min(2 * replica.backoff, options_.longest_backoff);
  replica.state = Replica::State::idle;
  replica.is_silent = replica.is_check_pending = replica.has_probe = replica.owes_answer = false;
  replica.silent_checks = 0;
  const Error cause = std::exchange(replica.is_frozen, false) ? replica.frozen : error ? error : replica.closed;
  replica.last_error = cause;
  try {
    const std::string latest = error ? cause.what() : replica.address + " has closed the connection";
    unavailable_ = cause.code() == Errc::stopped
                       ? cause
                       : Error(Errc::unavailable, "no replica is up; the latest event: " + latest);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it still names an earlier failure
  }
  fail_calls(std::move(lock), cause, [&](const Call& call) { return fails_all || call.replica == &replica; });
  send_waiting(Lock(mutex_));
  connect_after_backoff(replica);
}

// A connection has its info a moment before on_open(), until which calls are only queued.
ConnectionInfo ClientCore::info() const {
  if (generation_.is_inherited()) return {};
  const std::lock_guard lock(mutex_);
  const auto open = std::ranges::find_if(replicas_, &Replica::has_connection);
  return open != replicas_.end() ? (*open)->outbox.connection().info() : ConnectionInfo();
}

std::vector<std::string> ClientCore::healthy_replicas() const {
  if (generation_.is_inherited()) return {};
  const std::lock_guard lock(mutex_);
  std::vector<std::string> addresses;
  for (const auto& replica : replicas_) {
    if (replica->state == Replica::State::open && !replica->is_silent) addresses.push_back(replica->address);
  }
  return addresses;
}

}  // namespace cqpoll::detail
