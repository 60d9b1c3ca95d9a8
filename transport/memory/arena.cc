#include "transport/memory/arena.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace cqpoll::detail {
namespace {

constexpr std::uint32_t kAllUnits = std::numeric_limits<std::uint32_t>::max();
static_assert(Region::kUnits == std::numeric_limits<std::uint32_t>::digits);

std::size_t units_for(std::size_t size_class) {
  return std::max<std::size_t>(size_of_class(size_class) / Region::kUnitBytes, 1);
}

std::uint32_t bits_of_slab(std::size_t first_unit, std::size_t size_class) {
  return ((1U << units_for(size_class)) - 1) << first_unit;
}

}  // namespace

Block* Arena::take(std::size_t size_class) noexcept {
  auto& slabs = with_free_blocks_[size_class];
  if (slabs.empty() && !carve(size_class)) return nullptr;
  Slab& slab = *slabs.begin();
  if (slab.blocks_in_use++ == 0) {
    empty_slabs_.erase(empty_slabs_.iterator_to(slab));
    ++slot_of(slab).busy_slabs;
    slot_of(slab).was_busy = true;
  }
  Block* block = std::exchange(slab.free, slab.free->next_free);
  if (slab.free == nullptr) slabs.erase(slabs.begin());
  bytes_in_use_ += block->capacity;
  return block;
}

void Arena::put(Block* block) noexcept {
  Slot& slot = *slots_[block->region.index];
  Slab& slab = slot.slabs[static_cast<std::size_t>(block->data - slot.region->bytes().data()) / Region::kUnitBytes];
  if (slab.free == nullptr) with_free_blocks_[slab.size_class].insert(slab);
  block->next_free = std::exchange(slab.free, block);
  bytes_in_use_ -= block->capacity;
  if (--slab.blocks_in_use != 0) return;
  empty_slabs_.push_back(slab);
  --slot.busy_slabs;
}

// A slab is aligned to its size, so that small slabs leave room for large ones.
bool Arena::carve(std::size_t size_class) noexcept {
  for (std::size_t index = first_slot_with_room_; index < slots_.size(); ++index) {
    Slot* slot = slots_[index].get();
    if (slot == nullptr || slot->used_units == kAllUnits) {
      if (index == first_slot_with_room_) ++first_slot_with_room_;
      continue;
    }
    for (std::size_t unit = 0; unit < Region::kUnits; unit += units_for(size_class)) {
      if ((slot->used_units & bits_of_slab(unit, size_class)) != 0) continue;
      make_slab(*slot, unit, size_class);
      return true;
    }
  }
  return false;
}

void Arena::make_slab(Slot& slot, std::size_t unit, std::size_t size_class) noexcept {
  slot.used_units |= bits_of_slab(unit, size_class);
  Slab& slab = slot.slabs[unit];
  slab.position = slot.id.index * Region::kUnits + unit;
  slab.size_class = size_class;
  slab.free = nullptr;
  const std::size_t size = size_of_class(size_class);
  for (std::size_t index = units_for(size_class) * Region::kUnitBytes / size; index-- > 0;) {
    Block* block = std::construct_at(slot.region->headers_of(unit) + index);
    block->capacity = static_cast<std::uint32_t>(size);
    if (kind_ == Kind::pooled) block->size_class = static_cast<std::uint32_t>(size_class);
    block->region = slot.id;
    block->data = &slot.region->bytes()[unit * Region::kUnitBytes + index * size];
    block->next_free = std::exchange(slab.free, block);
  }
  with_free_blocks_[size_class].insert(slab);
  empty_slabs_.push_back(slab);
}

void Arena::reclaim(Slab& slab) noexcept {
  auto& slabs = with_free_blocks_[slab.size_class];
  slabs.erase(slabs.iterator_to(slab));
  empty_slabs_.erase(empty_slabs_.iterator_to(slab));
  slot_of(slab).used_units &= ~bits_of_slab(slab.position % Region::kUnits, slab.size_class);
  first_slot_with_room_ = std::min(first_slot_with_room_, slab.position / Region::kUnits);
}

void Arena::reclaim_empty_slabs() noexcept {
  while (!empty_slabs_.empty()) reclaim(empty_slabs_.front());
}

void Arena::add(std::shared_ptr<Region> region) {
  auto slot = std::make_unique<Slot>();
  const auto index = static_cast<std::size_t>(std::find(slots_.begin(), slots_.end(), nullptr) - slots_.begin());
  if (index == slots_.size()) slots_.emplace_back();
  slot->region = std::move(region);
  slot->id = {static_cast<std::uint32_t>(index), kind_ == Kind::pooled ? ++regions_added_ : RegionId::kNotPooled};
  slots_[index] = std::move(slot);
  first_slot_with_room_ = std::min(first_slot_with_room_, index);
  ++region_count_;
}

// The empty slabs of busy regions are reclaimed too. Otherwise a class would go on using its slab in a high region
// while a lower region had room.
std::vector<std::shared_ptr<Region>> Arena::retire_idle_regions(std::size_t regions_to_keep) {
  reclaim_empty_slabs();
  std::vector<std::shared_ptr<Region>> retired;
  for (std::size_t index = regions_to_keep; index < slots_.size(); ++index) {
    std::unique_ptr<Slot>& slot = slots_[index];
    if (!slot || std::exchange(slot->was_busy, slot->busy_slabs != 0)) continue;
    retired.push_back(slot->region);
    slot->region->retire();
    slot.reset();
    --region_count_;
  }
  return retired;
}

std::shared_ptr<Region> Arena::region(RegionId id) const {
  const Slot* slot = slots_[id.index].get();
  return slot != nullptr && slot->id.generation == id.generation ? slot->region : nullptr;
}

void Arena::restore_after_fork() const noexcept {
  for (const auto& slot : slots_) {
    if (slot) slot->region->restore_after_fork();
  }
}

}  // namespace cqpoll::detail
