// Calls on brpc's wire. This file writes the frames, and baidu_std_reader.cc reads them.
#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <climits>

#include "transport/adapters/protobuf/baidu_std.h"

namespace cqpoll::detail {
namespace baidu_std {
namespace {

using google::protobuf::io::CodedOutputStream;

// A varint may have leading zeros. The id and the timeout have as many as give them a fixed length, so that they can be
// filled in last. Each is the first field of its protobuf.
using PaddedId = std::array<std::uint8_t, 10>;
using PaddedTimeout = std::array<std::uint8_t, 5>;

template <class Padded>
Padded padded(std::uint64_t value) {
  Padded bytes{};
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(std::exchange(value, value >> 7) | 0x80);
  bytes.back() &= 0x7f;
  return bytes;
}

std::size_t size_of_number(std::uint64_t value) { return 1 + CodedOutputStream::VarintSize64(value); }
std::size_t size_of_bytes(std::size_t length) { return size_of_number(length) + length; }
std::size_t size_of_entry(const rpc::Metadata::value_type& entry) {
  return size_of_bytes(entry.first.size()) + size_of_bytes(entry.second.size());
}

// Also writes the start of a field that has a length.
void write_number(MessageWriter& writer, std::uint8_t tag, std::uint64_t value) {
  std::array<std::uint8_t, 1 + sizeof(PaddedId)> bytes{tag};
  writer.write(std::as_bytes(std::span(bytes.data(), CodedOutputStream::WriteVarint64ToArray(value, &bytes[1]))));
}

void write_text(MessageWriter& writer, std::uint8_t tag, std::string_view text) {
  write_number(writer, tag, text.size());
  writer.write(text);
}

// The field of the meta that makes a frame a request.
struct RequestField {
  static constexpr std::uint8_t kTag = kRequest;

  std::size_t size() const {
    return (has_timeout ? 1 + sizeof(PaddedTimeout) : 0) + size_of_bytes(service.size()) + size_of_bytes(method.size());
  }
  void write(MessageWriter& writer) const {
    if (has_timeout) {
      writer.write_value(kTimeoutMs);
      writer.write_value(padded<PaddedTimeout>(0));
    }
    write_text(writer, kServiceName, service);
    write_text(writer, kMethodName, method);
  }

  std::string_view service;
  std::string_view method;
  bool has_timeout = false;
};

// The same for a response.
struct ResponseField {
  static constexpr std::uint8_t kTag = kResponse;

  std::size_t size() const {
    return size_of_number(static_cast<std::uint64_t>(code)) + (text.empty() ? 0 : size_of_bytes(text.size()));
  }
  void write(MessageWriter& writer) const {
    write_number(writer, kErrorCode, static_cast<std::uint64_t>(code));
    if (!text.empty()) write_text(writer, kErrorText, text);
  }

  std::int64_t code = 0;
  std::string_view text;
};

// A handler's own code must not read as success, nor as a refusal, which would say that the call has not run.
std::int32_t code_of(const Failure& failure) {
  switch (failure.status) {
    case Status::failed:
      if (failure.application_code != 0 && !refusal_of(failure.application_code)) return failure.application_code;
      break;
    case Status::ok:
    case Status::replies_unread: break;
    case Status::reply_too_large: return bad_response;
    case Status::no_such_service: return no_service;
    case Status::no_such_method: return no_method;
    case Status::bad_request: return bad_request;
    case Status::expired: return timed_out;
    case Status::connection_full: return overcrowded;
    case Status::out_of_memory:
    case Status::overloaded:
    case Status::dropped: return limit_reached;
    case Status::draining:
    case Status::stopping: return stopping;
  }
  return internal;
}

class BaiduStdCodec final : public Codec {
 public:
  Message encode_request(const RequestHead& head, const Contents& contents) const override {
    const RequestField field{head.method.service()->full_name(), head.method.name(), head.has_timeout};
    return encode(0, field, &contents.body, contents.metadata, contents.attachment);
  }

  void stamp(Message& request, std::uint64_t call, std::uint32_t timeout_ms) const override {
    auto* next = reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(request.piece(0).data()));
    next = std::ranges::copy(padded<PaddedId>(call), next + sizeof(FrameHeader) + 1).out;
    if (timeout_ms == 0) return;
    ++next;  // the request's tag, which its length follows
    while (*next >= 0x80) ++next;
    std::ranges::copy(padded<PaddedTimeout>(timeout_ms), next + 2);
  }

  // Unless its built-in services are turned off, a brpc server has this method, and so counts no error.
  Message encode_probe() const override { return encode(kProbeId, RequestField{"brpc.health", "default_method"}); }

  Message encode_reply(std::uint64_t call, const Contents& contents) const override {
    return encode(call, ResponseField(), &contents.body, contents.metadata, contents.attachment);
  }

  Message encode_failure(std::uint64_t call, const Failure& failure) const override {
    return encode(call, ResponseField{code_of(failure), failure.text.substr(0, kMaxTextSize)}, nullptr,
                  failure.metadata);
  }

  bool decode(const Message& message, Header& header, std::string& storage) const override {
    return read_frame(message, header, storage);
  }

  bool has_short_names() const override { return true; }

 private:
  template <class Field>
  static Message encode(std::uint64_t call, const Field& field, const google::protobuf::Message* body = nullptr,
                        const rpc::Metadata* metadata = nullptr, const Message* attachment = nullptr) {
    const std::size_t body_size = body != nullptr ? checked_size(*body) : 0;
    const std::size_t attachment_size = attachment != nullptr ? attachment->size() : 0;
    std::size_t meta_size = 1 + sizeof(PaddedId) + size_of_bytes(field.size());
    if (attachment != nullptr) meta_size += size_of_number(attachment_size);
    if (metadata != nullptr) {
      checked_size(*metadata);
      for (const auto& entry : *metadata) meta_size += size_of_bytes(size_of_entry(entry));
    }
    const std::size_t size = sizeof(FrameHeader) + meta_size + body_size;
    if (size + attachment_size > INT_MAX) throw Error(Errc::message_too_large, "a baidu_std frame is at most 2 GiB");

    FrameHeader header;
    header.body_size = static_cast<std::uint32_t>(meta_size + body_size + attachment_size);
    header.meta_size = static_cast<std::uint32_t>(meta_size);
    MessageWriter writer(size);
    writer.write_value(header);
    writer.write_value(kCorrelationId);
    writer.write_value(padded<PaddedId>(call));
    write_number(writer, Field::kTag, field.size());
    field.write(writer);
    if (attachment != nullptr) write_number(writer, kAttachmentSize, attachment_size);
    if (metadata != nullptr) write_user_fields(writer, *metadata);
    if (body != nullptr) writer.write_body(*body, body_size);
    Message frame = writer.take();
    if (attachment != nullptr) frame.append(*attachment);
    return frame;
  }

  static void write_user_fields(MessageWriter& writer, const rpc::Metadata& metadata) {
    for (const auto& entry : metadata) {
      write_number(writer, kUserField, size_of_entry(entry));
      write_text(writer, kKey, entry.first);
      write_text(writer, kValue, entry.second);
    }
  }
};

}  // namespace
}  // namespace baidu_std

const Codec& baidu_std_codec() {
  static constexpr baidu_std::BaiduStdCodec kCodec;
  return kCodec;
}

}  // namespace cqpoll::detail
