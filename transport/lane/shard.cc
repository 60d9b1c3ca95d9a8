#include "transport/lane/shard.h"

#include <sys/epoll.h>

#include <algorithm>
#include <thread>

namespace cqpoll::detail {

Shard::Shard(std::size_t index, PollerHandle poller, PollerHandle background, TimerQueue& timers,
             std::size_t reassembly_bytes, std::function<void()> on_stopped)
    : index_(index),
      poller_(std::move(poller)),
      background_(std::move(background)),
      timers_(timers),
      on_stopped_(std::move(on_stopped)),
      epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create"),
      reassembly_room_(reassembly_bytes) {}

std::size_t Shard::drain(std::size_t budget) noexcept {
  std::size_t work = 0;
  may_post_immediately_ = true;
  for (const Polled& polled : polled_) {
    const std::size_t count = polled.link_poller->poll({events_.data(), std::min(budget, events_.size())});
    if (count == 0) continue;
    step_busy_mark();
    for (const LinkEvent& event : std::span(events_.data(), count)) dispatch(event);
    if (!scheduled_.empty()) transmit_scheduled();
    polled.link_poller->replenish();
    step_busy_mark();
    work += count;
  }
  if (has_deferred_work_ || !scheduled_.empty()) [[unlikely]] {
    work += do_deferred_work();
  }
  return work;
}

void Shard::dispatch(const LinkEvent& event) {
  Lane& lane = *static_cast<Lane*>(event.context);
  if (event.kind != LinkEvent::Kind::received) [[unlikely]] {
    lane.on_event(event);
  } else if (lane.on_packet(event)) {
    schedule_transmit(lane.owner());
  }
}

void Shard::transmit_scheduled() {
  if (!waiting_for_scratch_.empty()) [[unlikely]] {
    // The order rotates, or the first owner would take all the scratch blocks every time.
    std::rotate(waiting_for_scratch_.begin(), waiting_for_scratch_.begin() + 1, waiting_for_scratch_.end());
    scheduled_.insert(scheduled_.begin(), waiting_for_scratch_.begin(), waiting_for_scratch_.end());
    waiting_for_scratch_.clear();
  }
  // The list grows meanwhile if an on_writable handler sends. It cannot grow for ever, as credits and slots run out.
  std::size_t next = 0;
  while (next < scheduled_.size()) {
    LaneOwner& owner = *scheduled_[next++];
    if (owner.scheduling_ == LaneOwner::Scheduling::not_in_shard) continue;
    owner.scheduling_ = LaneOwner::Scheduling::idle;
    owner.transmit();
  }
  scheduled_.clear();
}

// Returns 1 if an owner was able to transmit, so that the poller does not take the turn for an idle turn.
std::size_t Shard::do_deferred_work() {
  const bool was_any_scheduled = !scheduled_.empty();
  const std::size_t waiting_before = waiting_for_scratch_.size();
  step_busy_mark();
  transmit_scheduled();
  step_busy_mark();
  has_deferred_work_ = !waiting_for_scratch_.empty();

  std::erase_if(polled_, [this](const Polled& polled) {
    if (polled.lanes != 0) return false;
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, polled.link_poller->descriptor(), nullptr);
    return true;
  });
  if (!to_destroy_.empty()) background_.post([objects = std::exchange(to_destroy_, {})] {});
  removed_owners_.clear();
  return was_any_scheduled || waiting_for_scratch_.size() < waiting_before ? 1 : 0;
}

void Shard::wait_for_scratch(LaneOwner& owner) {
  owner.scheduling_ = LaneOwner::Scheduling::scheduled;
  waiting_for_scratch_.push_back(&owner);
  has_deferred_work_ = true;
}

void Shard::destroy_in_background(std::shared_ptr<void> object) {
  to_destroy_.push_back(std::move(object));
  has_deferred_work_ = true;
}

bool Shard::arm() noexcept {
  return std::ranges::all_of(polled_, [](const Polled& polled) { return polled.link_poller->arm(); });
}

void Shard::consume_events() noexcept {
  for (const Polled& polled : polled_) polled.link_poller->consume_events();
}

void Shard::attach(Lane& lane, LaneOwner& owner, FrameSink& sink) {
  const std::shared_ptr<LinkPoller> link_poller = lane.link_poller();
  auto polled = std::ranges::find(polled_, link_poller.get(), &Polled::link_poller);
  if (polled == polled_.end()) {
    epoll_event event{EPOLLIN, {}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, link_poller->descriptor(), &event) != 0) {
      throw system_failure("cannot wait on the device");
    }
    polled = polled_.insert(polled, {link_poller.get(), std::make_unique<TxBatch>(TxBatch{link_poller})});
  }
  ++polled->lanes;
  lane.attach(owner, sink, *polled->batch);
}

void Shard::detach(Lane& lane) {
  lane.detach();
  --std::ranges::find(polled_, lane.link_poller().get(), &Polled::link_poller)->lanes;
  has_deferred_work_ = true;
}

void Shard::add(LaneOwner& owner) {
  owners_.emplace(&owner, owner.shared_from_this());
  owner.scheduling_ = LaneOwner::Scheduling::idle;
}

void Shard::remove(LaneOwner& owner) {
  owner.scheduling_ = LaneOwner::Scheduling::not_in_shard;
  removed_owners_.push_back(std::move(owners_.extract(&owner).mapped()));
  std::erase(waiting_for_scratch_, &owner);
  has_deferred_work_ = true;
}

std::vector<std::shared_ptr<LaneOwner>> Shard::owners() const {
  std::vector<std::shared_ptr<LaneOwner>> all;
  all.reserve(owners_.size());
  for (const auto& entry : owners_) all.push_back(entry.second);
  return all;
}

void Shard::post_tick() {
  const bool was_posted = is_tick_posted_.exchange(true);
  if (was_posted) return;
  poller_.post([self = shared_from_this()] {
    self->is_tick_posted_.store(false);
    for (const auto& entry : self->owners_) entry.first->tick();
  });
}

// The timer may fire just before it is cancelled. So the task that it posts holds the action only weakly.
ShardTimer Shard::start_timer(std::chrono::nanoseconds delay, std::function<void()> action) {
  auto shared_action = std::make_shared<std::function<void()>>(std::move(action));
  const auto run = [weak_action = std::weak_ptr(shared_action)] {
    if (const auto wanted = weak_action.lock()) (*wanted)();
  };
  const auto on_timer = [weak = weak_from_this(), run](std::error_code stopped) {
    if (const auto self = weak.lock(); self && !stopped) self->post(run);
  };
  return {timers_.start(delay, on_timer), std::move(shared_action)};
}

void Shard::on_stop() noexcept {
  constexpr std::chrono::milliseconds kLongestFlush{500};  // a healthy device takes microseconds
  transmit_scheduled();
  const std::vector<std::shared_ptr<LaneOwner>> stopping = owners();
  for (const auto& owner : stopping) {
    // An owner that is draining already keeps the outcome that its drain will give.
    if (!owner->awaits_flush()) owner->fail(Error(Errc::stopped, "the connection's poller has stopped"));
  }
  const auto deadline = std::chrono::steady_clock::now() + kLongestFlush;
  for (const auto& owner : stopping) {
    while (owner->awaits_flush() && std::chrono::steady_clock::now() < deadline) {
      if (drain(events_.size()) == 0) std::this_thread::yield();
    }
  }
  for (const auto& owner : owners()) owner->finish_stop();
  do_deferred_work();
  on_stopped_();
}

}  // namespace cqpoll::detail
