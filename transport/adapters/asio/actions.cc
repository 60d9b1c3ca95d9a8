#include "cqpoll/detail/asio_blocking.h"
#include "transport/adapters/asio/error_codes.h"
#include "transport/adapters/stream/accept_queue.h"

namespace cqpoll::detail {

namespace {

Pipe& as_pipe(Monitor& monitor) { return static_cast<Pipe&>(monitor); }

// The error of a read that found a readable pipe empty.
boost::system::error_code read_error_of(const Pipe& pipe) {
  const Error failure = pipe.read_failure();
  return failure ? as_socket_error(failure.code()) : boost::asio::error::eof;
}

// Returns false if the send queue is full, in which case the action has to wait.
bool try_send(Pipe& pipe, Message&& message, boost::system::error_code& error) {
  const std::error_code refusal = pipe.send(std::move(message));
  if (!refusal) return true;
  if (refusal == Errc::would_block) return false;
  error = as_socket_error(refusal);
  return true;
}

}  // namespace

bool attempt_transfer(Monitor& monitor, std::span<const boost::asio::mutable_buffer> buffers, std::size_t& read,
                      boost::system::error_code& error) {
  Pipe& pipe = as_pipe(monitor);
  if (!pipe.is_readable()) return false;
  for (const boost::asio::mutable_buffer& buffer : buffers) {
    read += pipe.read({static_cast<std::byte*>(buffer.data()), buffer.size()});
  }
  if (read == 0) error = read_error_of(pipe);
  return true;
}

bool attempt_transfer(Monitor& monitor, std::span<const boost::asio::const_buffer> buffers, std::size_t& written,
                      boost::system::error_code& error) {
  Pipe& pipe = as_pipe(monitor);
  if (!pipe.is_writable()) return false;
  Message message;
  for (const boost::asio::const_buffer& buffer : buffers) {
    const std::size_t length = std::min(buffer.size(), pipe.max_write_size() - message.size());
    message.append({static_cast<const std::byte*>(buffer.data()), length});
  }
  const std::size_t size = message.size();
  if (!try_send(pipe, std::move(message), error)) return false;
  written = error ? 0 : size;
  return true;
}

bool ReceiveAction::attempt(Monitor& monitor) {
  Pipe& pipe = as_pipe(monitor);
  if (!pipe.is_readable()) return false;
  if (std::optional<Message> next = pipe.receive()) {
    message = std::move(*next);
  } else {
    error = read_error_of(pipe);
  }
  return true;
}

bool SendAction::attempt(Monitor& monitor) {
  return as_pipe(monitor).is_writable() && try_send(as_pipe(monitor), std::move(message), error);
}

bool WaitAction::attempt(Monitor& monitor) {
  return direction == Direction::in ? as_pipe(monitor).is_readable() : as_pipe(monitor).is_writable();
}

// A stream whose last connect failed may connect again. The new pipe replaces the old pipe.
void ConnectAction::begin(IoObject& object) {
  auto& stream = static_cast<StreamBase&>(object);
  if (Pipe* pipe = stream.pipe()) {
    const Monitor::Lock lock = pipe->lock();
    if (pipe->has_opened()) error = boost::asio::error::already_connected;
  }
  if (!error) stream.open(Pipe::connect(stream.transport(), address, options));
}

bool ConnectAction::attempt(Monitor& monitor) {
  const Pipe& pipe = as_pipe(monitor);
  if (pipe.has_opened()) return true;
  if (!pipe.has_ended()) return false;
  error = as_socket_error(pipe.failure() ? pipe.failure().code() : Errc::aborted);
  return true;
}

void ClosePipe::operator()(Pipe* unwanted) const {
  if (!unwanted->is_inherited()) unwanted->close(unwanted->lock());
}

bool AcceptAction::attempt(Monitor& monitor) {
  auto& queue = static_cast<AcceptQueue&>(monitor);
  if (const std::shared_ptr<Pipe> pipe = queue.take()) accepted = AcceptedPipe(pipe.get(), {pipe});
  if (queue.is_closed()) error = boost::asio::error::operation_aborted;
  return accepted || error;
}

}  // namespace cqpoll::detail
