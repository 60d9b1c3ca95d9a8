#include <algorithm>
#include <new>
#include <utility>

#include "cqpoll/thrift.h"
#include "transport/adapters/stream/pipe.h"

namespace cqpoll::thrift {

namespace {

using Failure = apache::thrift::transport::TTransportException;
using detail::Monitor;

// A timeout of 0 means no deadline.
Monitor::Deadline after(std::chrono::milliseconds timeout) {
  return timeout.count() > 0 ? Monitor::Deadline::clock::now() + timeout : Monitor::Deadline::max();
}

}  // namespace

Socket::Socket(const Transport& transport, std::string address, ConnectOptions options)
    : transport_(transport), address_(std::move(address)), options_(std::move(options)) {}

Socket::~Socket() { Socket::close(); }

detail::Pipe& Socket::pipe() const {
  if (!pipe_) throw Failure(Failure::NOT_OPEN, "the socket is not open");
  if (pipe_->is_inherited()) throw Failure(Failure::NOT_OPEN, make_error_code(Errc::forked).message());
  return *pipe_;
}

void Socket::open() {
  if (isOpen()) return;
  if (PollerHandle::is_any_current()) {
    throw Failure(Failure::NOT_OPEN, "Thrift's calls block, so a poller's callback cannot make them");
  }
  auto pipe = detail::Pipe::connect(transport_, address_, options_);
  Monitor::Lock lock = pipe->lock();
  pipe->wait(lock, [&] { return pipe->has_opened() || pipe->has_ended(); });
  if (!pipe->has_opened()) throw Failure(Failure::NOT_OPEN, pipe->failure().what());
  pipe_ = pipe;
}

void Socket::close() {
  const std::shared_ptr<detail::Pipe> pipe = std::move(pipe_);
  Message rest = std::move(unsent_);
  if (!pipe || pipe->is_inherited()) return;
  Monitor::Lock lock = pipe->lock();
  // If the last bytes cannot be sent, abort. After a graceful close, the peer would take the stream for complete.
  try {
    if (!rest.empty() && pipe->send_beyond_limit(std::move(rest))) pipe->abort();
  } catch (const std::bad_alloc&) {
    pipe->abort();
  }
  pipe->close(std::move(lock));
  if (PollerHandle::is_any_current() || is_exiting()) return;
  lock = pipe->lock();
  const auto has_ended = [&] { return pipe->has_ended(); };
  pipe->wait(lock, has_ended, after(std::chrono::seconds(1)));
}

// Waits until the pipe is readable. Returns false if the server has interrupted this socket.
bool Socket::await_data() {
  const auto is_interrupted = [this] { return is_interrupted_ && is_interrupted_->load(); };
  Monitor::Lock lock = pipe().lock();
  if (pipe_->is_readable()) return !is_interrupted();
  const auto is_ready = [&] { return pipe_->is_readable() || is_interrupted(); };
  if (!pipe_->wait(lock, is_ready, after(read_timeout_))) {
    throw Failure(Failure::TIMED_OUT, "nothing came from " + address_ + " within the receive timeout");
  }
  return !is_interrupted();
}

bool Socket::peek() {
  if (!isOpen() || !await_data()) return false;
  const Monitor::Lock lock = pipe_->lock();
  return pipe_->available() != 0;
}

std::uint32_t Socket::read(std::uint8_t* bytes, std::uint32_t most) {
  if (most == 0) return 0;
  if (!await_data()) throw Failure(Failure::INTERRUPTED, "the server is stopping");
  const Monitor::Lock lock = pipe_->lock();
  const std::size_t size = pipe_->read(std::as_writable_bytes(std::span(bytes, most)));
  if (size != 0) return static_cast<std::uint32_t>(size);
  // Thrift's servers take END_OF_FILE to mean that the client has gone. They log other types of exception.
  if (const Error failure = pipe_->read_failure()) throw Failure(Failure::END_OF_FILE, failure.what());
  return 0;
}

void Socket::write(const std::uint8_t* bytes, std::uint32_t size) {
  // This size never changes once the pipe has opened, so reading it needs no lock.
  const std::size_t most = pipe().max_write_size();
  for (auto rest = std::as_bytes(std::span(bytes, size)); !rest.empty();) {
    const std::size_t length = std::min(rest.size(), most - unsent_.size());
    unsent_.append(rest.first(length));
    rest = rest.subspan(length);
    if (unsent_.size() == most) flush();
  }
}

void Socket::flush() {
  if (unsent_.empty()) return;
  Message message = std::move(unsent_);
  std::error_code refusal = Errc::would_block;
  Monitor::Lock lock = pipe().lock();
  const auto try_send = [&] {
    // NOLINTNEXTLINE(bugprone-use-after-move): send() does not move from a message that it refuses
    if (pipe_->is_writable()) refusal = pipe_->send(std::move(message));
    return refusal != Errc::would_block || (is_interrupted_ && is_interrupted_->load());
  };
  if (!pipe_->wait(lock, try_send, after(write_timeout_))) {
    throw Failure(Failure::TIMED_OUT, address_ + " took nothing within the send timeout");
  }
  if (refusal == Errc::would_block) throw Failure(Failure::INTERRUPTED, "the server is stopping");
  if (refusal) throw Failure(Failure::NOT_OPEN, pipe_->failure() ? pipe_->failure().what() : refusal.message());
}

ConnectionInfo Socket::info() const {
  if (!pipe_ || pipe_->is_inherited()) return {};
  const Monitor::Lock lock = pipe_->lock();
  return pipe_->info();
}

}  // namespace cqpoll::thrift
