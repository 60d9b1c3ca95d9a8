#include "transport/adapters/stream/pipe.h"

#include <cstring>

namespace cqpoll::detail {

namespace {

// With this much unread, the peer is pushed back.
constexpr std::size_t kFullBytes = 1024 * 1024;
constexpr std::size_t kFullMessages = 4096;

}  // namespace

std::shared_ptr<Pipe> Pipe::connect(const Transport& transport, std::string_view address,
                                    const ConnectOptions& options) {
  auto pipe = std::make_shared<Pipe>();
  const Handlers handlers = pipe->handlers();  // kept, so that a refusal is the first cause
  try {
    const Connection connection = transport.start_connect(address, handlers, options);
    const Lock held = pipe->lock();
    if (!pipe->is_over_ && !pipe->connection_) pipe->connection_ = connection;
  } catch (const Error& error) {
    pipe->on_end(error);
  }
  return pipe;
}

// A scope that closes drops the handlers unheard, which is an end too.
Handlers Pipe::handlers() {
  const std::shared_ptr<Pipe> guard(this, [self = shared_from_this()](Pipe*) {
    self->on_end(Error(Errc::aborted, "the connection's scope has closed"));
  });
  return {.on_open = [this](Connection& connection) { on_open(connection); },
          .on_message = [this](Connection&, Message message) { on_message(std::move(message)); },
          .on_writable = [this](Connection&) { on_writable(); },
          .on_close = [guard](Connection&, const Error& error) { guard->on_end(error); }};
}

void Pipe::on_open(const Connection& connection) {
  Lock held = lock();
  if (has_opened_) return;
  if (!connection_) connection_ = connection;
  info_ = connection.info();
  peer_address_ = connection.peer_address();
  largest_write_ = std::clamp<std::size_t>(info_.max_message_size, 1, largest_write_);
  has_opened_ = true;
  announce_change(std::move(held));
}

void Pipe::on_message(Message&& message) {
  Lock held = lock();
  if (has_read_end_) return;
  available_ += message.size();
  arrived_.push(std::move(message));
  // Each time, as a resume() from another thread may land after an earlier pause.
  if (available_ >= kFullBytes || arrived_.size() >= kFullMessages) {
    is_paused_ = true;
    connection_.pause();
  }
  announce_change(std::move(held));
}

void Pipe::on_writable() {
  Lock held = lock();
  is_full_ = false;
  if (owes_end_) owes_end_ = connection_.send(Message()) == Errc::would_block;
  announce_change(std::move(held));
}

void Pipe::on_end(const Error& error) {
  Connection ended;
  Lock held = lock();
  if (std::exchange(is_over_, true)) return;
  failure_ = error;
  ended = std::move(connection_);
  announce_change(std::move(held));
}

void Pipe::pop() {
  available_ -= arrived_.front().size() - offset_;
  arrived_.pop();
  piece_ = piece_offset_ = offset_ = 0;
  if (!is_paused_ || available_ > kFullBytes / 2 || arrived_.size() > kFullMessages / 2) return;
  is_paused_ = false;
  connection_.resume();
}

std::size_t Pipe::read(std::span<std::byte> destination) {
  std::size_t copied = 0;
  while (copied < destination.size() && !arrived_.empty()) {
    const Message& message = arrived_.front();
    if (message.empty()) {
      end_reading();
      break;
    }
    const std::span<const std::byte> rest = message.piece(piece_).subspan(piece_offset_);
    const std::size_t length = std::min(rest.size(), destination.size() - copied);
    std::memcpy(destination.data() + copied, rest.data(), length);
    copied += length;
    available_ -= length;
    offset_ += length;
    piece_offset_ = length == rest.size() ? 0 : piece_offset_ + length;
    if (length == rest.size() && ++piece_ == message.piece_count()) pop();
  }
  return copied;
}

std::optional<Message> Pipe::receive() {
  if (arrived_.empty()) return std::nullopt;
  Message message;
  if (offset_ == 0) {
    available_ -= arrived_.front().size();
    message = std::move(arrived_.front());
  }
  for (std::size_t piece = piece_; piece < arrived_.front().piece_count(); ++piece) {
    message.append(arrived_.front().piece(piece).subspan(piece == piece_ ? piece_offset_ : 0));
  }
  pop();
  return message;
}

std::error_code Pipe::send(Message&& message) {
  if (failure_) return failure_.code();
  if (has_written_end_) return Errc::closed;
  const std::error_code refusal = connection_.send(std::move(message));
  is_full_ = refusal && refusal == Errc::would_block;
  return refusal;
}

void Pipe::end_reading() {
  has_read_end_ = true;
  while (!arrived_.empty()) pop();
}

void Pipe::end_writing() {
  if (!std::exchange(has_written_end_, true)) owes_end_ = connection_.send(Message()) == Errc::would_block;
}

void Pipe::close(Lock lock) {
  end_reading();
  has_written_end_ = true;
  has_opened_ ? connection_.close() : connection_.abort();
  announce_change(std::move(lock));
}

}  // namespace cqpoll::detail
