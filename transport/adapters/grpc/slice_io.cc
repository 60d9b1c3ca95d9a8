#include "transport/adapters/grpc/slice_io.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <new>
#include <span>
#include <utility>

namespace cqpoll::detail {
namespace {

using grpc_event_engine::experimental::MutableSlice;
using grpc_event_engine::experimental::Slice;

absl::Status end_of_stream() { return unavailable("the peer has closed the connection"); }

absl::Status no_memory() { return unavailable("out of memory"); }

// Each piece becomes a slice that owns only that piece, so a slice which gRPC keeps holds no more than one buffer.
void append_without_copy(Message message, SliceBuffer& buffer) {
  const auto release = [](void* piece) { std::default_delete<Message>()(static_cast<Message*>(piece)); };
  while (!message.empty()) {
    const std::span<const std::byte> bytes = message.piece(0);
    auto piece = std::make_unique<Message>(message.slice(0, bytes.size()));
    message.drop_front(bytes.size());
    auto* start = const_cast<std::byte*>(bytes.data());
    buffer.Append(Slice(grpc_slice_new_with_user_data(start, bytes.size(), release, piece.release())));
  }
}

// In place of a pointer to a reference count, an inlined slice has 0, and a slice of the caller's own bytes has 1. The
// bytes of either may be gone as soon as the write has completed.
bool owns_its_bytes(const Slice& slice) { return reinterpret_cast<std::uintptr_t>(slice.c_slice().refcount) > 1; }

// The poller copies a borrowed slice as it sends it. A short slice is cheaper to copy twice than to keep track of.
void append_slice(Slice slice, Message& message) {
  constexpr std::size_t kShortestBorrowed = 2048;
  const std::span bytes = std::as_bytes(std::span(slice.data(), slice.size()));
  if (bytes.size() < kShortestBorrowed || !owns_its_bytes(slice)) {
    message.append(bytes);
    return;
  }
  // Only the pointer to the reference count is captured, because that fits in a std::function without an allocation.
  const Message borrowed = Message::borrow(bytes, [count = slice.c_slice().refcount] {
    grpc_slice_unref({count, {}});
  });
  static_cast<void>(slice.TakeCSlice());
  message.append(borrowed);
}

Message take_message(SliceBuffer& data, std::size_t most) {
  Message message;
  while (data.Count() != 0 && message.size() < most) {
    Slice slice = data.TakeFirst();
    if (const std::size_t room = most - message.size(); slice.size() > room) data.Prepend(slice.Split(room));
    append_slice(std::move(slice), message);
  }
  return message;
}

}  // namespace

Attempt try_read(Pipe& pipe, SliceBuffer& buffer) try {
  if (!pipe.is_readable()) return std::nullopt;
  while (std::optional<Message> message = pipe.receive()) {
    if (message->empty()) pipe.shutdown_read();
    append_without_copy(std::move(*message), buffer);
  }
  if (buffer.Length() != 0) return absl::OkStatus();
  const Error failure = pipe.read_failure();
  return failure ? unavailable(failure.what()) : end_of_stream();
} catch (const std::bad_alloc&) {
  buffer.Clear();
  return no_memory();
}

// A message that finds the queue full has left `data` already, so it is queued beyond the limit. The next one waits.
Attempt try_write(Pipe& pipe, SliceBuffer& data) try {
  while (data.Length() != 0) {
    if (!pipe.is_writable()) return std::nullopt;
    Message message = take_message(data, pipe.max_write_size());
    std::error_code refusal = pipe.send(std::move(message));
    // NOLINTNEXTLINE(bugprone-use-after-move): a refused message is left with the caller
    if (refusal == Errc::would_block) refusal = pipe.send_beyond_limit(std::move(message));
    // Every other refusal is final, so no later write can leave a hole in the stream.
    if (refusal) return unavailable(pipe.failure() ? pipe.failure().what() : refusal.message());
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  pipe.abort();  // some of the data has been dropped
  return no_memory();
}

Attempt try_read(PlainSocket& socket, SliceBuffer& buffer) {
  constexpr std::size_t kLongestRead = 64 * 1024;
  if (socket.has_ended()) return socket.failure();
  if (const std::string start = socket.take_bytes_read(); !start.empty()) {
    buffer.Append(Slice::FromCopiedBuffer(start));
    return absl::OkStatus();
  }
  MutableSlice room = MutableSlice::CreateUninitialized(kLongestRead);
  const ssize_t count = ::recv(socket.descriptor(), room.data(), room.size(), MSG_DONTWAIT);
  if (count < 0) return errno == EAGAIN ? Attempt() : unavailable("cannot read from a plain gRPC peer", errno);
  if (count == 0) return end_of_stream();
  // A short read is copied out, so that it does not keep all the room for as long as gRPC keeps the slice.
  const auto size = static_cast<std::size_t>(count);
  buffer.Append(size < kLongestRead / 4 ? Slice::FromCopiedBuffer(room.data(), size)
                                        : Slice(room.TakeSubSlice(0, size)));
  return absl::OkStatus();
}

Attempt try_write(PlainSocket& socket, SliceBuffer& data) {
  if (socket.has_ended()) return socket.failure();
  while (data.Length() != 0) {
    std::array<iovec, 128> parts{};
    const msghdr header{.msg_iov = parts.data(), .msg_iovlen = std::min(data.Count(), parts.size())};
    for (std::size_t index = 0; index < header.msg_iovlen; ++index) {
      parts[index] = {const_cast<std::uint8_t*>(data[index].data()), data[index].size()};
    }
    const ssize_t count = ::sendmsg(socket.descriptor(), &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0) {
      if (errno == EAGAIN) return std::nullopt;
      absl::Status failure = unavailable("cannot write to a plain gRPC peer", errno);
      ::shutdown(socket.descriptor(), SHUT_RDWR);  // so that no later write leaves a hole in the stream
      return failure;
    }
    SliceBuffer sent;
    data.MoveFirstNBytesIntoSliceBuffer(static_cast<std::size_t>(count), sent);
  }
  return absl::OkStatus();
}

}  // namespace cqpoll::detail
