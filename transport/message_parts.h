#pragma once

#include <cstring>

#include "cqpoll/message.h"
#include "transport/pool.h"

namespace cqpoll::detail {

// The transport's way to the blocks behind a message.
struct MessageParts {
  static const Piece& piece(const Message& message, std::size_t index) { return message.pieces()[index]; }

  // The message takes a reference of its own.
  static void append_shared(Message& message, Piece piece) {
    piece.block->hold();
    message.push(piece);
  }

  static Message borrow(std::span<const std::byte> bytes, std::shared_ptr<const RegisteredMemory> memory,
                        std::function<void()> on_release);

  static bool is_operation(const Message& message) { return message.chain_.is_operation != 0; }
  static void mark_as_operation(Message& message) { message.chain_.is_operation = 1; }

  // Message(bytes) for bytes that fit in one block, inline for the receive path.
  static Message copy_of(std::span<const std::byte> bytes) {
    Message message;
    if (bytes.empty()) return message;
    Block* block = allocate_block(bytes.size());
    std::memcpy(block->data, bytes.data(), bytes.size());
    message.chain_ = {{block, block->data, bytes.size()}, bytes.size(), 1};
    return message;
  }
};

}  // namespace cqpoll::detail
