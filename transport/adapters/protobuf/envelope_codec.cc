// Calls on cqpoll's own wire. A message has an envelope, a text, perhaps an extension with its metadata, a protobuf,
// and perhaps an attachment. docs/protocol.md has the layout.
#include <google/protobuf/io/coded_stream.h>

#include <tuple>

#include "transport/adapters/protobuf/envelope.h"

namespace cqpoll::detail {
namespace {

struct Extension {
  std::uint32_t metadata_entries = 0;
  std::int32_t application_code = 0;
  std::uint64_t attachment_size = 0;
};

// It comes before the key and the value of each entry of the metadata.
struct EntrySizes {
  std::uint32_t key = 0;
  std::uint32_t value = 0;
};

// A client of the first release gets the nearest of the codes that it knows.
Errc errc_of(Status status, bool has_extensions) {
  switch (status) {
    case Status::ok:
    case Status::failed: break;
    case Status::reply_too_large: return Errc::message_too_large;
    case Status::replies_unread:
    case Status::connection_full:
    case Status::out_of_memory: return Errc::would_block;
    case Status::no_such_service:
    case Status::no_such_method: return Errc::no_such_method;
    case Status::bad_request: return Errc::protocol_error;
    case Status::expired: return Errc::timed_out;
    case Status::overloaded: return has_extensions ? Errc::overloaded : Errc::would_block;
    case Status::draining: return has_extensions ? Errc::draining : Errc::closed;
    case Status::dropped:
    case Status::stopping: return Errc::closed;
  }
  return Errc::call_failed;
}

// A server may report only these codes. The other codes describe this side, so a peer must not be able to claim them.
Errc reported_errc(std::uint8_t number, Header::Kind kind) {
  const auto code = static_cast<Errc>(number);
  if (kind == Header::Kind::refusal && (code == Errc::overloaded || code == Errc::draining)) return code;
  for (const Errc known : {Errc::no_such_method, Errc::would_block, Errc::protocol_error, Errc::message_too_large,
                           Errc::timed_out, Errc::closed}) {
    if (code == known) return code;
  }
  return Errc::call_failed;
}

// The header's body must begin with the extension, and is left with the protobuf.
bool read_extension(const Message& message, Header& header) {
  MessageInput pieces(message, header.body.start);
  google::protobuf::io::CodedInputStream input(&pieces);
  Extension extension;
  if (!input.ReadRaw(&extension, sizeof(extension)) || extension.metadata_entries > rpc::kMaxMetadataEntries)
    return false;
  std::size_t bytes = 0;
  for (std::uint32_t index = 0; index < extension.metadata_entries; ++index) {
    EntrySizes sizes;
    if (!input.ReadRaw(&sizes, sizeof(sizes))) return false;
    bytes += std::size_t{sizes.key} + sizes.value;
    std::string key;
    if (bytes > rpc::kMaxMetadataBytes || !input.ReadString(&key, static_cast<int>(sizes.key)) ||
        !input.ReadString(&header.metadata[std::move(key)], static_cast<int>(sizes.value))) {
      return false;
    }
  }
  const auto length = static_cast<std::size_t>(input.CurrentPosition());
  if (extension.attachment_size > header.body.size - length) return false;
  header.application_code = extension.application_code;
  header.body = {header.body.start + length, header.body.size - length - extension.attachment_size};
  return true;
}

class EnvelopeCodec final : public Codec {
 public:
  constexpr explicit EnvelopeCodec(bool has_extensions) : has_extensions_(has_extensions) {}

  Message encode_request(const RequestHead& head, const Contents& contents) const override {
    Envelope envelope = Envelope::of(Header::Kind::request, 0);
    envelope.code = head.method_number;
    const std::string_view name = head.method_number == 0 ? head.method.full_name() : std::string_view();
    if (name.empty() && contents.is_plain()) return encode_plain(envelope, contents.body);
    return encode(envelope, name, {&contents.body, contents.metadata, contents.attachment});
  }

  void stamp(Message& request, std::uint64_t call, std::uint32_t timeout_ms) const override {
    auto* envelope = const_cast<std::byte*>(request.piece(0).data());
    std::memcpy(envelope + offsetof(Envelope, timeout_ms), &timeout_ms, sizeof(timeout_ms));
    std::memcpy(envelope + offsetof(Envelope, call), &call, sizeof(call));
  }

  Message encode_probe() const override { return encode(Envelope::of(Header::Kind::request, kProbeId), {}, {}); }

  // A client of the first release cannot ask for metadata, and so does not miss it. It would miss an attachment.
  Message encode_reply(std::uint64_t call, const Contents& contents) const override {
    if (contents.is_plain()) return encode_plain(Envelope::of(Header::Kind::reply, call), contents.body);
    if (contents.attachment != nullptr && !has_extensions_) {
      throw Error(Errc::protocol_error, "the client's release of cqpoll takes no attachment; upgrade the client");
    }
    return encode(Envelope::of(Header::Kind::reply, call), {},
                  {&contents.body, has_extensions_ ? contents.metadata : nullptr, contents.attachment});
  }

  Message encode_failure(std::uint64_t call, const Failure& failure) const override {
    Envelope envelope = Envelope::of(is_refusal(failure.status) ? Header::Kind::refusal : Header::Kind::failure, call);
    envelope.code = static_cast<std::uint8_t>(errc_of(failure.status, has_extensions_));
    return encode(
        envelope, failure.text,
        has_extensions_ ? Parts{.metadata = failure.metadata, .application_code = failure.application_code} : Parts());
  }

