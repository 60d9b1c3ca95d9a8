#pragma once

// An RPC's messages: a header, a method's name or an error's text, and a protobuf. docs/protocol.md has the layout.
#include <google/protobuf/message.h>

#include <optional>

#include "cqpoll/error.h"
#include "cqpoll/message.h"

namespace cqpoll::detail {

struct Envelope {
  enum class Kind : std::uint8_t { request = 0xc1, cancel, reply, failure, refusal };
  static constexpr std::size_t kLongestText = 0xffff;

  Kind kind = Kind::request;
  std::uint8_t code = 0;  // an Errc, for a failure or a refusal
  std::uint16_t text_size = 0;
  std::uint32_t timeout_ms = 0;
  std::uint64_t call = 0;
};
static_assert(sizeof(Envelope) == 16);

// Serialises straight into the pool. Longer text is cut. Throws Error for a body that cannot be sent.
Message seal(Envelope envelope, std::string_view text = {}, const google::protobuf::Message* body = nullptr);

// Sets the call of one that seal() has just made.
void number(Message& sealed, std::uint64_t call);

// Of a peer's message: nothing if it is too short for its header and text, or of an unknown kind.
std::optional<Envelope> envelope_of(const Message& message);
// Valid while the message and `spare` are.
std::string_view text_of(const Message& message, const Envelope& envelope, std::string& spare);
// Parses in place. Returns false if it is not a whole one of that type.
bool read_body(const Message& message, const Envelope& envelope, google::protobuf::Message& body);

}  // namespace cqpoll::detail
