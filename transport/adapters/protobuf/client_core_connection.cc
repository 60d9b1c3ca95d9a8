// How a channel connects, and connects again after a back-off.
#include <algorithm>
#include <new>
#include <utility>

#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::detail {

void ClientCore::connect() {
  Lock lock(mutex_);
  if (state_ == State::closed) return;
  state_ = State::connecting;
  const std::uint64_t attempt = ++attempts_;
  lock.unlock();
  // on_release owns this object on behalf of all the handlers. A scope that closes releases the handlers without
  // calling on_close, so on_release ends the attempt if on_close has not done so.
  const auto on_release = [self = shared_from_this(), attempt] { self->on_close(self->scope_closed_, attempt); };
  try {
    Connection connection = transport_.start_connect(
        address_,
        {.on_open = [this](Connection& opened) { on_open(opened); },
         .on_message = [this](Connection& from, const Message& message) { on_message(from, message); },
         .on_writable = [this](Connection&) { send_waiting(Lock(mutex_)); },
         .on_close = [this, attempt](Connection&, const Error& error) { on_close(error, attempt); },
         .on_release = on_release},
        options_.connect);
    // The handlers may have run already. If so, on_open() has stored its own handle or the attempt has ended.
    const std::lock_guard held(mutex_);
    if (state_ == State::connecting && attempt == attempts_) std::swap(connection_, connection);
  } catch (const Error& error) {
    on_close(error, attempt);
    throw;
  } catch (const std::bad_alloc&) {
    on_close(out_of_memory_, attempt);
  }
}

// The caller must keep this object alive, because a `done` that destroys the channel may run inside this call.
void ClientCore::connect_after_backoff() noexcept try {
  Lock lock(mutex_);
  if (state_ != State::idle || unsent_.empty()) return;
  state_ = State::backing_off;
  const std::uint64_t last_attempt = attempts_;
  const Clock::duration delay = next_attempt_ - Clock::now();
  lock.unlock();  // if the background poller is not running, start_timer() calls the handler, which takes the lock

  // The attempt is made even if the timer reports an error. It then fails, and so ends the waiting calls.
  TimerHandle timer = transport_.start_timer(delay, [weak = weak_from_this()](std::error_code /*error*/) {
    try {
      if (const auto self = weak.lock()) self->connect();
    } catch (const Error&) {
      return;  // connect() has already failed the waiting calls with this error
    }
  });

  // The handler may have run already, and its attempt may have failed and started a newer timer. Storing this timer
  // would then cancel the newer timer.
  lock.lock();
  if (state_ == State::backing_off && attempts_ == last_attempt) backoff_timer_ = std::move(timer);
} catch (const std::bad_alloc&) {
  Lock lock(mutex_);
  if (state_ != State::backing_off) return;
  state_ = State::idle;
  fail_calls(std::move(lock), out_of_memory_, [](const Call&) { return true; });
}

void ClientCore::on_open(const Connection& connection) {
  Lock lock(mutex_);
  if (state_ == State::closed) {
    connection.close();
    return;
  }
  state_ = State::open;
  if (!connection_) connection_ = connection;
  send_waiting(std::move(lock));
}

// Only the first report of each attempt's end counts. If the connection had opened, the calls that were sent fail, and
// the unsent calls wait for one more attempt. If the connection never opened, all calls fail.
void ClientCore::on_close(const Error& error, std::uint64_t attempt) noexcept {
  Connection ended;  // declared first, so that the handle is dropped after the lock is released
  Lock lock(mutex_);
  if (attempt != attempts_ || (state_ != State::connecting && state_ != State::open)) return;
  const bool fails_all = state_ == State::connecting;
  ended = std::move(connection_);
  // Wait a random 50 to 100% of the back-off, so that the clients of a server do not all return at once.
  next_attempt_ = Clock::now() + std::chrono::microseconds(backoff_) * (500 + random_() % 501) / 1000;
  backoff_ = std::min(2 * backoff_, options_.longest_backoff);
  state_ = State::idle;
  fail_calls(std::move(lock), error ? error : closed_,
             [fails_all](const Call& call) { return fails_all || call.was_sent; });
  connect_after_backoff();
}

// The connection has its info a moment before on_open(), until which calls are only queued.
ConnectionInfo ClientCore::info() const {
  if (generation_.is_inherited()) return {};
  const std::lock_guard lock(mutex_);
  return state_ == State::open ? connection_.info() : ConnectionInfo();
}

}  // namespace cqpoll::detail
