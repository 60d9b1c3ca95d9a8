#pragma once

// The numbers of brpc's baidu_std protocol; docs/brpc.md says how cqpoll uses them. The meta of a frame is a protobuf,
// which is written and read field by field. So building the adapter needs no protoc, and a program may link brpc too.
#include <boost/endian/buffers.hpp>
#include <cstdint>

#include "transport/adapters/protobuf/codec.h"

namespace cqpoll::detail::baidu_std {

struct FrameHeader {
  std::array<char, 4> magic{'P', 'R', 'P', 'C'};
  boost::endian::big_uint32_buf_t body_size{0};  // of the meta, the payload and the attachment
  boost::endian::big_uint32_buf_t meta_size{0};
};
static_assert(sizeof(FrameHeader) == 12);

constexpr std::uint8_t number_tag(unsigned field) { return static_cast<std::uint8_t>(field << 3); }
constexpr std::uint8_t bytes_tag(unsigned field) { return static_cast<std::uint8_t>(field << 3 | 2); }

// The fields of the meta.
inline constexpr std::uint8_t kRequest = bytes_tag(1);
inline constexpr std::uint8_t kResponse = bytes_tag(2);
inline constexpr std::uint8_t kCompressType = number_tag(3);
inline constexpr std::uint8_t kCorrelationId = number_tag(4);
inline constexpr std::uint8_t kAttachmentSize = number_tag(5);
inline constexpr std::uint8_t kChunkInfo = bytes_tag(6);
inline constexpr std::uint8_t kStreamSettings = bytes_tag(8);
inline constexpr std::uint8_t kUserField = bytes_tag(9);
inline constexpr std::uint8_t kContentType = number_tag(10);
inline constexpr std::uint8_t kChecksumType = number_tag(11);
// Of its request, its response, and each of its user fields.
inline constexpr std::uint8_t kServiceName = bytes_tag(1);
inline constexpr std::uint8_t kMethodName = bytes_tag(2);
inline constexpr std::uint8_t kTimeoutMs = number_tag(8);
inline constexpr std::uint8_t kErrorCode = number_tag(1);
inline constexpr std::uint8_t kErrorText = bytes_tag(2);
inline constexpr std::uint8_t kKey = bytes_tag(1);
inline constexpr std::uint8_t kValue = bytes_tag(2);

enum ErrorCode : std::int32_t {
  no_service = 1001,
  no_method = 1002,
  bad_request = 1003,
  timed_out = 1008,
  overcrowded = 1011,
  internal = 2001,
  bad_response = 2002,
  stopping = 2003,
  limit_reached = 2004,
};

// The code that a client takes for a refusal, or nothing if a handler may have run.
inline std::optional<Errc> refusal_of(std::int32_t code) {
  if (code == no_service || code == no_method) return Errc::no_such_method;
  if (code == overcrowded || code == limit_reached) return Errc::overloaded;
  return code == stopping ? std::optional(Errc::draining) : std::nullopt;
}

// See Codec::decode().
bool read_frame(const Message& frame, Header& header, std::string& storage);

}  // namespace cqpoll::detail::baidu_std
