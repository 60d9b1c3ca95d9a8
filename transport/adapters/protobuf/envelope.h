#pragma once

// The wire format of RPC. Each message has three parts: the envelope, which is a fixed header; the text, which is a
// method's name or an error's reason; and the body, which is a protobuf. docs/protocol.md has the layout.
#include <google/protobuf/message.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cqpoll/error.h"
#include "cqpoll/message.h"

namespace cqpoll::detail {

struct Envelope {
  // A client sends the first two kinds, and a server sends the other three. A refusal means that no handler ran.
  enum class Kind : std::uint8_t { request = 0xc1, cancel, reply, failure, refusal };
  static constexpr std::size_t kMaxTextSize = 0xffff;

  Kind kind = Kind::request;
  std::uint8_t code = 0;  // an Errc, for a failure or a refusal
  std::uint16_t text_size = 0;
  std::uint32_t timeout_ms = 0;
  std::uint64_t call = 0;
};
static_assert(sizeof(Envelope) == 16);

// Serialises straight into the buffer pool, and sets the envelope's `text_size`. Text beyond kMaxTextSize is cut off.
// Throws Error if the body lacks required fields or is too large.
Message encode_message(Envelope envelope, std::string_view text = {}, const google::protobuf::Message* body = nullptr);

// For a failure or a refusal.
inline Message encode_error(Envelope::Kind kind, std::uint64_t call, Errc code, std::string_view reason) {
  return encode_message({.kind = kind, .code = static_cast<std::uint8_t>(code), .call = call}, reason);
}

// Overwrites the call id in a message that encode_message() has just made.
void set_call_id(Message& encoded, std::uint64_t call);

// Checks a peer's message. Returns nothing if the message is too short for its envelope and text, or if its kind is
// unknown. The next two functions need an envelope that this function returned.
std::optional<Envelope> read_envelope(const Message& message);
// The result points into `message`, or into `storage` if the text does not lie in the first piece.
std::string_view read_text(const Message& message, const Envelope& envelope, std::string& storage);
// Parses the body without copying the message. Returns false unless the bytes are a complete protobuf of `body`'s type.
bool read_body(const Message& message, const Envelope& envelope, google::protobuf::Message& body);

}  // namespace cqpoll::detail
