#include "transport/adapters/stream/pipe.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "transport/adapters/stream/inherited.h"

namespace cqpoll::detail {

namespace {

// The connection is paused when the unread messages hold this much memory, and resumed at half of it.
constexpr std::size_t kPauseBytes = 1024 * 1024;

std::size_t cost_of(const Message& message) { return message.footprint() + sizeof(Message); }

}  // namespace

std::shared_ptr<Pipe> Pipe::connect(const Transport& transport, std::string_view address, ConnectOptions options) {
  auto pipe = make_uninherited<Pipe>();
  options.lookup_wait = {};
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
  const auto on_release = [self = shared_from_this(),
                           error = Error(Errc::aborted, "the connection's scope has closed")] { self->on_end(error); };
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
  if (held_bytes_ >= kPauseBytes / 4) message.shrink_to_fit();
  const std::size_t size = message.size();
  const std::size_t cost = cost_of(message);
  received_.push(std::move(message));
  available_ += size;
  held_bytes_ += cost;
  // Pause even if `is_paused_` is set, because another thread's resume() may have taken effect after the last pause().
  if (held_bytes_ >= kPauseBytes) {
    is_paused_ = true;
    connection_.pause();
  }
  notify_change(std::move(held));
}

void Pipe::on_writable() {
  Lock held = lock();
  is_send_queue_full_ = false;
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

// A connection that cannot be resumed would never deliver again, so it is ended instead.
Message Pipe::pop_message() {
  Message message = std::move(received_.front());
  received_.pop();
  available_ -= message.size() - offset_;
  held_bytes_ -= cost_of(message);
  piece_ = piece_offset_ = offset_ = 0;
  if (is_paused_ && held_bytes_ <= kPauseBytes / 2) {
    is_paused_ = false;
    try {
      connection_.resume();
    } catch (const std::bad_alloc&) {
      connection_.abort();
    }
  }
  return message;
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
  const std::size_t read_already = offset_;
  Message rest = pop_message();
  rest.drop_front(read_already);
  return rest;
}

std::error_code Pipe::send(Message&& message) {
  if (failure_) return failure_.code();
  if (is_write_shut_down_) return Errc::closed;
  const std::error_code refusal = connection_.send(std::move(message));
  is_send_queue_full_ = refusal && refusal == Errc::would_block;
  return refusal;
}

std::error_code Pipe::send_beyond_limit(Message&& message) {
  return is_write_shut_down_ ? Errc::closed : connection_.send_beyond_limit(std::move(message));
}

void Pipe::shutdown_read() {
  is_read_shut_down_ = true;
  while (!received_.empty()) pop_message();
}

void Pipe::shutdown_write() {
  send_beyond_limit(Message());
  is_write_shut_down_ = true;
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
