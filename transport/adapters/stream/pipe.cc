#include "transport/adapters/stream/pipe.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace cqpoll::detail {

namespace {

// The connection is paused when the unread data reaches either limit, and resumed at half of both.
constexpr std::size_t kPauseBytes = 1024 * 1024;
constexpr std::size_t kPauseMessages = 4096;

}  // namespace

std::shared_ptr<Pipe> Pipe::connect(const Transport& transport, std::string_view address,
                                    const ConnectOptions& options) {
  auto pipe = std::make_shared<Pipe>();
  try {
    const Connection connection = transport.start_connect(address, pipe->handlers(), options);
    const Lock held = pipe->lock();
    if (!pipe->has_ended_ && !pipe->connection_) pipe->connection_ = connection;
  } catch (const Error& error) {
    pipe->on_end(error);
  }
  return pipe;
}

// on_release owns the pipe on behalf of all the handlers. A scope that closes releases the handlers without calling
// on_close, so on_release ends the pipe if on_close has not done so.
Handlers Pipe::handlers() {
  const auto on_release = [self = shared_from_this()] {
    self->on_end(Error(Errc::aborted, "the connection's scope has closed"));
  };
  return {.on_open = [this](Connection& connection) { on_open(connection); },
          .on_message = [this](Connection&, Message message) { on_message(std::move(message)); },
          .on_writable = [this](Connection&) { on_writable(); },
          .on_close = [this](Connection&, const Error& error) { on_end(error); },
          .on_release = on_release};
}

void Pipe::on_open(const Connection& connection) {
  Lock held = lock();
  if (has_opened_) return;
  if (!connection_) connection_ = connection;
  info_ = connection.info();
  peer_address_ = connection.peer_address();
  max_write_size_ = std::clamp<std::size_t>(info_.max_message_size, 1, max_write_size_);
  has_opened_ = true;
  notify_change(std::move(held));
}

void Pipe::on_message(Message&& message) {
  Lock held = lock();
  if (is_read_shut_down_) return;
  available_ += message.size();
  received_.push(std::move(message));
  // Pause even if `is_paused_` is set, because another thread's resume() may have taken effect after the last pause().
  if (available_ >= kPauseBytes || received_.size() >= kPauseMessages) {
    is_paused_ = true;
    connection_.pause();
  }
  notify_change(std::move(held));
}

void Pipe::on_writable() {
  Lock held = lock();
  is_send_queue_full_ = false;
  if (is_end_of_stream_unsent_) send_end_of_stream();
  notify_change(std::move(held));
}

void Pipe::on_end(const Error& error) {
  Connection ended;  // declared first, so that the handle is dropped after the lock is released
  Lock held = lock();
  if (has_ended_) return;
  has_ended_ = true;
  failure_ = error;
  ended = std::move(connection_);
  notify_change(std::move(held));
}

void Pipe::pop_message() {
  available_ -= received_.front().size() - offset_;
  received_.pop();
  piece_ = piece_offset_ = offset_ = 0;
  if (!is_paused_ || available_ > kPauseBytes / 2 || received_.size() > kPauseMessages / 2) return;
  is_paused_ = false;
  connection_.resume();
}

std::size_t Pipe::read(std::span<std::byte> destination) {
  std::size_t copied = 0;
  while (copied < destination.size() && !received_.empty()) {
    const Message& message = received_.front();
    if (message.empty()) {
      shutdown_read();
      break;
    }
    const std::span<const std::byte> rest = message.piece(piece_).subspan(piece_offset_);
    const std::size_t length = std::min(rest.size(), destination.size() - copied);
    std::memcpy(destination.data() + copied, rest.data(), length);
    copied += length;
    available_ -= length;
    offset_ += length;
    piece_offset_ += length;
    if (length == rest.size()) {
      piece_offset_ = 0;
      ++piece_;
      if (piece_ == message.piece_count()) pop_message();
    }
  }
  return copied;
}

std::optional<Message> Pipe::receive() {
  if (received_.empty()) return std::nullopt;
  Message message;
  if (offset_ == 0) {
    available_ -= received_.front().size();
    message = std::move(received_.front());
  }
  // The rest of a partly read message is copied. A message that was moved above has no pieces left.
  for (std::size_t piece = piece_; piece < received_.front().piece_count(); ++piece) {
    message.append(received_.front().piece(piece).subspan(piece == piece_ ? piece_offset_ : 0));
  }
  pop_message();
  return message;
}

std::error_code Pipe::send(Message&& message) {
  if (failure_) return failure_.code();
  if (is_write_shut_down_) return Errc::closed;
  const std::error_code refusal = connection_.send(std::move(message));
  is_send_queue_full_ = refusal && refusal == Errc::would_block;
  return refusal;
}

void Pipe::shutdown_read() {
  is_read_shut_down_ = true;
  while (!received_.empty()) pop_message();
}

void Pipe::shutdown_write() {
  if (is_write_shut_down_) return;
  is_write_shut_down_ = true;
  send_end_of_stream();
}

void Pipe::send_end_of_stream() {
  const std::error_code refusal = connection_.send(Message());
  is_end_of_stream_unsent_ = refusal == Errc::would_block;
}

void Pipe::close(Lock lock) {
  shutdown_read();
  is_write_shut_down_ = true;
  if (has_opened_) {
    connection_.close();
  } else {
    connection_.abort();
  }
  notify_change(std::move(lock));
}

}  // namespace cqpoll::detail
