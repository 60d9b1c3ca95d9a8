#pragma once

// The bytes of the protocol, written from docs/protocol.md alone.
#include <cstdint>
#include <string>

namespace cqpoll::test {

template <class T>
std::string wire(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

inline constexpr char kPing = 1;
inline constexpr char kPong = 2;
inline constexpr char kOpen = 4;
inline constexpr char kEndSeen = 8;

inline std::string packet(std::uint32_t sequence, const std::string& frames = "", std::uint16_t credits = 0,
                          char flags = 0) {
  return std::string("\x01") + flags + wire(credits) + wire(sequence) + frames;
}

inline std::string frame(std::uint32_t kind, const std::string& bytes) {
  return wire(kind << 24 | static_cast<std::uint32_t>(bytes.size())) + bytes;
}

inline std::string hello(const std::string& body, char version = 1) {
  return std::string("CQPL") + version + '\0' + wire(static_cast<std::uint16_t>(body.size())) + body;
}

inline std::string field(std::uint16_t name, const std::string& value) {
  return wire(name) + wire(static_cast<std::uint16_t>(value.size())) + value;
}

inline std::string limits_field(std::uint32_t window = 8, std::uint32_t buffer_size = 1024) {
  return field(1, wire(window) + wire(buffer_size) + wire(std::uint64_t{1000}));
}

}  // namespace cqpoll::test
