#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cqpoll/message.h"

namespace cqpoll::tool {

// A client's first message on a connection, which tells the server what follows.
struct Workload {
  enum class Pattern : std::uint16_t { echo, stream };
  static constexpr std::uint32_t kMagic = 0x3166'7270;  // "prf1"

  std::uint32_t magic = kMagic;
  Pattern pattern = Pattern::echo;
  std::uint16_t verify = 0;
  std::uint32_t size = 0;
  // Messages that one reply confirms. An echo is its own reply; a stream's is the count of those that were wrong.
  std::uint32_t burst = 1;
};

template <class T>
Message message_of(const T& value) {
  return Message(std::as_bytes(std::span(&value, 1)));
}

// Empty if the size is wrong.
template <class T>
std::optional<T> value_of(const Message& message) {
  T value{};
  if (message.size() != sizeof(value)) return std::nullopt;
  message.copy_to(std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

// The bytes of a connection's messages. With `verify`, every byte depends on its message's number and its own offset.
class Payloads {
 public:
  explicit Payloads(const Workload& workload);

  Message make(std::uint64_t number) {
    if (verify_) fill(number);
    // A small message is written afresh, as a caller would. A large one is sent from where it lies.
    return shared_.empty() ? Message(bytes()) : shared_.share();
  }

  bool is_right(const Message& message, std::uint64_t number) {
    return message.size() == size_ && (!verify_ || has_right_bytes(message, number));
  }

 private:
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(words_)).first(size_); }
  void fill(std::uint64_t number);
  bool has_right_bytes(const Message& message, std::uint64_t number);

  std::size_t size_;
  bool verify_;
  std::vector<std::uint64_t> words_;
  Message shared_;
};

}  // namespace cqpoll::tool
