#include "transport/adapters/protobuf/message_io.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <climits>
#include <tuple>

namespace cqpoll::detail {

void MessageWriter::write_across_pieces(std::span<const std::byte> bytes) {
  google::protobuf::io::CodedOutputStream(this).WriteRaw(bytes.data(), static_cast<int>(bytes.size()));
}

void MessageWriter::write_body(const google::protobuf::Message& body, std::size_t size) {
  if (size <= room_.size()) [[likely]] {
    std::ignore = body.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(room_.data()));
    room_ = room_.subspan(size);
    return;
  }
  google::protobuf::io::CodedOutputStream output(this);
  body.SerializeWithCachedSizes(&output);
}

bool MessageWriter::Next(void** data, int* size) {
  last_ = room_.empty() ? message_.extend(size_ - message_.size()) : room_;
  room_ = {};
  *data = last_.data();
  *size = static_cast<int>(last_.size());
  return !last_.empty();
}

MessageInput::MessageInput(const Message& message, std::size_t offset) : message_(message) {
  while (offset != 0) {
    const std::span<const std::byte> piece = message_.piece(next_piece_++);
    unread_ = piece.subspan(std::min(offset, piece.size()));
    offset -= piece.size() - unread_.size();
  }
}

bool MessageInput::Next(const void** data, int* size) {
  if (unread_.empty() && next_piece_ == message_.piece_count()) return false;
  last_ = unread_.empty() ? message_.piece(next_piece_++) : unread_;
  unread_ = {};
  *data = last_.data();
  *size = static_cast<int>(last_.size());
  count_ += *size;
  return true;
}

void MessageInput::BackUp(int count) {
  unread_ = last_.last(static_cast<std::size_t>(count));
  count_ -= count;
}

bool MessageInput::Skip(int count) {
  if (count == 0) return true;
  const void* data = nullptr;
  for (int size = 0; count > 0; count -= size) {
    if (!Next(&data, &size)) return false;
  }
  BackUp(-count);
  return true;
}

// The ordinary parsing calls log each required field that is missing, which would let a peer fill the log. So this uses
// the partial calls, and checks the required fields afterwards.
bool read_body(const Message& message, BodyRange range, google::protobuf::Message& body) {
  if (range.size > INT_MAX) return false;
  const auto size = static_cast<int>(range.size);
  if (const std::span<const std::byte> first = message.piece(0); range.end() <= first.size()) [[likely]] {
    return body.ParsePartialFromArray(first.data() + range.start, size) && body.IsInitialized();
  }
  // The parser that takes a size of its own may back up over several pieces, which a stream need not allow.
  MessageInput pieces(message, range.start);
  google::protobuf::io::LimitingInputStream input(&pieces, size);
  return body.ParsePartialFromZeroCopyStream(&input) && body.IsInitialized();
}

}  // namespace cqpoll::detail
