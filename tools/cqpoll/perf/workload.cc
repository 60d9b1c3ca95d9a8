#include "tools/cqpoll/perf/workload.h"

#include <cstring>

namespace cqpoll::tool {

Payloads::Payloads(const Workload& workload)
    : size_(workload.size), verify_(workload.verify != 0), words_(size_ / sizeof(std::uint64_t) + 1) {
  constexpr std::size_t kLargestSmall = 256;
  if (!verify_ && size_ > kLargestSmall) shared_ = Message(bytes());
}

void Payloads::fill(std::uint64_t number) {
  std::uint64_t word = (number + 1) * 0x9e37'79b9'7f4a'7c15;
  for (std::uint64_t& each : words_) each = word += 0xd1b5'4a32'd192'ed03;
}

bool Payloads::has_right_bytes(const Message& message, std::uint64_t number) {
  fill(number);
  const std::byte* expected = bytes().data();
  for (std::size_t index = 0; index < message.piece_count(); expected += message.piece(index++).size()) {
    if (std::memcmp(message.piece(index).data(), expected, message.piece(index).size()) != 0) return false;
  }
  return true;
}

}  // namespace cqpoll::tool
