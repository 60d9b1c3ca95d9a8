#include "transport/hello.h"

#include <array>

#include "runtime/log.h"
#include "transport/wire.h"

namespace cqpoll::detail {
namespace {

constexpr std::string_view kMagic = "CQPL";
constexpr std::size_t kLongestBody = 4096;

struct Preamble {
  std::array<char, 4> magic{};
  std::uint8_t version = kWireVersion;
  std::uint8_t refused = 0;
  std::uint16_t body_length = 0;
};

// The link address follows. Bytes after that are for later versions, and are ignored.
struct Body {
  std::uint8_t backend = 0;
  std::uint8_t address_length = 0;
  std::uint16_t window = 0;
  std::uint32_t buffer_size = 0;
  std::uint64_t max_message_size = 0;
};
static_assert(sizeof(Preamble) == 8 && sizeof(Body) == 16);

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string with_preamble(bool refused, std::string_view body) {
  Preamble preamble{.refused = refused, .body_length = static_cast<std::uint16_t>(body.size())};
  kMagic.copy(preamble.magic.data(), kMagic.size());
  return bytes_of(preamble).append(body);
}

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(Errc::protocol_error, otherwise);
}

Hello decode(std::string_view bytes) {
  require(bytes.size() >= sizeof(Body), "the peer's hello is too short");
  const auto body = load<Body>(bytes.data());
  require(bytes.size() >= sizeof(Body) + body.address_length, "the peer's hello is too short for its address");
  require(body.window >= 1 && body.window <= Hello::kMaxWindow, "the peer's hello has an impossible window");
  require(body.buffer_size >= Hello::kMinBufferSize, "the peer's hello has an impossible buffer size");
  return {static_cast<Backend>(body.backend), body.window, body.buffer_size, body.max_message_size,
          std::string(bytes.substr(sizeof(Body), body.address_length))};
}

}  // namespace

std::string encode(const Hello& hello) {
  const Body body{static_cast<std::uint8_t>(hello.backend), static_cast<std::uint8_t>(hello.link_address.size()),
                  hello.window, hello.buffer_size, hello.max_message_size};
  return with_preamble(false, bytes_of(body) + hello.link_address);
}

std::string encode_refusal(std::string_view reason) { return with_preamble(true, reason.substr(0, kLongestBody)); }

std::size_t HelloReader::bytes_wanted() const {
  const bool has_preamble = received_.size() >= sizeof(Preamble);
  return sizeof(Preamble) + (has_preamble ? load<Preamble>(received_.data()).body_length : 0) - received_.size();
}

std::optional<Hello> HelloReader::feed(std::string_view bytes) {
  received_ += bytes;
  const std::string_view start = std::string_view(received_).substr(0, kMagic.size());
  require(kMagic.starts_with(start), "the peer does not speak cqpoll: its first bytes are " + quoted(received_));
  if (received_.size() < sizeof(Preamble)) return std::nullopt;

  // A later version must understand this one, so only 0 is impossible.
  const auto preamble = load<Preamble>(received_.data());
  require(preamble.version != 0, "the peer's hello has version 0");
  require(preamble.body_length <= kLongestBody, "the peer's hello is longer than 4096 bytes");
  if (bytes_wanted() != 0) return std::nullopt;

  const std::string_view body = std::string_view(received_).substr(sizeof(Preamble));
  if (preamble.refused != 0) throw Error(Errc::refused, "the peer refused the connection: " + quoted(body));
  return decode(body);
}

}  // namespace cqpoll::detail
