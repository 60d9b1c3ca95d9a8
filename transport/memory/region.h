#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>

#include "transport/memory/block.h"

namespace cqpoll::detail {

inline constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which glibc names only from 2.35

// One mapping of the pool, and the space for the headers of its blocks. The pool and each device that has registered
// the region share its ownership, so the pages are unmapped only after the last deregistration. Any thread may call it.
class Region {
 public:
  // A size class takes one unit of a region at a time, or as many units as one block needs.
  static constexpr std::size_t kUnitBytes = 64 * 1024;
  static constexpr std::size_t kUnits = kRegionBytes / kUnitBytes;

  // Makes system calls. Throws std::bad_alloc.
  Region();
  ~Region();

  // The start and the length are multiples of the page size.
  std::span<std::byte> bytes() const { return {bytes_.get(), kRegionBytes}; }
  // Uninitialised space for the headers of the blocks in that unit. It is outside bytes(), so that no device can
  // overwrite it.
  Block* headers_of(std::size_t unit) const;

  // The pool has given the region up, so its other owners should do the same.
  bool is_retired() const { return is_retired_.load(); }
  void retire() { is_retired_.store(true); }

  // Fork safety may have kept a registered region out of a child. Blocks still point into it, so this maps fresh pages
  // in its place.
  void restore_after_fork() const noexcept;

 private:
  struct Unmap {
    std::size_t length;
    void operator()(std::byte* start) const noexcept;
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  static Mapping map(std::size_t length);
  static Mapping map_aligned();

  const Mapping bytes_;
  const Mapping headers_;
  std::atomic<bool> is_retired_{false};
};

}  // namespace cqpoll::detail
