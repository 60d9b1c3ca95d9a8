#include "tools/cqpoll/perf/workload.h"

#include <cstring>

namespace cqpoll::tool {

namespace {

// Calls `visit` with the offset, the value and the length of each word of a page.
template <class Visit>
void for_each_word(std::size_t size, std::uint64_t number, std::uint32_t index, Visit visit) {
  std::uint64_t word = (number << 32 | index) * 0x9e37'79b9'7f4a'7c15;
  word ^= word >> 32;
  const std::size_t rest = size % sizeof(word);
  for (std::size_t offset = 0; offset < size - rest; offset += sizeof(word))
    visit(offset, word += 0xd1b5'4a32'd192'ed03, sizeof(word));
  visit(size - rest, ~word, rest);
}

}  // namespace

void fill_page(std::span<std::byte> page, std::uint64_t number, std::uint32_t index) {
  for_each_word(page.size(), number, index, [&](std::size_t offset, std::uint64_t word, std::size_t length) {
    std::memcpy(page.data() + offset, &word, length);
  });
}

bool is_right_page(std::span<const std::byte> page, std::uint64_t number, std::uint32_t index) {
  int differences = 0;
  for_each_word(page.size(), number, index, [&](std::size_t offset, std::uint64_t word, std::size_t length) {
    differences |= int{std::memcmp(page.data() + offset, &word, length) != 0};
  });
  return differences == 0;
}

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
