#include "mock_verbs/engine/region_table.h"

#include <sys/mman.h>
#include <unistd.h>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {
namespace {

void check_access(std::uint32_t access) {
  constexpr std::uint32_t kKnown = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                                   IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB;
  if ((access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_ZERO_BASED)) != 0) {
    refuse(EOPNOTSUPP, "on-demand and zero-based regions are not supported");
  }
  if ((access & ~(kKnown | IBV_ACCESS_OPTIONAL_RANGE)) != 0) refuse(EINVAL, "an access flag is unknown");
  if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    refuse(EINVAL, "remote write and remote atomic access need IBV_ACCESS_LOCAL_WRITE too");
  }
}

std::uint32_t rights_of(const Region& region) {
  if (region.key == Region::Key::remote) return region.access & kRemoteRights;
  return region.access | kLocalRead | (region.key == Region::Key::local ? kLocalKeyOnly : 0);
}

}  // namespace

bool has_pages(void* address, std::uint64_t length, bool writable) {
  // MADV_POPULATE_READ and MADV_POPULATE_WRITE. Linux has them from 5.14, and glibc names them from 2.35.
  constexpr int kPopulateRead = 22;
  constexpr int kPopulateWrite = 23;
  static const bool can_populate = ::madvise(nullptr, 0, kPopulateRead) == 0;
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  if (start + length < start) refuse(EINVAL, "the range wraps around the address space");
  const std::uintptr_t slack = start % static_cast<std::uintptr_t>(::getpagesize());
  const int populate = writable ? kPopulateWrite : kPopulateRead;
  const int advice = can_populate ? populate : MADV_NORMAL;
  return length == 0 || ::madvise(reinterpret_cast<void*>(start - slack), length + slack, advice) == 0;
}

void check_region(const Region& region) {
  check_access(region.access);
  if (!has_pages(region.address, region.length, (region.access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0)) {
    refuse(EFAULT, "the range is not all mapped with the rights asked for");
  }
}

std::uint32_t RegionTable::add(const Region& region) {
  check_region(region);
  const std::uint32_t key = reserve();
  publish(key, region);
  return key;
}

std::uint32_t RegionTable::reserve() {
  constexpr std::uint32_t kGenerations = (1U << kKeyGenerationBits) - 1;  // Generations count from 1, so no key is 0.
  constexpr std::size_t kReuseDelay = 256;
  std::uint32_t key = 0;
  if (retired_keys_.size() <= kReuseDelay && records_used_ < RegionRecords::kCount) {
    key = records_used_++ << kKeyGenerationBits | 0x5a;
  } else if (!retired_keys_.empty()) {
    const std::uint32_t last = retired_keys_.front();
    retired_keys_.pop_front();
    key = (last & ~kGenerations) | ((last & kGenerations) % kGenerations + 1);
  } else {
    refuse(ENOMEM, "no memory key is free");
  }
  return key;
}

void RegionTable::publish(std::uint32_t key, const Region& region) {
  RegionRecord& record = records_.place_of(key);
  record.pd = region.pd;
  record.access = rights_of(region);
  record.iova = region.iova;
  record.length = region.length;
  record.address = reinterpret_cast<std::uintptr_t>(region.address);
  record.qpn = 0;
  record.placing_key.store(key);
  record.key.store(key);
}

void RegionTable::revoke(std::uint32_t key) { records_.place_of(key).key.store(0); }

void RegionTable::remove(std::uint32_t key) {
  records_.place_of(key).placing_key.store(0);
  retired_keys_.push_back(key);
}

}  // namespace cqpoll::mock
