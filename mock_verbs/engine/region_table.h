#pragma once

#include <cstdint>
#include <deque>

#include "mock_verbs/engine/region_record.h"

namespace cqpoll::mock {

struct Region {
  enum class Key : std::uint8_t { both, local, remote };

  std::uint32_t pd = 0;
  void* address = nullptr;
  std::uint64_t length = 0;
  std::uint64_t iova = 0;
  std::uint32_t access = 0;
  Key key = Key::both;  // What the record's key is good for.
};

// Faults the pages in, as pinning would. Returns false for the same ranges that a real device cannot pin.
bool has_pages(void* address, std::uint64_t length, bool writable);

// Throws if a real device would refuse to register the region.
void check_region(const Region& region);

// Allocates keys and writes this process's region records. The node owns the table, and the control lock guards it.
class RegionTable {
 public:
  explicit RegionTable(RegionRecords& records) : records_(records) {}

  // Checks and registers the region. Returns its key.
  std::uint32_t add(const Region& region);
  // reserve() and publish() are the two halves of add(), without the check. A revoked key may be published again.
  std::uint32_t reserve();
  void publish(std::uint32_t key, const Region& region);
  // After this call, new work requests no longer find the region.
  void revoke(std::uint32_t key);
  // Frees the record. Call this only after the requests that were using the revoked key have finished.
  void remove(std::uint32_t key);

 private:
  RegionRecords& records_;
  std::uint32_t records_used_ = 0;
  std::deque<std::uint32_t> retired_keys_;
};

}  // namespace cqpoll::mock
