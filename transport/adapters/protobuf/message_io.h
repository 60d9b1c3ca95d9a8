#pragma once

// Protobuf's streams over a Message, so that nothing is copied on its way into or out of the buffer pool.
#include <google/protobuf/io/zero_copy_stream.h>
#include <google/protobuf/message.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "cqpoll/message.h"

namespace cqpoll::detail {

// Makes a message. A message cannot shrink, so the caller must write exactly `size` bytes, which must fit in an int.
// The first piece is as long as the pool allows, which is at least 64 KiB. Every call may throw std::bad_alloc.
class MessageWriter final : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  explicit MessageWriter(std::size_t size) : size_(size), room_(message_.extend(size)) {}

  void write(std::span<const std::byte> bytes) {
    if (bytes.size() > room_.size()) [[unlikely]] {
      write_across_pieces(bytes);
    } else if (!bytes.empty()) {
      std::memcpy(room_.data(), bytes.data(), bytes.size());
      room_ = room_.subspan(bytes.size());
    }
  }
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  template <class Plain>
  void write_value(const Plain& value) {
    write(std::as_bytes(std::span(&value, 1)));
  }
  // `size` is what the body's ByteSizeLong() has just returned.
  void write_body(const google::protobuf::Message& body, std::size_t size);

  Message take() { return std::move(message_); }

  bool Next(void** data, int* size) override;
  void BackUp(int count) override { room_ = last_.last(static_cast<std::size_t>(count)); }
  std::int64_t ByteCount() const override { return static_cast<std::int64_t>(message_.size() - room_.size()); }

 private:
  void write_across_pieces(std::span<const std::byte> bytes);

  Message message_;
  const std::size_t size_;
  std::span<std::byte> room_;  // the unwritten end of the last piece
  std::span<std::byte> last_;  // what Next() has returned last
};

// Reads a message's pieces in place, from `offset` on, which must not be beyond its end.
class MessageInput final : public google::protobuf::io::ZeroCopyInputStream {
 public:
  MessageInput(const Message& message, std::size_t offset);

  bool Next(const void** data, int* size) override;
  void BackUp(int count) override;
  bool Skip(int count) override;
  std::int64_t ByteCount() const override { return count_; }

 private:
  const Message& message_;
  std::size_t next_piece_ = 0;
  std::span<const std::byte> last_;
  std::span<const std::byte> unread_;
  std::int64_t count_ = 0;
};

// Where a received message has its protobuf. The rest of the message is the attachment.
struct BodyRange {
  std::size_t end() const { return start + size; }

  std::size_t start = 0;
  std::size_t size = 0;
};

// Returns false unless the bytes are a complete protobuf of `body`'s type.
bool read_body(const Message& message, BodyRange range, google::protobuf::Message& body);

}  // namespace cqpoll::detail
