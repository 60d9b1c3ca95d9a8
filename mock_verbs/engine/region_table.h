#pragma once

#include <cstdint>
#include <deque>

#include "mock_verbs/engine/region_record.h"

namespace cqpoll::mock {

struct Region {
  std::uint32_t pd = 0;
  void* address = nullptr;
  std::uint64_t length = 0;
  std::uint64_t iova = 0;
  std::uint32_t access = 0;
};

// Throws where a device would refuse to register it.
void check_region(const Region& region);

// The owner's side of the region records. The node's control lock guards it.
class RegionTable {
 public:
  explicit RegionTable(RegionRecords& records) : records_(records) {}

  // Returns the key, which serves as both local and remote key.
  std::uint32_t add(const Region& region);
  // The two halves of that, without the check. A key that has been revoked may be published again.
  std::uint32_t reserve();
  void publish(std::uint32_t key, const Region& region);
  // New work requests no longer find the region.
  void revoke(std::uint32_t key);
  // Once those under way are through.
  void remove(std::uint32_t key);

 private:
  RegionRecords& records_;
  std::uint32_t records_used_ = 0;
  std::deque<std::uint32_t> retired_keys_;
};

}  // namespace cqpoll::mock
