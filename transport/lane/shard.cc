// A shard's ordinary turn, and its owners and lanes.
#include "transport/lane/shard.h"

#include <sys/epoll.h>

#include <algorithm>

namespace cqpoll::detail {

Shard::Shard(std::size_t index, PollerHandle poller, BlockingPool blocking, TimerQueue& timers,
             const TransportOptions& options, std::function<void()> on_stopped)
    : index_(index),
      poller_(std::move(poller)),
      blocking_(std::move(blocking)),
      timers_(timers),
      most_events_of_a_lane_(options.rq_size + Link::kSparePackets + options.sq_size),
      linger_(options.linger),
      tick_interval_(std::chrono::nanoseconds(options.peer_timeout) / kTicksPerPeerTimeout),
      on_stopped_(std::move(on_stopped)),
      epoll_(make_epoll()),
      reassembly_budget_(options.reassembly_bytes, options.max_message_size) {}

std::size_t Shard::drain(std::size_t budget) noexcept {
  std::size_t work = 0;
  may_post_immediately_ = true;
  for (const Polled& polled : polled_) {
    const std::size_t count = polled.link_poller->poll({events_.data(), std::min(budget, events_.size())});
    if (count == 0) continue;
    handle_events(*polled.link_poller, count);
    work += count;
  }
  if (has_deferred_work_ || !scheduled_.empty()) [[unlikely]] {
    work += do_deferred_work();
  }
  return work;
}

void Shard::transmit_scheduled() noexcept {
  if (!waiting_for_scratch_.empty()) [[unlikely]] {
    // The order rotates, or the first owner would take all the scratch blocks every time.
    waiting_for_scratch_.shift_forward();
    scheduled_.splice(scheduled_.begin(), waiting_for_scratch_);
  }
  // The list grows meanwhile if an on_writable handler sends. It cannot grow for ever, as credits and slots run out.
  while (!scheduled_.empty()) {
    LaneOwner& owner = scheduled_.front();
    scheduled_.pop_front();
    owner.scheduling_ = LaneOwner::Scheduling::idle;
    owner.transmit();
  }
}

// The result is not 0 if an owner was able to deliver or to transmit, so that the poller does not take the turn for an
// idle turn.
std::size_t Shard::do_deferred_work() noexcept {
  const std::size_t deliveries = serve_backlogs();
  scheduled_.splice(scheduled_.end(), waiting_for_turn_);
  const bool was_any_scheduled = !scheduled_.empty();
  const std::size_t waiting_before = waiting_for_scratch_.size();
  step_busy_mark();
  transmit_scheduled();
  const bool is_stopping = phase_ != Phase::running && advance_stop();
  step_busy_mark();
  drop_what_has_left();
  has_deferred_work_ =
      is_stopping || !waiting_for_turn_.empty() || !waiting_for_scratch_.empty() || !with_backlog_.empty();
  return deliveries != 0 || was_any_scheduled || waiting_for_scratch_.size() < waiting_before ? 1 : 0;
}

void Shard::drop_what_has_left() noexcept {
  if (is_lingering_at_exit()) return;
  std::erase_if(polled_, [this](Polled& polled) {
    if (polled.lanes != 0) return false;
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, polled.link_poller->descriptor(), nullptr);
    return true;
  });
  while (!removed_.empty()) {
    const std::shared_ptr<LaneOwner> owner = std::move(removed_.front().self_);
    removed_.pop_front();
    owner->member_hook_.unlink();
    owner->on_removed();
  }
}

void Shard::put_off_transmit(LaneOwner& owner, OwnerList<&LaneOwner::transmit_hook_>& list) noexcept {
  if (owner.scheduling_ == LaneOwner::Scheduling::not_in_shard) return;
  owner.scheduling_ = LaneOwner::Scheduling::scheduled;
  owner.transmit_hook_.unlink();
  list.push_back(owner);
  has_deferred_work_ = true;
}

void Shard::schedule_next_turn(LaneOwner& owner) noexcept { put_off_transmit(owner, waiting_for_turn_); }

// The blocks may come back on another thread, which wakes nobody. So a timer has the owners try again.
void Shard::wait_for_scratch(LaneOwner& owner) noexcept {
  constexpr std::chrono::milliseconds kCheckInterval{5};
  put_off_transmit(owner, waiting_for_scratch_);
  if (scratch_timer_.action) return;
  unless_out_of_memory([&] { scratch_timer_ = start_timer(kCheckInterval, [this] { check_scratch(); }); });
}

void Shard::check_scratch() noexcept {
  scratch_timer_ = {};
  for (const Polled& polled : polled_) {
    if (!polled.batch->scratch.block) ++polled.batch->checks_without_scratch;
  }
}

// A shard that is stopping has no timers to wake it, and so does not sleep.
bool Shard::arm() noexcept {
  if (phase_ == Phase::lingering || phase_ == Phase::flushing) return false;
  if (!with_backlog_.empty() || !waiting_for_turn_.empty()) return false;
  return std::ranges::all_of(polled_, [](const Polled& polled) { return polled.link_poller->arm(); });
}

void Shard::consume_events() noexcept {
  for (const Polled& polled : polled_) polled.link_poller->consume_events();
}

void Shard::attach(Lane& lane, LaneOwner& owner, FrameSink& sink) {
  const std::shared_ptr<LinkPoller> link_poller = lane.link_poller();
  has_deferred_work_ = true;  // if this call throws, the new LinkPoller has no lane and is dropped again
  auto polled = std::ranges::find(polled_, link_poller.get(), &Polled::link_poller);
  if (polled == polled_.end()) {
    polled = polled_.insert(polled, {link_poller.get(), std::make_unique<TxBatch>(TxBatch{link_poller})});
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, link_poller->descriptor(), &event) != 0) {
      const int error = errno;
      polled_.erase(polled);
      throw system_failure("cannot wait on the device", error);
    }
  }
  lane.attach(owner, sink, *polled->batch, slice_);
  ++polled->lanes;
}

void Shard::detach(Lane& lane) noexcept {
  lane.detach();
  --std::ranges::find(polled_, lane.link_poller().get(), &Polled::link_poller)->lanes;
  has_deferred_work_ = true;
}

void Shard::add(LaneOwner& owner) noexcept {
  owner.self_ = owner.shared_from_this();
  owner.scheduling_ = LaneOwner::Scheduling::idle;
  owners_.push_back(owner);
}

void Shard::remove(LaneOwner& owner) noexcept {
  if (owner.scheduling_ == LaneOwner::Scheduling::not_in_shard) return;
  owner.scheduling_ = LaneOwner::Scheduling::not_in_shard;
  owner.delivery_hook_.unlink();
  owner.ping_hook_.unlink();
  owner.transmit_hook_.unlink();
  removed_.push_back(owner);
  has_deferred_work_ = true;
}

// The timer may fire just before it is cancelled. So the task that it posts holds the action only weakly.
ShardTimer Shard::start_timer(std::chrono::nanoseconds delay, std::function<void()> action) {
  auto shared_action = std::make_shared<std::function<void()>>(std::move(action));
  const auto run = [weak_action = std::weak_ptr(shared_action)] {
    if (const auto wanted = weak_action.lock()) (*wanted)();
  };
  const auto on_timer = [weak = weak_from_this(), run](std::error_code stopped) {
    if (const auto self = weak.lock(); self && !stopped) self->post_until_stopped(run);
  };
  return {timers_.start(delay, on_timer), std::move(shared_action)};
}

}  // namespace cqpoll::detail
