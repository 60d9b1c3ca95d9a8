#pragma once

#include <cstdint>
#include <deque>

#include "mock_verbs/engine/region_record.h"

namespace cqpoll::mock {

// The owner's side of the region records. The node's control lock guards it.
class RegionTable {
 public:
  explicit RegionTable(RegionRecords& records) : records_(records) {}

  // Returns the key, which serves as both local and remote key.
  std::uint32_t add(std::uint32_t pd, void* address, std::uint64_t length, std::uint64_t iova, std::uint32_t access);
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
