#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// How a process is reached without a connection. It has a ring for each process that may write to it, so a writer that
// dies or stops half-way holds up no other. Lives in the reader's arena; each side keeps its own threads apart.
template <class Message>
class Mailboxes {
 public:
  enum class Result : std::uint8_t { posted, notify_reader, full };

  // `write(letter)` fills it in. `reader_life` keeps it from a later process in the reader's slot.
  template <class Write>
  Result post(std::uint32_t own_slot, std::uint32_t reader_incarnation, Write write) {
    Box& box = boxes_[own_slot];
    const std::uint32_t position = box.written.load();
    if (position - box.read.load() >= kCapacity) return Result::full;
    box.reader_incarnations[position % kCapacity] = reader_incarnation;
    write(box.messages[position % kCapacity]);
    used_[own_slot / 64].fetch_or(std::uint64_t{1} << own_slot % 64);
    box.written.store(position + 1);
    return box.read.load() == position ? Result::notify_reader : Result::posted;
  }

  // Calls `read(letter)` for each that waits, and `resume(slot)` for each writer that may have found its ring full.
  // Returns whether more have come meanwhile, of which nobody will tell.
  template <class Read, class Resume>
  bool collect(std::uint32_t own_incarnation, Read read, Resume resume) {
    bool has_more = false;
    for (std::uint32_t word = 0; word < used_.size(); ++word) {
      for (std::uint64_t bits = used_[word].load(); bits != 0; bits &= bits - 1) {
        const std::uint32_t slot = word * 64 + static_cast<std::uint32_t>(std::countr_zero(bits));
        Box& box = boxes_[slot];
        const std::uint32_t first = box.read.load();
        const std::uint32_t end = box.written.load();
        if (first == end) continue;
        // More than fit: a writer to this slot's last owner has stored its count since the arena was wiped.
        const std::uint32_t start = end - first > kCapacity ? end : first;
        for (std::uint32_t position = start; position != end; ++position) {
          if (box.reader_incarnations[position % kCapacity] == own_incarnation) {
            read(box.messages[position % kCapacity]);
          }
        }
        box.read.store(end);
        const std::uint32_t written = box.written.load();
        if (written - first >= kCapacity) resume(slot);
        has_more = has_more || written != end;
      }
    }
    return has_more;
  }

 private:
  static constexpr std::uint32_t kCapacity = 256;

  struct Box {  // NOLINT(cppcoreguidelines-pro-type-member-init): the arena starts as zeroes
    alignas(kCacheLine) std::atomic<std::uint32_t> written;
    alignas(kCacheLine) std::atomic<std::uint32_t> read;
    alignas(kCacheLine) std::array<std::uint32_t, kCapacity> reader_incarnations;
    std::array<Message, kCapacity> messages;
  };

  std::array<std::atomic<std::uint64_t>, kProcessSlots / 64> used_;
  std::array<Box, kProcessSlots> boxes_;
};

}  // namespace cqpoll::mock
