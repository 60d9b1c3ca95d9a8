// Checks a baidu_std frame, and reads its meta.
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <utility>

#include "transport/adapters/protobuf/baidu_std.h"

namespace cqpoll::detail::baidu_std {
namespace {

constexpr std::size_t kLargestMeta = 4 << 20;

// Every call that returns a bool returns false if the meta is malformed.
class MetaReader {
 public:
  MetaReader(const Message& frame, Header& header, std::string& text)
      : pieces_(frame, sizeof(FrameHeader)), header_(header), text_(text) {}

  bool read(std::size_t meta_size) {
    text_.clear();
    header_.kind = Header::Kind::reply;
    if (!read_fields(static_cast<int>(meta_size), &MetaReader::read_field_of_meta)) return false;
    header_.text = std::string_view(text_).substr(0, kMaxTextSize);
    if (header_.kind == Header::Kind::reply && header_.application_code != 0) note_failure();
    return true;
  }
  std::int32_t attachment_size() const { return attachment_size_; }

 private:
  using ReadField = bool (MetaReader::*)(std::uint32_t tag);

  bool read_fields(int size, ReadField read_field) {
    const auto outer = input_.PushLimit(size);
    while (input_.BytesUntilLimit() > 0) {
      const std::uint32_t tag = input_.ReadTag();
      if (tag == 0 || !(this->*read_field)(tag)) return false;
    }
    input_.PopLimit(outer);
    return true;
  }
  bool read_length(int& length) { return input_.ReadVarintSizeAsInt(&length) && length <= input_.BytesUntilLimit(); }
  bool read_nested(ReadField read_field) {
    int length = 0;
    return read_length(length) && read_fields(length, read_field);
  }
  template <class Number>
  bool read_number(Number& number) {
    std::uint64_t bits = 0;
    if (!input_.ReadVarint64(&bits)) return false;
    number = static_cast<Number>(bits);
    return true;
  }
  // Inserts at most `most` bytes of the field into `text`, at `place`. Nothing is stored of the rest.
  bool read_text(std::string& text, std::size_t place, std::size_t most) {
    int length = 0;
    if (!read_length(length)) return false;
    const auto kept = static_cast<int>(std::min(static_cast<std::size_t>(length), most));
    text.insert(place, static_cast<std::size_t>(kept), '\0');
    return input_.ReadRaw(text.data() + place, kept) && input_.Skip(length - kept);
  }
  bool skip(std::uint32_t tag) { return google::protobuf::internal::WireFormatLite::SkipField(&input_, tag); }

  bool read_field_of_meta(std::uint32_t tag) {
    switch (tag) {
      case kRequest: return read_request();
      case kResponse: return read_nested(&MetaReader::read_field_of_response);
      case kCorrelationId: return read_number(header_.call);
      case kAttachmentSize: return read_number(attachment_size_);
      case kUserField: return read_user_field();
      case kCompressType: return require_zero("cqpoll supports no compression; leave the compress type at none");
      case kContentType: return require_zero("cqpoll supports only protobuf as the content type");
      case kChecksumType: return require_zero("cqpoll supports no checksum; leave the checksum type at none");
      case kChunkInfo: header_.unsupported = "cqpoll does not support chunks"; break;
      case kStreamSettings: header_.unsupported = "cqpoll does not support streaming RPC; use an attachment"; break;
      default: break;
    }
    return skip(tag);
  }

  bool require_zero(const char* unsupported) {
    std::int32_t value = 0;
    if (!read_number(value)) return false;
    if (value != 0) header_.unsupported = unsupported;
    return true;
  }

  // The text becomes the service's name, a dot and the method's name, in whichever order the two come.
  bool read_request() {
    if (header_.kind != Header::Kind::request) text_.assign(1, '.');
    header_.kind = Header::Kind::request;
    return read_nested(&MetaReader::read_field_of_request);
  }

  bool read_field_of_request(std::uint32_t tag) {
    if (tag == kServiceName) {
      if (std::exchange(has_service_name_, true)) return false;  // each would move the method's name
      const std::size_t rest = text_.size();
      const bool is_read = read_text(text_, 0, kMaxTextSize);
      dot_ = text_.size() - rest;
      return is_read;
    }
    if (tag == kMethodName) {
      text_.resize(dot_ + 1);
      return read_text(text_, dot_ + 1, kMaxTextSize);
    }
    if (tag != kTimeoutMs) return skip(tag);
    std::int32_t timeout_ms = 0;
    if (!read_number(timeout_ms)) return false;
    header_.timeout_ms = static_cast<std::uint32_t>(std::max(timeout_ms, 0));
    return true;
  }

  bool read_field_of_response(std::uint32_t tag) {
    if (tag == kErrorCode) return read_number(header_.application_code);
    if (tag != kErrorText || header_.kind == Header::Kind::request) return skip(tag);
    text_.clear();
    return read_text(text_, 0, kMaxTextSize);
  }

  bool read_user_field() {
    key_.clear();
    value_.clear();
    if (!read_nested(&MetaReader::read_field_of_user_field)) return false;
    metadata_bytes_ += key_.size() + value_.size();
    if (metadata_bytes_ > rpc::kMaxMetadataBytes || header_.metadata.size() == rpc::kMaxMetadataEntries) {
      header_.unsupported = "cqpoll takes at most 1024 user fields and 256 KiB of them; put more in an attachment";
    } else {
      header_.metadata[std::move(key_)] = std::move(value_);
    }
    return true;
  }

  bool read_field_of_user_field(std::uint32_t tag) {
    if (tag != kKey && tag != kValue) return skip(tag);
    std::string& text = tag == kKey ? key_ : value_;
    text.clear();
    return read_text(text, 0, rpc::kMaxMetadataBytes + 1);
  }

  void note_failure() {
    const std::optional<Errc> refusal = refusal_of(header_.application_code);
    header_.kind = refusal ? Header::Kind::refusal : Header::Kind::failure;
    header_.code = refusal.value_or(header_.application_code == timed_out ? Errc::timed_out : Errc::call_failed);
  }

  MessageInput pieces_;
  google::protobuf::io::CodedInputStream input_{&pieces_};
  Header& header_;
  std::string& text_;
  bool has_service_name_ = false;
  std::size_t dot_ = 0;  // its place in the text of a request
  std::int32_t attachment_size_ = 0;
  std::string key_;
  std::string value_;
  std::size_t metadata_bytes_ = 0;
};

}  // namespace

// The transport has checked the magic, and that the message is as long as its header says.
bool read_frame(const Message& frame, Header& header, std::string& storage) {
  FrameHeader sizes;
  if (frame.copy_to(std::as_writable_bytes(std::span(&sizes, 1))) != sizeof(sizes)) return false;
  const std::size_t meta_size = sizes.meta_size.value();
  if (meta_size > std::min(frame.size() - sizeof(sizes), kLargestMeta)) return false;
  MetaReader reader(frame, header, storage);
  if (!reader.read(meta_size)) return false;

  header.body = {sizeof(sizes) + meta_size, frame.size() - sizeof(sizes) - meta_size};
  const auto attachment_size = static_cast<std::size_t>(reader.attachment_size());
  if (attachment_size > header.body.size) {
    header.unsupported = "its attachment_size is negative, or larger than the frame";
  } else {
    header.body.size -= attachment_size;
  }
  return true;
}

}  // namespace cqpoll::detail::baidu_std
