// How a channel connects, and connects again after a back-off.
#include <algorithm>
#include <utility>

#include "transport/adapters/protobuf/client_core.h"

namespace cqpoll::detail {

void ClientCore::connect() {
  Lock lock(mutex_);
  if (state_ == State::closed) return;
  state_ = State::connecting;
  const std::uint64_t attempt = ++attempts_;
  lock.unlock();
  // A scope that closes destroys the handlers without calling on_close, and the calls must fail then too.
  const std::shared_ptr<ClientCore> guard(this, [self = shared_from_this(), attempt](ClientCore*) {
    self->on_close(Error(Errc::stopped, "the channel's scope has closed"), attempt);
  });
  try {
    Connection connection = transport_.start_connect(
        address_,
        {.on_open = [this](Connection& opened) { on_open(opened); },
         .on_message = [this](Connection& from, const Message& message) { on_message(from, message); },
         .on_writable = [this](Connection&) { send_waiting(Lock(mutex_)); },
         .on_close = [guard, attempt](Connection&, const Error& error) { guard->on_close(error, attempt); }},
        options_.connect);
    // The handlers may have run already. If so, on_open() has stored its own handle or the attempt has ended.
    const std::lock_guard held(mutex_);
    if (state_ == State::connecting && attempt == attempts_) std::swap(connection_, connection);
  } catch (const Error& error) {
    on_close(error, attempt);
    throw;
  }
}

// The attempt starts when the timer's action is destroyed. A runtime that stops destroys its timers, so the attempt is
// made even then, and fails the waiting calls.
void ClientCore::connect_after_backoff() {
  Lock lock(mutex_);
  if (state_ != State::idle || unsent_.empty()) return;
  state_ = State::backing_off;
  const Clock::duration delay = next_attempt_ - Clock::now();
  lock.unlock();
  std::shared_ptr<void> alarm(nullptr, [weak = weak_from_this()](void*) {
    try {
      if (const auto self = weak.lock()) self->connect();
    } catch (const Error&) {
      return;  // connect() has already failed the waiting calls with this error
    }
  });
  transport_.call_after(delay, [alarm = std::move(alarm)] {});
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
void ClientCore::on_close(const Error& error, std::uint64_t attempt) {
  Connection ended;  // declared first, so that the handle is dropped after the lock is released
  Lock lock(mutex_);
  if (attempt != attempts_ || (state_ != State::connecting && state_ != State::open)) return;
  const bool fails_all = state_ == State::connecting;
  ended = std::move(connection_);
  // Wait a random 50 to 100% of the back-off, so that the clients of a server do not all return at once.
  next_attempt_ = Clock::now() + std::chrono::microseconds(backoff_) * (500 + random_() % 501) / 1000;
  backoff_ = std::min(2 * backoff_, options_.longest_backoff);
  state_ = State::idle;
  const Error cause = error ? error : Error(Errc::closed, address_ + " closed the connection before it replied");
  fail_calls(std::move(lock), cause, [fails_all](const Call& call) { return fails_all || call.was_sent; });
  connect_after_backoff();
}

ConnectionInfo ClientCore::info() const {
  const std::lock_guard lock(mutex_);
  return connection_.info();
}

}  // namespace cqpoll::detail
