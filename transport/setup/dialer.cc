#include "transport/setup/dialer.h"

#include <sys/epoll.h>

#include <utility>

#include "runtime/out_of_memory.h"

namespace cqpoll::detail {
namespace {

Error connect_failure(int error) noexcept {
  return make_error([error] {
    const std::error_code code(error, std::generic_category());
    return Error(code, code.message() + (error == ECONNREFUSED ? "; is a listener running there?" : ""));
  });
}

}  // namespace

Dialer::Dialer(std::shared_ptr<TransportCore> core, const std::vector<SocketAddress>& addresses)
    : core_(std::move(core)) {
  for (const SocketAddress& address : addresses) untried_.push_back({address});
}

void Dialer::dial(Done done) noexcept {
  done_ = std::move(done);
  try_next_address();
}

// An address can fail at once: a name may have an IPv6 address, for example, although this host has no IPv6.
void Dialer::try_next_address() noexcept {
  while (!untried_.empty()) {
    const auto attempt = untried_.begin();
    attempts_.splice(attempts_.end(), untried_, attempt);
    try {
      start_attempt(attempt);
      return;
    } catch (const Error& error) {
      last_error_ = error;
    } catch (const std::bad_alloc&) {
      last_error_ = out_of_memory();
    }
    end_attempt(attempt);
  }
  if (attempts_.empty()) finish({}, last_error_);
}

void Dialer::start_attempt(Attempts::iterator attempt) {
  constexpr std::chrono::milliseconds kAttemptDelay{250};
  attempt->socket = open_socket(attempt->address);
  if (::connect(attempt->socket.get(), attempt->address.get(), attempt->address.size) != 0 && errno != EINPROGRESS) {
    throw connect_failure(errno);
  }
  core_->watcher().watch(attempt->socket.get(), EPOLLOUT,
                         [self = shared_from_this(), attempt] { self->on_writable(attempt); });
  if (untried_.empty()) return;
  next_attempt_timer_ = core_->timers().start(kAttemptDelay, [weak = weak_from_this()](std::error_code stopped) {
    if (const auto self = weak.lock(); self && !stopped) self->try_next_address();
  });
}

// The call may be spurious. The socket then has neither an error nor a peer.
void Dialer::on_writable(Attempts::iterator attempt) noexcept {
  int error = 0;
  socklen_t size = sizeof(error);
  ::getsockopt(attempt->socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  SocketAddress peer;
  if (error == 0 && ::getpeername(attempt->socket.get(), peer.get(), &peer.size) != 0) return;
  if (error == 0 && reset_if_connected_to_itself(attempt->socket.get())) error = ECONNREFUSED;
  if (error == 0) {
    finish(end_attempt(attempt), {});
    return;
  }
  end_attempt(attempt);
  last_error_ = connect_failure(error);
  next_attempt_timer_ = {};
  try_next_address();
}

UninheritedFd Dialer::end_attempt(Attempts::iterator attempt) noexcept {
  UninheritedFd socket = std::move(attempt->socket);
  attempts_.erase(attempt);
  core_->watcher().unwatch(socket.get());
  return socket;
}

void Dialer::finish(UninheritedFd socket, const Error& error) noexcept {
  const std::shared_ptr<Dialer> self = weak_from_this().lock();  // `done` may drop the last other owner
  const Done done = std::exchange(done_, nullptr);
  cancel();
  if (done) done(std::move(socket), error);
}

void Dialer::cancel() noexcept {
  done_ = nullptr;
  next_attempt_timer_ = {};
  for (Attempt& attempt : attempts_) {
    core_->watcher().unwatch(attempt.socket.get());
    attempt.socket = {};
  }
  untried_.splice(untried_.end(), attempts_);
}

}  // namespace cqpoll::detail
