#pragma once

#include <array>
#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "transport/memory/region.h"

namespace cqpoll::detail {

// Cuts regions into slabs, and slabs into blocks of one size class. A slab whose blocks are all free can be cut again
// for another class. Blocks come from the lowest region that has one, so that the higher regions fall empty after a
// burst. The arena makes no system call, and its owner must lock around every call.
class Arena {
 public:
  enum class Kind : std::uint8_t { pooled, overflow };

  explicit Arena(Kind kind) : kind_(kind) {}

  // Returns null if the class has no free block and no region has room for another slab.
  Block* take(std::size_t size_class) noexcept;
  bool has_free_block(std::size_t size_class) const { return !with_free_blocks_[size_class].empty(); }
  void put(Block* block) noexcept;
  // Makes the room of the empty slabs available to every class.
  void reclaim_empty_slabs() noexcept;

  // Throws std::bad_alloc.
  void add(std::shared_ptr<Region> region);
  // Retires and returns the regions in which no block has been in use since the previous call, except for the first
  // `regions_to_keep`. Throws std::bad_alloc.
  std::vector<std::shared_ptr<Region>> retire_idle_regions(std::size_t regions_to_keep);

  // Null if the region has been retired.
  std::shared_ptr<Region> region(RegionId id) const;
  std::size_t region_count() const { return region_count_; }
  std::size_t bytes_in_use() const { return bytes_in_use_; }
  void restore_after_fork() const noexcept;

 private:
  struct Slab : boost::intrusive::set_base_hook<>, boost::intrusive::list_base_hook<> {
    bool operator<(const Slab& other) const { return position < other.position; }

    std::size_t position = 0;  // the region's index times Region::kUnits, plus the slab's first unit
    std::size_t size_class = 0;
    std::size_t blocks_in_use = 0;
    Block* free = nullptr;
  };

  struct Slot {
    std::shared_ptr<Region> region;
    RegionId id;
    std::uint32_t used_units = 0;            // one bit for each unit
    std::size_t busy_slabs = 0;              // the slabs that have a block in use
    bool was_busy = true;                    // since the last retire_idle_regions()
    std::array<Slab, Region::kUnits> slabs;  // by first unit
  };

  bool carve(std::size_t size_class) noexcept;
  void make_slab(Slot& slot, std::size_t unit, std::size_t size_class) noexcept;
  void reclaim(Slab& slab) noexcept;
  Slot& slot_of(const Slab& slab) const { return *slots_[slab.position / Region::kUnits]; }

  const Kind kind_;
  std::vector<std::unique_ptr<Slot>> slots_;  // by region index; null where a region has been retired
  std::size_t first_slot_with_room_ = 0;      // no earlier slot has an unused unit
  std::size_t region_count_ = 0;
  std::size_t bytes_in_use_ = 0;
  std::uint32_t regions_added_ = 0;
  std::array<boost::intrusive::set<Slab>, kSizeClasses> with_free_blocks_;
  boost::intrusive::list<Slab> empty_slabs_;
};

}  // namespace cqpoll::detail
