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

// Bytes, held as a chain of pieces of the process's registered buffer pool. It belongs to no connection or runtime, so
// it may be kept, forwarded, and destroyed at any time on any thread. One thread at a time may change it.
// Calls that add bytes may throw std::bad_alloc.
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

  // Refers to your bytes, which must not change until `on_release` is called: once, on any thread, when neither a
  // message nor a device needs them. They are copied as they are sent; for no copy at all, see Memory.
  static Message borrow(std::span<const std::byte> bytes, std::function<void()> on_release = {});

  // The same bytes again, without copying them.
  Message share() const;

  void append(std::span<const std::byte> bytes);
  void append(std::string_view text) { append(std::as_bytes(std::span(text))); }
  // Without copying the bytes.
  void append(const Message& other);
  // Adds from one to `wanted` bytes, for you to fill before the message is read or sent. Call again for the rest.
  std::span<std::byte> extend(std::size_t wanted);

  std::size_t size() const noexcept { return chain_.size; }
  bool empty() const noexcept { return size() == 0; }

  // No piece is empty. Their bytes stay where they are while the message lives, even if it is moved.
  std::size_t piece_count() const noexcept { return chain_.count; }
  std::span<const std::byte> piece(std::size_t index) const noexcept {
    return {pieces()[index].data, pieces()[index].size};
  }

  // Copies from `offset` on, as much as there is and fits. Returns how much that was.
  std::size_t copy_to(std::span<std::byte> destination, std::size_t offset = 0) const noexcept;
  std::string to_string() const;

 private:
  friend detail::MessageBlocks;

  struct Chain {
    detail::Piece first;  // the only piece; or, if there are more, the block that holds the list of them
    std::size_t size = 0;
    std::uint32_t count = 0;
    std::uint32_t is_operation = 0;  // the transport's own, for a read or write; a bool's padding makes moves slow
  };

  const detail::Piece* pieces() const noexcept {
    return chain_.count <= 1 ? &chain_.first : reinterpret_cast<const detail::Piece*>(chain_.first.data);
  }
  void push(detail::Piece piece);
  void grow_list();
  void release() noexcept;

  Chain chain_;
};

}  // namespace cqpoll
