#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// Carries messages to a process without a connection. There is one ring for each process that may write, so a writer
// that dies or stops half-way holds up no other writer. The mailboxes live in the reader's arena. They have no lock, so
// each process must serialise its own threads.
template <class Message>
class Mailboxes {
 public:
  enum class Result : std::uint8_t { posted, notify_reader, full };

  // Calls `write(message)` to fill in the next message. `reader_incarnation` keeps the message from being delivered to
  // a later process in the reader's slot.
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

  // Calls `read(message)` for each waiting message, and `resume(slot)` for each writer that may have found its ring
  // full. Returns true if more messages arrived meanwhile. No writer sends a notification for those messages.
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
        // If the ring seems to hold more than its capacity, a process that was writing to this slot's previous owner
        // stored its count after the arena was wiped. Skip those messages.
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
