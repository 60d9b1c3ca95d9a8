#include "transport/brpc/brpc_hello.h"

#include <algorithm>
#include <array>
#include <boost/endian/buffers.hpp>

#include "runtime/log.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

using Big16 = boost::endian::big_uint16_buf_t;
using Big32 = boost::endian::big_uint32_buf_t;

constexpr std::string_view kFrameMagic = "PRPC";
constexpr std::string_view kFixedMagic = "RDMA";
constexpr std::string_view kProtobufMagic = "RDM3";
constexpr std::size_t kMagicBytes = 4;
constexpr std::size_t kFrameHeaderBytes = 12;
constexpr std::size_t kPreambleBytes = 8;  // of either hello; it says how long the hello is

// Version 2, after its magic.
struct FixedFields {
  Big16 length;  // of the whole hello
  Big16 hello_version;
  Big16 implementation_version;
  Big32 block_size;
  Big16 send_depth;
  Big16 receive_depth;
  Big16 lid;
  IpAddress gid;
  Big32 qp_number;
};
constexpr std::size_t kFixedHelloBytes = 40;
static_assert(kMagicBytes + sizeof(FixedFields) == kFixedHelloBytes);

// Version 3 is one small protobuf, which is not worth making the transport depend on that library.
enum ProtobufField : std::uint8_t { block_size = 1, send_depth, receive_depth, lid, gid, qp_number };
enum ProtobufType : std::uint8_t { varint = 0, fixed64 = 1, with_length = 2, fixed32 = 5 };

void require_of_hello(bool condition, const char* what) {
  if (!condition) throw Error(Errc::protocol_error, std::string("the peer's brpc hello ") + what);
}

std::string_view take_bytes(std::string_view& bytes, std::uint64_t count) {
  require_of_hello(count <= bytes.size(), "is cut short");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::uint64_t take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (unsigned shift = 0;; shift += 7) {
    require_of_hello(shift < 64, "has a number that is too long");
    const auto byte = static_cast<std::uint8_t>(take_bytes(bytes, 1)[0]);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
}

std::string varint_field(ProtobufField field, std::uint32_t value) {
  std::string bytes(1, static_cast<char>(field << 3 | varint));
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes += static_cast<char>(value);
}

std::optional<BrpcHello::Offer> read_protobuf(std::string_view bytes) {
  std::array<std::uint32_t, qp_number + 1> numbers{};
  std::string_view address;
  while (!bytes.empty()) {
    const std::uint64_t tag = take_varint(bytes);
    const std::uint64_t field = tag >> 3;
    const std::uint64_t type = tag & 7;
    if (type == varint) {
      const auto value = static_cast<std::uint32_t>(take_varint(bytes));
      if (field < numbers.size()) numbers[field] = value;
    } else if (type == with_length) {
      const std::string_view value = take_bytes(bytes, take_varint(bytes));
      if (field == gid) address = value;
    } else {
      require_of_hello(type == fixed32 || type == fixed64, "has a field of an unknown type");
      take_bytes(bytes, type == fixed32 ? 4 : 8);
    }
  }
  if (address.size() != sizeof(IpAddress) || numbers[lid] > UINT16_MAX) return std::nullopt;
  return BrpcHello::Offer{numbers[block_size],
                          numbers[send_depth],
                          numbers[receive_depth],
                          static_cast<std::uint16_t>(numbers[lid]),
                          load<IpAddress>(address.data()),
                          numbers[qp_number]};
}

std::optional<BrpcHello::Offer> read_fixed_fields(std::string_view bytes) {
  const auto fields = load<FixedFields>(bytes.data());
  if (fields.hello_version.value() != 2 || fields.implementation_version.value() != 1) return std::nullopt;
  return BrpcHello::Offer{fields.block_size.value(),
                          fields.send_depth.value(),
                          fields.receive_depth.value(),
                          fields.lid.value(),
                          fields.gid,
                          fields.qp_number.value()};
}

// Of a hello whose preamble is whole.
std::size_t length_of_hello(std::string_view bytes) {
  if (bytes.starts_with(kProtobufMagic)) {
    const std::uint32_t length = load<Big32>(&bytes[kMagicBytes]).value();
    require_of_hello(length >= 1 && length <= 8192, "must have from 1 to 8192 bytes");
    return kPreambleBytes + length;
  }
  const std::uint16_t length = load<Big16>(&bytes[kMagicBytes]).value();
  require_of_hello(length >= kFixedHelloBytes && length <= 4096, "must have from 40 to 4096 bytes");
  return length;
}

std::uint64_t size_of_baidu_std_frame(const std::byte* header) {
  if (std::string_view(reinterpret_cast<const char*>(header), kMagicBytes) != kFrameMagic) return 0;
  return kFrameHeaderBytes + load<Big32>(header + kMagicBytes).value();
}

}  // namespace

