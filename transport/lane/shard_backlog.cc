// What a shard does when its handlers do not keep up with its peers, and the ticks, which must not take that for the
// peers' silence.
#include "transport/lane/shard.h"

namespace cqpoll::detail {

void Shard::schedule_delivery(LaneOwner& owner) noexcept {
  if (owner.scheduling_ == LaneOwner::Scheduling::not_in_shard || owner.delivery_hook_.is_linked()) return;
  with_backlog_.push_back(owner);
  has_deferred_work_ = true;
}

void Shard::post_tick() noexcept {
  const bool was_posted = is_tick_posted_.exchange(true);
  if (was_posted) return;
  const bool is_posted = try_post(poller_, [self = shared_from_this()] {
    self->is_tick_posted_.store(false);
    self->is_tick_due_ = true;
    self->has_deferred_work_ = true;
  });
  if (!is_posted) is_tick_posted_.store(false);
}

void Shard::add_checked(Checked& checked) noexcept {
  checked_.push_back(checked);
  if (!is_check_due_) wants_check_.store(true);
}

void Shard::post_check() noexcept {
  if (!wants_check_.exchange(false)) return;
  const bool is_posted = try_post(poller_, [self = shared_from_this()] {
    self->is_check_due_ = true;
    self->has_deferred_work_ = true;
  });
  if (!is_posted) wants_check_.store(true);
}

void Shard::check_all() noexcept {
  for (auto next = checked_.begin(); next != checked_.end();) (next++)->check();
  wants_check_.store(!checked_.empty());
}

// Returns the number of deliveries.
std::size_t Shard::serve_backlogs() noexcept {
  if (with_backlog_.empty() && !is_tick_due_ && !is_check_due_) return 0;
  const bool has_expired = slice_.begin_round_robin();
  if (has_expired || is_tick_due_ || is_check_due_) catch_up();
  step_busy_mark();
  if (std::exchange(is_tick_due_, false)) tick_owners();
  if (std::exchange(is_check_due_, false)) check_all();
  transmit_scheduled();
  const std::size_t deliveries = deliver_in_turn();
  step_busy_mark();
  if (with_backlog_.empty()) slice_.end_round_robin();
  return deliveries;
}

// Moves everything that has arrived to the backlogs. That answers the pings, and makes room in a shared receive queue
// for the peers whose devices are retrying. No credit is granted meanwhile, so the queues do run empty; the limit is
// for a peer that breaks the rules.
void Shard::catch_up() noexcept {
  for (const Polled& polled : polled_) {
    std::size_t left = polled.lanes * most_events_of_a_lane_;
    polled.link_poller->poll_all_queues_next();
    while (left != 0) {
      const std::size_t count = polled.link_poller->poll(events_);
      if (count == 0) break;
      handle_events(*polled.link_poller, count);
      left -= std::min(left, count);
    }
  }
}

// Pings that are left from the last tick show that the poller is too busy to spread them, so they go out now.
void Shard::tick_owners() noexcept {
  waiting_to_ping_.clear_and_dispose([this](LaneOwner* owner) { schedule_transmit(*owner); });
  for_each_owner([](LaneOwner& owner) {
    if (!unless_out_of_memory([&] { owner.tick(); })) owner.on_out_of_memory();
  });
  begin_pings();
}

// Serves the owners in turn, for about a millisecond. An owner delivers one message at a time, or a whole packet if its
// handlers are quick enough for that to hold up nobody.
std::size_t Shard::deliver_in_turn() noexcept {
  constexpr std::chrono::microseconds kLongestTurn{1000};
  constexpr std::chrono::microseconds kQuickMessage{1};
  constexpr std::chrono::microseconds kQuickPacket{500};
  std::size_t deliveries = 0;
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start; !with_backlog_.empty() && now - start < kLongestTurn; ++deliveries) {
    LaneOwner& owner = with_backlog_.front();
    with_backlog_.pop_front();
    slice_.set_frame_by_frame(!owner.has_quick_handlers_);
    if (owner.deliver()) schedule_delivery(owner);
    const Clock::time_point before = std::exchange(now, Clock::now());
    owner.has_quick_handlers_ = now - before < (owner.has_quick_handlers_ ? kQuickPacket : kQuickMessage);
  }
  return deliveries;
}

}  // namespace cqpoll::detail
