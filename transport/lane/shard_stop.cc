// How a shard stops: its owners linger while they have messages to send, then the lanes are flushed, and then the
// owners that are left are removed.
#include "transport/lane/shard.h"

namespace cqpoll::detail {

void Shard::post_stop() {
  post([self = shared_from_this()] { self->linger(); });
}

bool Shard::linger() noexcept {
  if (phase_ == Phase::running) {
    phase_ = Phase::lingering;
    end_of_phase_ = Clock::now() + linger_;
    transmit_scheduled();
    advance_stop();
    has_deferred_work_ = true;  // from now on, each turn advances the stop
  }
  return phase_ != Phase::stopped;
}

// Returns whether the stop needs more turns.
bool Shard::advance_stop() noexcept {
  constexpr std::chrono::milliseconds kLongestFlush{500};  // a healthy device takes microseconds
  const auto must_wait_for_any = [this](auto is_busy) {
    bool is_any_busy = false;
    for_each_owner([&](LaneOwner& owner) { is_any_busy = is_busy(owner) || is_any_busy; });
    return is_any_busy && Clock::now() < end_of_phase_;
  };
  if (phase_ == Phase::lingering) {
    if (must_wait_for_any(std::mem_fn(&LaneOwner::linger))) return true;
    for_each_owner(std::mem_fn(&LaneOwner::end_linger));
    // The process is about to end, so the lanes of an abandoned poller are left as they are.
    phase_ = is_lingering_at_exit() ? Phase::stopped : Phase::flushing;
    end_of_phase_ = Clock::now() + kLongestFlush;
  }
  if (phase_ != Phase::flushing) return false;
  if (must_wait_for_any(std::mem_fn(&LaneOwner::awaits_flush))) return true;
  finish_stop();
  return false;
}

void Shard::finish_stop() noexcept {
  phase_ = Phase::stopped;
  for_each_owner([](LaneOwner& owner) {
    owner.end_linger();
    owner.finish_stop();
  });
}

void Shard::on_stop() noexcept {
  finish_stop();
  drop_what_has_left();
  unless_out_of_memory(std::ref(on_stopped_));
}

// The rest of the interrupted batch is dispatched, because the lanes need the credits and sequence numbers in it.
void Shard::on_abandoned() noexcept {
  for_each_owner([this](LaneOwner& owner) { owner.on_abandoned(busy_mark() % 2 != 0); });
  dispatch_events();
  for (const Polled& polled : polled_) polled.link_poller->replenish();
}

}  // namespace cqpoll::detail
