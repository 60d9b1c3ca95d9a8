#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

// The high bits of a key are an index into the table, and the low bits are a generation. A stale key therefore gives no
// access to the next region that uses the same record.
inline constexpr std::uint32_t kKeyGenerationBits = 8;

inline constexpr std::uint32_t kRemoteRights =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
// Every region has this right and no window has it, so a window's key cannot serve as a local key.
inline constexpr std::uint32_t kLocalRead = 1U << 31;
// Marks the record of an lkey whose region has another record for its rkey.
inline constexpr std::uint32_t kLocalKeyOnly = 1U << 30;

// A registered region or a bound window, which every process may read. The non-atomic fields do not change while a key
// is set.
struct RegionRecord {
  std::atomic<std::uint32_t> key{0};
  // This copy of the key is cleared later than `key`, so that staged messages that arrived before the deregistration
  // can still be copied into the region.
  std::atomic<std::uint32_t> placing_key{0};
  std::uint32_t pd = 0;
  std::uint32_t access = 0;
  std::uint64_t iova = 0;
  std::uint64_t length = 0;
  std::uint64_t address = 0;  // This address is in the owner's address space.
  std::uint32_t qpn = 0;      // A type 2 window can be reached only through this queue pair. Otherwise this is 0.

  bool covers(std::uint64_t start, std::uint64_t bytes) const {
    return start >= iova && bytes <= length && start - iova <= length - bytes;
  }
  bool allows(std::uint32_t domain, std::uint32_t rights) const { return pd == domain && (access & rights) == rights; }
  bool is_reached_through(std::uint32_t queue_pair) const {
    return (access & kLocalKeyOnly) == 0 && (qpn == 0 || qpn == queue_pair);
  }
  std::byte* translate(std::uint64_t start) const { return reinterpret_cast<std::byte*>(address + (start - iova)); }
};

struct RegionRecords {
  // A region with distinct keys takes two records, and a window takes one.
  static constexpr std::uint32_t kCount = 4 * Limits{}.max_mr;

  RegionRecord& place_of(std::uint32_t key) { return records[(key >> kKeyGenerationBits) % kCount]; }

  // Returns null unless `key` is live and its region holds the whole range.
  const RegionRecord* find(std::uint32_t key, std::uint64_t iova, std::uint64_t bytes) {
    const RegionRecord& record = place_of(key);
    return key != 0 && record.key.load() == key && record.covers(iova, bytes) ? &record : nullptr;
  }

  std::array<RegionRecord, kCount> records;
};

}  // namespace cqpoll::mock
