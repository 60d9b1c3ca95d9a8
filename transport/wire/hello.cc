#include "transport/wire/hello.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "runtime/log.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

constexpr std::string_view kMagic = "CQPL";
constexpr std::size_t kLongestBody = 8192;
constexpr std::size_t kLongestPathName = 80;

struct Preamble {
  std::array<char, 4> magic{};
  std::uint8_t version = kWireVersion;
  std::uint8_t refused = 0;
  std::uint16_t body_length = 0;
};

// The body is a list of fields. A reader skips unknown fields, and extra bytes at the end of a known field, so that
// later versions can add both.
enum class Field : std::uint16_t { limits = 1, link, takes_tcp, why_no_link, data, other_backend, features, path };

struct FieldHeader {
  Field field{};
  std::uint16_t length = 0;
};

struct Limits {
  std::uint32_t window = 0;
  std::uint32_t buffer_size = 0;
  std::uint64_t max_message_size = 0;
};
static_assert(sizeof(Preamble) == 8 && sizeof(FieldHeader) == 4 && sizeof(Limits) == 16);

std::string field(Field name, std::string_view value) {
  return bytes_of(FieldHeader{name, static_cast<std::uint16_t>(value.size())}).append(value);
}

std::string with_preamble(bool refused, std::string_view body) {
  Preamble preamble{.refused = refused, .body_length = static_cast<std::uint16_t>(body.size())};
  kMagic.copy(preamble.magic.data(), kMagic.size());
  return bytes_of(preamble).append(body);
}

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(Errc::protocol_error, otherwise);
}

void read_field(Field name, std::string_view value, std::span<const BackendCode> known_backends, Hello& hello) {
  const auto is_known = [&](char code) { return std::ranges::count(known_backends, BackendCode(code)) != 0; };
  if (name == Field::limits) {
    require(value.size() >= sizeof(Limits), "the limits in the peer's hello are too short");
    const auto limits = load<Limits>(value.data());
    require(limits.window >= 1 && limits.window <= Hello::kMaxWindow, "the peer's hello has an impossible window");
    require(limits.buffer_size >= Hello::kMinBufferSize, "the peer's hello has an impossible buffer size");
    hello.window = static_cast<std::uint16_t>(limits.window);
    hello.buffer_size = limits.buffer_size;
    hello.max_message_size = limits.max_message_size;
  } else if (name == Field::link) {
    require(value.size() >= 9, "a link in the peer's hello is too short");
    if (is_known(value[0])) {
      hello.link = {BackendCode(value[0]), load<std::uint64_t>(&value[1]), std::string(value.substr(9))};
    }
  } else if (name == Field::other_backend) {
    const auto* first_known = std::ranges::find_if(value, is_known);
    if (!hello.other_backend && first_known != value.end()) hello.other_backend = BackendCode(*first_known);
  } else if (name == Field::features) {
    hello.features = 0;
    std::memcpy(&hello.features, value.data(), std::min(value.size(), sizeof(hello.features)));
  } else if (name == Field::path) {
    require(value.size() >= 2, "the path in the peer's hello is too short");
    hello.path = {load<std::uint8_t>(value.data()), load<std::uint8_t>(&value[1]),
                  std::string(value.substr(2, kLongestPathName))};
  } else if (name == Field::takes_tcp) {
    hello.takes_tcp = true;
  } else if (name == Field::why_no_link) {
    hello.why_no_link = value;
  } else if (name == Field::data) {
    require(value.size() <= kMaxHelloData, "the data in the peer's hello is longer than 4096 bytes");
    hello.data = value;
  }
}

Hello decode(std::string_view bytes, std::span<const BackendCode> known_backends) {
  Hello hello;
  while (!bytes.empty()) {
    require(bytes.size() >= sizeof(FieldHeader), "the peer's hello is too short for a field's header");
    const auto header = load<FieldHeader>(bytes.data());
    bytes.remove_prefix(sizeof(header));
    require(bytes.size() >= header.length, "the peer's hello is too short for one of its fields");
    read_field(header.field, bytes.substr(0, header.length), known_backends, hello);
    bytes.remove_prefix(header.length);
  }
  require(hello.window != 0, "the peer's hello has no limits");
  return hello;
}

}  // namespace

std::string encode(const Hello& hello) {
  constexpr std::size_t kLongestReason = 1024;
  std::string body = field(Field::limits, bytes_of(Limits{hello.window, hello.buffer_size, hello.max_message_size}));
  if (const auto& link = hello.link) {
    body += field(Field::link, bytes_of(link->backend) + bytes_of(link->device_id) + link->address);
  }
  if (hello.other_backend) body += field(Field::other_backend, bytes_of(*hello.other_backend));
  if (hello.features != 0) body += field(Field::features, bytes_of(hello.features));
  if (const PathNote& path = hello.path; path.flags != 0 || !path.name.empty()) {
    body += field(Field::path, bytes_of(path.flags) + bytes_of(path.trial) + path.name.substr(0, kLongestPathName));
  }
  if (hello.takes_tcp) body += field(Field::takes_tcp, "");
  if (!hello.why_no_link.empty()) body += field(Field::why_no_link, hello.why_no_link.substr(0, kLongestReason));
  if (!hello.data.empty()) body += field(Field::data, hello.data);
  return with_preamble(false, body);
}

std::string encode_refusal(std::string_view reason) { return with_preamble(true, reason.substr(0, kLongestBody)); }

bool HelloReader::has_magic() const { return received_.starts_with(kMagic); }

std::size_t HelloReader::bytes_wanted() const {
  const bool has_preamble = received_.size() >= sizeof(Preamble);
  return sizeof(Preamble) + (has_preamble ? load<Preamble>(received_.data()).body_length : 0) - received_.size();
}

std::optional<Hello> HelloReader::feed(std::string_view bytes) {
  received_ += bytes;
  const std::string_view start = std::string_view(received_).substr(0, kMagic.size());
  require(kMagic.starts_with(start), "the peer does not speak cqpoll: its first bytes are " + in_quotes(received_));
  if (received_.size() < sizeof(Preamble)) return std::nullopt;

  // A later version must understand this version, so only version 0 is refused.
  const auto preamble = load<Preamble>(received_.data());
  require(preamble.version != 0, "the peer's hello has version 0");
  require(preamble.body_length <= kLongestBody, "the peer's hello is longer than 8192 bytes");
  if (bytes_wanted() != 0) return std::nullopt;

  const std::string_view body = std::string_view(received_).substr(sizeof(Preamble));
  if (preamble.refused != 0) throw Error(Errc::refused, "the peer refused the connection: " + in_quotes(body));
  return decode(body, known_backends_);
}

}  // namespace cqpoll::detail
