#include "transport/memory/region.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

extern "C" [[gnu::weak]] void __lsan_register_root_region(const void* start, std::size_t size);
extern "C" [[gnu::weak]] void __lsan_unregister_root_region(const void* start, std::size_t size);

namespace cqpoll::detail {
namespace {

// The spare headers shift each unit's headers to another cache set.
constexpr std::size_t kHeadersPerUnit = Region::kUnitBytes / kSmallestBlock + 8;
constexpr int kProtection = PROT_READ | PROT_WRITE;
constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

}  // namespace

void Region::Unmap::operator()(std::byte* start) const noexcept { ::munmap(start, length); }

Region::Mapping Region::map(std::size_t length) {
  void* start = ::mmap(nullptr, length, kProtection, kPrivate, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(start), Unmap{length}};
}

// A region is aligned to its size, so that the kernel can back it with one huge page and the NIC needs only one address
// translation for it.
Region::Mapping Region::map_aligned() {
  std::byte* start = map(2 * kRegionBytes).release();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(start) % kRegionBytes;
  if (before != 0) ::munmap(start, before);
  ::munmap(start + before + kRegionBytes, kRegionBytes - before);
  ::madvise(start + before, kRegionBytes, MADV_HUGEPAGE);
  return {start + before, Unmap{kRegionBytes}};
}

// Blocks hold tasks and lists of pieces, which point to the heap. A leak checker that did not scan the region would
// report leaks, and so change the exit status.
Region::Region() : bytes_(map_aligned()), headers_(map(kUnits * kHeadersPerUnit * sizeof(Block))) {
  if (__lsan_register_root_region != nullptr) __lsan_register_root_region(bytes_.get(), kRegionBytes);
}

Region::~Region() {
  if (__lsan_unregister_root_region != nullptr) __lsan_unregister_root_region(bytes_.get(), kRegionBytes);
  ASAN_UNPOISON_MEMORY_REGION(bytes_.get(), kRegionBytes);
}

Block* Region::headers_of(std::size_t unit) const {
  return reinterpret_cast<Block*>(headers_.get()) + unit * kHeadersPerUnit;
}

void Region::restore_after_fork() const noexcept {
  static_cast<void>(::mmap(bytes_.get(), kRegionBytes, kProtection, kPrivate | MAP_FIXED_NOREPLACE, -1, 0));
}

}  // namespace cqpoll::detail
