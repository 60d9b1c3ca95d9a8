#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

// A key is a table index above a generation, so a stale key does not open the next region in its place.
inline constexpr std::uint32_t kKeyGenerationBits = 8;

inline constexpr std::uint32_t kRemoteRights =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
// A right that every region has, and no window.
inline constexpr std::uint32_t kLocalRead = 1U << 31;

// A registered region or a bound window, readable by every process. The plain fields hold still while a key is set.
struct RegionRecord {
  std::atomic<std::uint32_t> key{0};
  // Cleared later than `key`: messages that arrived before the deregistration are still put in place.
  std::atomic<std::uint32_t> placing_key{0};
  std::uint32_t pd = 0;
  std::uint32_t access = 0;
  std::uint64_t iova = 0;
  std::uint64_t length = 0;
  std::uint64_t address = 0;  // in the owner's address space
  std::uint32_t qpn = 0;      // of a type 2 window: the only queue pair through which it is reached

  bool covers(std::uint64_t start, std::uint64_t bytes) const {
    return start >= iova && bytes <= length && start - iova <= length - bytes;
  }
  bool allows(std::uint32_t domain, std::uint32_t rights) const { return pd == domain && (access & rights) == rights; }
  bool is_reached_through(std::uint32_t queue_pair) const { return qpn == 0 || qpn == queue_pair; }
  std::byte* translate(std::uint64_t start) const { return reinterpret_cast<std::byte*>(address + (start - iova)); }
};

struct RegionRecords {
  static constexpr std::uint32_t kCount = Limits{}.max_mr;

  RegionRecord& place_of(std::uint32_t key) { return records[(key >> kKeyGenerationBits) % kCount]; }

  // Null unless `key` is live and its region holds the whole range.
  const RegionRecord* find(std::uint32_t key, std::uint64_t iova, std::uint64_t bytes) {
    const RegionRecord& record = place_of(key);
    return key != 0 && record.key.load() == key && record.covers(iova, bytes) ? &record : nullptr;
  }

  std::array<RegionRecord, kCount> records;
};

}  // namespace cqpoll::mock
