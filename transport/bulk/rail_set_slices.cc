// How slices are spread over a connection's rails, and come back from them.
#include "transport/bulk/rail_set.h"

namespace cqpoll::detail {

bool RailSet::can_carry(const BatchRun& batch) const {
  return std::ranges::any_of(
      lanes_, [&](const auto& lane) { return lane->state() == State::carries_slices && batch.keys_on(*lane->lane()); });
}

// The slice goes to the rail that would then have the least in flight. On a NIC of another NUMA node than the memory's,
// bytes count several times, so such a rail gets work only when the near ones are busy.
bool RailSet::post_slice(BatchRun& batch) {
  constexpr std::uint64_t kSmallestSlice = 64 << 10;
  constexpr std::uint64_t kLargestSlice = 2 << 20;
  constexpr std::uint64_t kWeightOfFarNic = 4;
  const auto rails = static_cast<std::uint64_t>(std::ranges::count(lanes_, State::carries_slices, &RailLane::state));
  const std::uint64_t bytes =
      rails > 1 ? std::clamp(batch.bytes() / (2 * rails), kSmallestSlice, kLargestSlice) : kLargestSlice;
  const std::optional<int> memory_node = batch.memory()->numa_node();

  RailLane* best = nullptr;
  std::optional<RmaKeys> best_keys;
  std::uint64_t least = UINT64_MAX;
  for (const auto& lane : lanes_) {
    if (lane->state() != State::carries_slices) continue;
    const std::optional<int> nic_node = lane->identity().numa_node;
    const bool is_far = memory_node && nic_node && memory_node != nic_node;
    const std::uint64_t load = (lane->slices().unacknowledged_bytes() + bytes) * (is_far ? kWeightOfFarNic : 1);
    if (load >= least || !lane->has_room_for(batch)) continue;
    if (const std::optional<RmaKeys> keys = batch.keys_on(*lane->lane())) {
      best = lane.get();
      best_keys = keys;
      least = load;
    }
  }
  if (!best_keys) return false;
  best->post_slice(batch, *best_keys, bytes);
  return true;
}

void RailSet::ask_for_receipts() noexcept {
  for (const auto& lane : lanes_) {
    if (lane->state() == State::carries_slices && lane->slices().wants_receipt()) lane->ping();
  }
}

void RailSet::collect_slices() noexcept {
  for (const auto& lane : lanes_) collect_slices_of(*lane);
}

// Once this side's link has been destroyed, a read cannot land any more. A write can, until the peer's link has gone
// too; only a batch that has failed does not wait for that.
void RailSet::collect_slices_of(RailLane& lane) noexcept {
  lane.slices().take_done([&](const Slice& slice) {
    lane.record()->bytes.add(slice.range.bytes);
    observer_.on_slice_done(slice);
  });
  if (lane.state() != State::destroyed) return;
  RailLane::Ending& ending = lane.ending();
  lane.slices().take_lost([&](const Slice& slice) {
    const bool may_land = !slice.batch->is_read() && !ending.peer_count && !is_closed_;
    if (may_land && !slice.batch->error()) return false;
    ending.has_abandoned_writes = ending.has_abandoned_writes || may_land;
    observer_.on_slice_lost(slice);
    return true;
  });
}

bool RailSet::has_abandoned_writes() const {
  return std::ranges::any_of(lanes_, [](const auto& lane) { return lane->ending().has_abandoned_writes; });
}

}  // namespace cqpoll::detail
