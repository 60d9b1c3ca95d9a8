#pragma once

#include <google/protobuf/descriptor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/message_io.h"
#include "transport/adapters/protobuf/status.h"

namespace cqpoll::detail {

// The bit of ConnectionInfo::features for attachments, metadata, application codes, method numbers, and the codes and
// the notice of overload and draining.
inline constexpr std::uint32_t kRpcExtensions = 1;

// A method's name or an error's text is cut off at this length.
inline constexpr std::size_t kMaxTextSize = 0xffff;
// The id of a probe, which no call ever has.
inline constexpr std::uint64_t kProbeId = INT64_MAX;

// What a request or a reply carries. It refers to the application's objects.
struct Contents {
  bool is_plain() const { return metadata == nullptr && attachment == nullptr; }
  std::size_t attachment_size() const { return attachment != nullptr ? attachment->size() : 0; }

  const google::protobuf::Message& body;
  const rpc::Metadata* metadata = nullptr;  // this and the next are null if they would be empty
  const Message* attachment = nullptr;
};

template <class Part>
const Part* unless_empty(const Part& part) {
  return part.empty() ? nullptr : &part;
}

struct RequestHead {
  const google::protobuf::MethodDescriptor& method;
  std::uint8_t method_number = 0;  // see MethodNumbers; 0 means none
  bool has_timeout = false;
};

// Why a server's call has no reply.
struct Failure {
  Status status;
  std::string_view text;
  std::int32_t application_code = 0;
  const rpc::Metadata* metadata = nullptr;
};

// What a peer's message says, apart from its protobuf and its attachment.
struct Header {
  // A client sends the first two kinds and the last, and a server the others. A refusal means that no handler ran.
  enum class Kind : std::uint8_t { request, cancel, reply, failure, refusal, drain_notice, method_number };

  bool is_from_client() const { return kind <= Kind::cancel || kind == Kind::method_number; }

  Kind kind = Kind::request;
  std::uint8_t method_number = 0;  // see MethodNumbers; 0 means none
  std::uint64_t call = 0;
  std::uint32_t timeout_ms = 0;   // 0 means none
  Errc code = Errc::call_failed;  // this and the next are of a failure or a refusal
  std::int32_t application_code = 0;
  // The method's name after its service's and a dot, or the error's text. It points into the message or the storage.
  std::string_view text;
  BodyRange body;
  rpc::Metadata metadata;
  // Set if this call needs something that cqpoll does not support. The connection can go on.
  const char* unsupported = nullptr;
};

// The format of calls on one wire. Codecs are constants, and any thread may call them. A call that encodes serialises
// straight into the buffer pool and shares the attachment. It throws std::bad_alloc, and Error for contents that are
// incomplete or too large.
class Codec {
 public:
  // For a connection that has opened.
  static const Codec& of(const ConnectionInfo& connection);
  // For requests that are encoded before their connection is known.
  static const Codec& of(Wire wire);

  // The request must be stamped before it is sent, and may be stamped again once it has been refused.
  virtual Message encode_request(const RequestHead& head, const Contents& contents) const = 0;
  virtual void stamp(Message& request, std::uint64_t call, std::uint32_t timeout_ms) const = 0;
  // A request that any live server answers at once, without running a handler of the application's.
  virtual Message encode_probe() const = 0;
  virtual Message encode_reply(std::uint64_t call, const Contents& contents) const = 0;
  virtual Message encode_failure(std::uint64_t call, const Failure& failure) const = 0;
  // These two return nothing if the peer has no such message.
  virtual std::optional<Message> encode_cancel(std::uint64_t /*call*/) const { return std::nullopt; }
  virtual std::optional<Message> encode_drain_notice() const { return std::nullopt; }

  // Nothing in the message is trusted. Returns false if it is malformed. `header` must be fresh.
  virtual bool decode(const Message& message, Header& header, std::string& storage) const = 0;

  // Whether the peer takes contents that are not plain.
  virtual bool has_extensions() const { return true; }
  // Whether a client may leave the package out of a service's name.
  virtual bool has_short_names() const { return false; }

 protected:
  ~Codec() = default;

  // Both throw Error. The first returns the size of the body, and the second that of the keys and values.
  static std::size_t checked_size(const google::protobuf::Message& body);
  static std::size_t checked_size(const rpc::Metadata& metadata);
  static void check_size_without_attachment(std::size_t size);
};

const Codec& envelope_codec(bool has_extensions);
const Codec& baidu_std_codec();

}  // namespace cqpoll::detail
