#pragma once

#include <cstring>

#include "cqpoll/message.h"
#include "transport/memory/pool.h"

namespace cqpoll::detail {

// The transport's way to the blocks behind a message.
struct MessageBlocks {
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

  // For an empty message, and bytes that fit in one block.
  static void copy_into(Message& message, std::span<const std::byte> bytes) {
    if (bytes.empty()) return;
    Block* block = allocate_block(bytes.size());
    message.chain_ = {{block, block->data, bytes.size()}, bytes.size(), 1};
    std::memcpy(block->data, bytes.data(), bytes.size());
  }
  // Message(bytes) for those, inline for the receive path.
  static Message copy_of(std::span<const std::byte> bytes) {
    Message message;
    copy_into(message, bytes);
    return message;
  }
};

}  // namespace cqpoll::detail
