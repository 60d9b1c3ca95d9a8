#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "cqpoll/message.h"

namespace cqpoll::tool {

// A client's first message on a connection, which tells the server what follows.
struct Workload {
  enum class Pattern : std::uint16_t { echo, stream, write, read };
  static constexpr std::uint32_t kMagic = 0x3166'7270;  // "prf1"
  static constexpr std::array kPatternNames{"echo", "stream", "write", "read"};

  bool is_of_batches() const { return pattern >= Pattern::write; }

  std::uint32_t magic = kMagic;
  Pattern pattern = Pattern::echo;
  std::uint16_t verify = 0;
  std::uint32_t size = 0;
  // Messages that one reply confirms. An echo is its own reply; a stream's is the count of those that were wrong.
  std::uint32_t burst = 1;
};

// It stands in place of a Workload. The server answers with the key of `depth` slots, each of `pieces` pages. It
// answers each written batch's Notice with the same Notice.
struct BatchWorkload {
  static constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 36;

  struct Notice {
    std::uint64_t number = 0;  // counts the batches of its slot, from 1
    std::uint32_t slot = 0;
    std::uint32_t wrong_pages = 0;
  };

  std::uint64_t slot_bytes() const { return std::uint64_t{pieces} * workload.size; }
  bool is_possible() const {
    return slot_bytes() != 0 && depth != 0 && depth <= 1'000'000 && slot_bytes() <= kMostBytes / depth;
  }

  Workload workload;
  std::uint32_t pieces = 0;
  std::uint32_t depth = 0;
};

// Every byte of a page depends on its batch's number, on the page's index at the server, and on its own offset.
void fill_page(std::span<std::byte> page, std::uint64_t number, std::uint32_t index);
bool is_right_page(std::span<const std::byte> page, std::uint64_t number, std::uint32_t index);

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
