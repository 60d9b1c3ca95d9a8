#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace cqpoll {

namespace detail {
struct Block;
struct MessageBlocks;

struct Piece {
  Block* block = nullptr;
  std::byte* data = nullptr;
  std::size_t size = 0;
};
}  // namespace detail

// A sequence of bytes, held as a chain of pieces in the process's registered buffer pool. A message belongs to no
// connection or runtime, so it may be kept, forwarded, and destroyed at any time on any thread. Only one thread at a
// time may change a message. Calls that add bytes may throw std::bad_alloc.
class Message {
 public:
  Message() noexcept = default;
  explicit Message(std::span<const std::byte> bytes);
  explicit Message(std::string_view text) : Message(std::as_bytes(std::span(text))) {}
  Message(Message&& other) noexcept : chain_(std::exchange(other.chain_, {})) {}
  Message& operator=(Message&& other) noexcept {
    if (this == &other) return *this;
    if (chain_.count != 0) release();
    chain_ = std::exchange(other.chain_, {});
    return *this;
  }
  ~Message() {
    if (chain_.count != 0) release();
  }

  // Makes a message that refers to your bytes. They must not change until `on_release` is called, which happens once,
  // on any thread, when no message and no device needs them. The bytes are copied as they are sent; to avoid that copy
  // too, see Memory.
  static Message borrow(std::span<const std::byte> bytes, std::function<void()> on_release = {});

  // Returns another message with the same bytes, without copying the bytes.
  Message share() const;

  void append(std::span<const std::byte> bytes);
  void append(std::string_view text) { append(std::as_bytes(std::span(text))); }
  // Appends the other message's bytes without copying them.
  void append(const Message& other);
  // Appends at least one byte and at most `wanted` bytes, and returns them for you to fill before the message is read
  // or sent. If that is fewer than you need, call again.
  std::span<std::byte> extend(std::size_t wanted);

  // None of these three copies a byte. A range that goes beyond the end of the message is cut short there.
  Message slice(std::size_t offset, std::size_t length = SIZE_MAX) const;
  void drop_front(std::size_t length) noexcept;
  void drop_back(std::size_t length) noexcept;
  // Returns the first `length` bytes, or all if there are fewer, as one run with no particular alignment. They are
  // copied to a piece of their own only if they lie in several pieces; that throws std::length_error above 1 MiB.
  std::span<const std::byte> contiguous_front(std::size_t length);

  std::size_t size() const noexcept { return chain_.size; }
  bool empty() const noexcept { return size() == 0; }

  // The bytes of memory that the message keeps from being reused. That can be many times its size, because a received
  // message may keep a whole receive buffer. A limit on waiting messages should count this figure.
  std::size_t footprint() const noexcept;
  // Copies the bytes to blocks of their own, if the footprint is more than about four times the size.
  void shrink_to_fit();

  // No piece is empty. A piece's bytes keep their address until shrink_to_fit() or contiguous_front(), even if the
  // message is moved.
  std::size_t piece_count() const noexcept { return chain_.count; }
  std::span<const std::byte> piece(std::size_t index) const noexcept {
    return {pieces()[index].data, pieces()[index].size};
  }

  // Copies the bytes from `offset` on, as many as fit in `destination`. Returns the number of bytes copied.
  std::size_t copy_to(std::span<std::byte> destination, std::size_t offset = 0) const noexcept;
  std::string to_string() const;

 private:
  friend detail::MessageBlocks;

  struct Chain {
    // The only piece. If there are several pieces, this is the memory that holds the list of pieces.
    detail::Piece first;
    std::size_t size = 0;
    std::uint32_t count = 0;
    std::uint32_t kind = 0;  // the transport's MessageKind
  };

  const detail::Piece* pieces() const noexcept {
    return chain_.count <= 1 ? &chain_.first : reinterpret_cast<const detail::Piece*>(chain_.first.data);
  }
  std::span<detail::Piece> own_pieces() noexcept { return {const_cast<detail::Piece*>(pieces()), chain_.count}; }
  void keep_pieces(std::span<detail::Piece> kept, std::size_t size) noexcept;
  std::span<std::byte> extend_chain(std::size_t wanted);
  void push(detail::Piece piece);
  void grow_list();
  void release() noexcept;

  Chain chain_;
};

}  // namespace cqpoll