  std::optional<Message> encode_cancel(std::uint64_t call) const override {
    return encode(Envelope::of(Header::Kind::cancel, call), {}, {});
  }

  std::optional<Message> encode_drain_notice() const override {
    if (!has_extensions_) return std::nullopt;
    return encode(Envelope::of(Header::Kind::drain_notice, 0), {}, {});
  }

  bool decode(const Message& message, Header& header, std::string& storage) const override {
    Envelope envelope;
    if (message.size() < sizeof(envelope)) return false;
    const std::span<const std::byte> first = message.piece(0);
    if (first.size() >= sizeof(envelope)) [[likely]] {
      std::memcpy(&envelope, first.data(), sizeof(envelope));
    } else {
      message.copy_to(std::as_writable_bytes(std::span(&envelope, 1)));
    }
    const bool is_extended = has_extensions_ && (envelope.kind & Envelope::kExtended) != 0;
    const auto kind =
        static_cast<std::uint8_t>(envelope.kind - (is_extended ? Envelope::kExtended : 0) - Envelope::kFirstKind);
    const std::size_t end_of_text = sizeof(envelope) + envelope.text_size;
    header.kind = Header::Kind{kind};
    if (header.kind > (has_extensions_ ? Header::Kind::method_number : Header::Kind::refusal) ||
        message.size() < end_of_text)
      return false;

    header.call = envelope.call;
    header.timeout_ms = envelope.timeout_ms;
    if (header.kind == Header::Kind::failure || header.kind == Header::Kind::refusal) {
      header.code = reported_errc(envelope.code, header.kind);
    } else if (has_extensions_) {
      header.method_number = envelope.code;
    }
    if (first.size() >= end_of_text) [[likely]] {
      header.text = {reinterpret_cast<const char*>(first.data() + sizeof(envelope)), envelope.text_size};
    } else {
      storage.resize(envelope.text_size);
      message.copy_to(std::as_writable_bytes(std::span(storage)), sizeof(envelope));
      header.text = storage;
    }
    header.body = {end_of_text, message.size() - end_of_text};
    return !is_extended || read_extension(message, header);
  }

  bool has_extensions() const override { return has_extensions_; }

 private:
  // What follows the text. A message that needs no extension gets none, so that the first release can read it.
  struct Parts {
    const google::protobuf::Message* body = nullptr;
    const rpc::Metadata* metadata = nullptr;
    const Message* attachment = nullptr;
    std::int32_t application_code = 0;
  };

  // Most messages are only an envelope and a protobuf, and fit in one block. They have a shorter path.
  [[gnu::always_inline]] static Message encode_plain(const Envelope& envelope, const google::protobuf::Message& body) {
    constexpr std::size_t kFitsInOnePiece = 32 * 1024;
    const std::size_t body_size = checked_size(body);
    if (body_size > kFitsInOnePiece) [[unlikely]] {
      return encode(envelope, {}, {&body});
    }
    return in_one_piece(envelope, body, body_size);
  }

  [[gnu::always_inline]] static Message in_one_piece(const Envelope& envelope, const google::protobuf::Message& body,
                                                     std::size_t body_size) {
    Message message;
    std::byte* const place = message.extend(sizeof(envelope) + body_size).data();
    std::memcpy(place, &envelope, sizeof(envelope));
    std::ignore = body.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(place + sizeof(envelope)));
    return message;
  }

  static Message encode(Envelope envelope, std::string_view text, const Parts& parts) {
    text = text.substr(0, kMaxTextSize);
    envelope.text_size = static_cast<std::uint16_t>(text.size());
    const std::size_t body_size = parts.body != nullptr ? checked_size(*parts.body) : 0;
    std::size_t size = sizeof(envelope) + text.size() + body_size;
    const bool is_extended = parts.metadata != nullptr || parts.attachment != nullptr || parts.application_code != 0;
    if (is_extended) {
      envelope.kind += Envelope::kExtended;
      size += sizeof(Extension);
      if (parts.metadata != nullptr)
        size += checked_size(*parts.metadata) + parts.metadata->size() * sizeof(EntrySizes);
    }
    check_size_without_attachment(size);

    MessageWriter writer(size);
    writer.write_value(envelope);
    writer.write(text);
    if (is_extended) write_extension(writer, parts);
    if (parts.body != nullptr) writer.write_body(*parts.body, body_size);
    Message message = writer.take();
    if (parts.attachment != nullptr) message.append(*parts.attachment);
    return message;
  }

  static void write_extension(MessageWriter& writer, const Parts& parts) {
    writer.write_value(Extension{parts.metadata != nullptr ? static_cast<std::uint32_t>(parts.metadata->size()) : 0,
                                 parts.application_code, parts.attachment != nullptr ? parts.attachment->size() : 0});
    if (parts.metadata == nullptr) return;
    for (const auto& [key, value] : *parts.metadata) {
      writer.write_value(EntrySizes{static_cast<std::uint32_t>(key.size()), static_cast<std::uint32_t>(value.size())});
      writer.write(key);
      writer.write(value);
    }
  }

  const bool has_extensions_;
};

}  // namespace

const Codec& envelope_codec(bool has_extensions) {
  static constexpr EnvelopeCodec kOfFirstRelease(false);
  static constexpr EnvelopeCodec kWithExtensions(true);
  return has_extensions ? kWithExtensions : kOfFirstRelease;
}

}  // namespace cqpoll::detail
