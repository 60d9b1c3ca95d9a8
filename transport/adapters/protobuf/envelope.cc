#include "transport/adapters/protobuf/envelope.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <bit>
#include <climits>
#include <cstring>
#include <span>

namespace cqpoll::detail {

namespace {

namespace io = google::protobuf::io;

static_assert(std::endian::native == std::endian::little);

// Writes into a message, starting with the piece `first`. A message cannot shrink, so the caller must write exactly
// `size` bytes.
class MessageOutput final : public io::ZeroCopyOutputStream {
 public:
  MessageOutput(Message& message, std::span<std::byte> first, std::size_t size)
      : message_(message), unused_(first), size_(size) {}

  bool Next(void** data, int* size) override {
    last_ = unused_.empty() ? message_.extend(size_ - message_.size()) : unused_;
    unused_ = {};
    *data = last_.data();
    *size = static_cast<int>(last_.size());
    return !last_.empty();
  }
  void BackUp(int count) override { unused_ = last_.last(static_cast<std::size_t>(count)); }
  std::int64_t ByteCount() const override { return static_cast<std::int64_t>(message_.size() - unused_.size()); }

 private:
  Message& message_;
  std::span<std::byte> last_;
  std::span<std::byte> unused_;
  const std::size_t size_;
};

// Reads a message's pieces in place.
class MessageInput final : public io::ZeroCopyInputStream {
 public:
  explicit MessageInput(const Message& message) : message_(message) {}

  bool Next(const void** data, int* size) override {
    if (unread_.empty() && next_piece_ == message_.piece_count()) return false;
    last_ = unread_.empty() ? message_.piece(next_piece_++) : unread_;
    unread_ = {};
    *data = last_.data();
    *size = static_cast<int>(last_.size());
    count_ += *size;
    return true;
  }
  void BackUp(int count) override {
    unread_ = last_.last(static_cast<std::size_t>(count));
    count_ -= count;
  }
  bool Skip(int count) override {
    const void* data = nullptr;
    for (int size = 0; count > 0; count -= size) {
      if (!Next(&data, &size)) return false;
    }
    BackUp(-count);
    return true;
  }
  std::int64_t ByteCount() const override { return count_; }

 private:
  const Message& message_;
  std::size_t next_piece_ = 0;
  std::span<const std::byte> last_;
  std::span<const std::byte> unread_;
  std::int64_t count_ = 0;
};

}  // namespace

Message encode_message(Envelope envelope, std::string_view text, const google::protobuf::Message* body) {
  text = text.substr(0, Envelope::kMaxTextSize);
  envelope.text_size = static_cast<std::uint16_t>(text.size());
  if (body != nullptr && !body->IsInitialized()) {
    throw Error(Errc::invalid_option,
                std::string(body->GetTypeName()) + " lacks required fields: " + body->InitializationErrorString());
  }
  const std::size_t size = sizeof(envelope) + text.size() + (body != nullptr ? body->ByteSizeLong() : 0);
  if (size > INT_MAX) throw Error(Errc::message_too_large, "a protobuf is at most 2 GiB");

  Message message;
  const std::span<std::byte> first = message.extend(size);
  if (first.size() == size) [[likely]] {
    std::memcpy(first.data(), &envelope, sizeof(envelope));
    auto* rest = reinterpret_cast<char*>(first.data() + sizeof(envelope));
    rest += text.copy(rest, text.size());
    if (body != nullptr) std::ignore = body->SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(rest));
  } else {
    MessageOutput pieces(message, first, size);
    io::CodedOutputStream output(&pieces);
    output.WriteRaw(&envelope, sizeof(envelope));
    if (!text.empty()) output.WriteRaw(text.data(), envelope.text_size);
    if (body != nullptr) body->SerializeWithCachedSizes(&output);
  }
  return message;
}

void set_call_id(Message& encoded, std::uint64_t call) {
  std::memcpy(const_cast<std::byte*>(encoded.piece(0).data()) + offsetof(Envelope, call), &call, sizeof(call));
}

std::optional<Envelope> read_envelope(const Message& message) {
  Envelope envelope;
  message.copy_to(std::as_writable_bytes(std::span(&envelope, 1)));
  const bool is_known = envelope.kind >= Envelope::Kind::request && envelope.kind <= Envelope::Kind::refusal;
  if (!is_known || message.size() < sizeof(envelope) + envelope.text_size) return std::nullopt;
  return envelope;
}

std::string_view read_text(const Message& message, const Envelope& envelope, std::string& storage) {
  if (const auto first = message.piece(0); first.size() >= sizeof(envelope) + envelope.text_size) {
    return {reinterpret_cast<const char*>(first.data() + sizeof(envelope)), envelope.text_size};
  }
  storage.resize(envelope.text_size);
  message.copy_to(std::as_writable_bytes(std::span(storage)), sizeof(envelope));
  return storage;
}

// The ordinary parsing calls log each required field that is missing, which would let a peer fill the log. So this uses
// the partial calls, and checks the required fields afterwards.
bool read_body(const Message& message, const Envelope& envelope, google::protobuf::Message& body) {
  const int start = static_cast<int>(sizeof(envelope)) + envelope.text_size;
  if (message.size() > INT_MAX) return false;
  if (message.piece_count() == 1) {
    return body.ParsePartialFromArray(message.piece(0).data() + start, static_cast<int>(message.size()) - start) &&
           body.IsInitialized();
  }
  MessageInput pieces(message);
  return pieces.Skip(start) && body.ParsePartialFromZeroCopyStream(&pieces) && body.IsInitialized();
}

}  // namespace cqpoll::detail