const ForeignWire& brpc_wire() {
  static constexpr ForeignWire kWire{Wire::brpc, kFrameHeaderBytes, size_of_baidu_std_frame};
  return kWire;
}

bool BrpcHello::Offer::is_valid() const {
  return block_size >= kLeastBlockSize && std::min(send_depth, receive_depth) >= kLeastDepth && qp_number != 0 &&
         qp_number >> 24 == 0;
}

// A side declines with zeros in every field.
std::string encode(const BrpcHello& hello) {
  const BrpcHello::Offer offer = hello.offer.value_or(BrpcHello::Offer());
  if (hello.version == BrpcHello::Version::protobuf) {
    const std::string body = varint_field(block_size, offer.block_size) + varint_field(send_depth, offer.send_depth) +
                             varint_field(receive_depth, offer.receive_depth) + varint_field(lid, offer.lid) +
                             std::string{gid << 3 | with_length, sizeof(IpAddress)} + bytes_of(offer.gid) +
                             varint_field(qp_number, offer.qp_number);
    return std::string(kProtobufMagic) + bytes_of(Big32(static_cast<std::uint32_t>(body.size()))) + body;
  }
  const auto big16 = [](std::size_t value) {
    return Big16(static_cast<std::uint16_t>(std::min<std::size_t>(value, UINT16_MAX)));
  };
  return std::string(kFixedMagic) +
         bytes_of(FixedFields{big16(kFixedHelloBytes), big16(hello.offer ? 2 : 0), big16(hello.offer ? 1 : 0),
                              Big32(offer.block_size), big16(offer.send_depth), big16(offer.receive_depth),
                              big16(offer.lid), offer.gid, Big32(offer.qp_number)});
}

bool BrpcHelloReader::may_begin_with(std::string_view bytes) {
  const std::string_view start = bytes.substr(0, kMagicBytes);
  return !start.empty() &&
         (kFrameMagic.starts_with(start) || kFixedMagic.starts_with(start) || kProtobufMagic.starts_with(start));
}

bool BrpcHelloReader::has_magic() const { return received_.size() >= kMagicBytes && may_begin_with(received_); }

bool BrpcHelloReader::begins_frame() const { return received_.starts_with(kFrameMagic); }

std::size_t BrpcHelloReader::bytes_wanted() const {
  if (begins_frame()) return 0;
  return (received_.size() < kPreambleBytes ? kPreambleBytes : length_of_hello(received_)) - received_.size();
}

void BrpcHelloReader::feed(std::string_view bytes) {
  received_ += bytes;
  if (!may_begin_with(received_)) {
    throw Error(Errc::protocol_error,
                "the peer speaks neither cqpoll nor brpc: its first bytes are " + in_quotes(received_));
  }
}

BrpcHello BrpcHelloReader::hello() const {
  const std::string_view bytes = received_;
  BrpcHello hello = bytes.starts_with(kProtobufMagic)
                        ? BrpcHello{BrpcHello::Version::protobuf, read_protobuf(bytes.substr(kPreambleBytes))}
                        : BrpcHello{BrpcHello::Version::fixed_fields, read_fixed_fields(bytes.substr(kMagicBytes))};
  if (hello.offer && !hello.offer->is_valid()) hello.offer.reset();
  return hello;
}

}  // namespace cqpoll::detail
