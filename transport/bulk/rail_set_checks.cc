// What a connection does about lanes that say nothing.
#include <utility>

#include "transport/bulk/rail_set.h"

namespace cqpoll::detail {
namespace {

bool are_on_one_rail(const Lane& one, const Lane& other) {
  return one.config().own_device == other.config().own_device && one.config().peer_device == other.config().peer_device;
}

}  // namespace

void RailSet::check() noexcept {
  if (has_lost_a_step_.load()) return connection_.on_out_of_memory();
  for (const auto& lane : lanes_) lane->check();
  run([this] {
    for (std::size_t index = 0; index < lanes_.size() && !is_closed_; ++index) check_lane(*lanes_[index]);
    has_failed_for_messages_since_check_ = false;
    search_.on_check();
    continue_search();
  });
  observer_.on_check();
}

// The peer's drain may take eight rail timeouts, rounded up to whole seconds. Its device then gets a peer timeout.
void RailSet::check_wait_for_peer(RailLane& lane) {
  const RailLane::Ending& ending = lane.ending();
  if (!ending.was_sending_frames && !ending.has_abandoned_writes && lane.slices().empty()) return;
  const std::chrono::nanoseconds interval = check_interval_of(options_);
  const auto longest = 8 * kChecksPerRailTimeout * interval + std::chrono::seconds(2) + options_.peer_timeout;
  if ((lane.age() - ending.age_when_destroyed) * interval <= longest) return;
  connection_.fail(Error(Errc::timed_out,
                         "a rail has failed, and the peer has not destroyed its end; check the peer's NIC and driver"));
}

// A lane counts as silent only if a lane on another rail has had an answer meanwhile. Otherwise the peer may be busy,
// or the whole fabric may be out for a moment, and the peer timeout decides. A rail that is merely slow gets more time
// with each lane that it loses before any slice is through.
void RailSet::check_lane(RailLane& lane) {
  constexpr int kWholeCheck = 2;
  if (lane.state() == State::destroyed) return check_wait_for_peer(lane);
  const unsigned longest_probe = (is_client() ? 1 : 8) * static_cast<unsigned>(checks_until_silent_) / 2;
  if (lane.state() == State::probing && lane.age() > longest_probe) {
    give_up(lane, Error(Errc::timed_out, "nothing came back through it"));
  }
  const int stalled = lane.checks_stalled();
  if (!lane.is_up() || stalled < kWholeCheck || (&lane == message_lane_ && is_message_lane_lost_)) return;
  if (lane.slices().holds_up_failed_batch()) {
    give_up(lane, Error(Errc::timed_out, "it did not finish the slices of a batch that had ended"));
    return;
  }
  if (!config_.has_failover) return;

  bool has_other_answered = false;
  for (const auto& other : lanes_) {
    if (!other->is_up() || are_on_one_rail(*other->lane(), *lane.lane())) continue;
    has_other_answered = has_other_answered || std::cmp_less_equal(other->checks_since_pong() + kWholeCheck, stalled);
    other->ping();
  }
  if (!has_other_answered || stalled <= checks_until_silent_) return;
  const bool may_be_slow = !lane.slices().empty() && !lane.has_moved_bytes();
  checks_until_silent_ =
      may_be_slow ? std::min(2 * checks_until_silent_, 4 * kChecksPerRailTimeout) : kChecksPerRailTimeout;
  const Error outage = lane.lane()->outage();
  give_up(lane, Error(Errc::timed_out, outage ? outage.what() : "it is silent, while another rail answers"));
}

}  // namespace cqpoll::detail
