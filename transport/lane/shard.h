#pragma once

#include <array>
#include <atomic>
#include <boost/intrusive/list.hpp>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/blocking_pool.h"
#include "runtime/lingering_source.h"
#include "runtime/poller_access.h"
#include "runtime/system.h"
#include "runtime/timer_queue.h"
#include "transport/lane/lane.h"
#include "transport/lane/reassembly_budget.h"

namespace cqpoll::detail {

// A pending Shard::start_timer(). Once the shard's poller has destroyed or replaced this, the action does not run.
struct ShardTimer {
  TimerHandle timer;
  std::shared_ptr<std::function<void()>> action;
};

// What a shard calls at short intervals, from Shard::add_checked() until it is unlinked or destroyed.
class Checked : public boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  // It must not unlink another Checked.
  virtual void check() noexcept = 0;

 protected:
  ~Checked() = default;
};

inline constexpr int kChecksPerRailTimeout = 4;

inline std::chrono::nanoseconds check_interval_of(const TransportOptions& options) {
  return std::min<std::chrono::nanoseconds>(options.rail_timeout, std::chrono::nanoseconds(options.peer_timeout) / 4) /
         kChecksPerRailTimeout;
}

// One transport's part of one data poller. In each turn it polls the LinkPollers that have lanes, hands each event to
// its lane, and then lets the lanes' owners transmit what the handlers have sent, in batches. shard_backlog.cc has what
// it does when the handlers do not keep up, shard_pings.cc how it spreads its pings, and shard_stop.cc how it stops.
class Shard final : public LingeringSource, public std::enable_shared_from_this<Shard> {
 public:
  // `timers` must outlive the shard's lane owners. `on_stopped` is called on the poller when the poller stops.
  Shard(std::size_t index, PollerHandle poller, BlockingPool blocking, TimerQueue& timers,
        const TransportOptions& options, std::function<void()> on_stopped);

  // Any thread may call this group. The last three throw std::bad_alloc.
  std::size_t index() const { return index_; }
  const PollerHandle& poller() const { return poller_; }
  const BlockingPool& blocking() const { return blocking_; }
  TimeSlice& time_slice() { return slice_; }
  // Odd while handlers may be running, and different for each such stretch. The watchdog reads it.
  std::uint32_t busy_mark() const { return busy_mark_.load(); }
  // Ticks every owner. Ticks do not pile up, so a poller that has been late does not blame its peers.
  void post_tick() noexcept;
  // The same for the checks. It does not wake a poller that has nothing to check.
  void post_check() noexcept;
  // Stops the shard as a stop of its poller would. For when the background poller has stopped.
  void post_stop();
  // Runs `action`, which may call handlers and must not throw, on the poller. Returns false if the poller is not
  // running.
  template <class Action>
  bool post(Action action) {
    return !poller_.post(marked_busy(std::move(action)));
  }
  // Like post(), for news that a lingering owner needs. The action may run after its owner has left the shard.
  template <class Action>
  bool post_until_stopped(Action action) {
    return detail::post_until_stopped(poller_, marked_busy(std::move(action)));
  }

  // Only the shard's poller may make the remaining calls.

  // Runs `action` on this poller after `delay`, unless the background poller has stopped by then. Throws
  // std::bad_alloc.
  [[nodiscard]] ShardTimer start_timer(std::chrono::nanoseconds delay, std::function<void()> action);

  // For a task that may call handlers, so that the watchdog sees them.
  template <class Action>
  void run_marked_busy(Action action) {
    step_busy_mark();
    action();
    step_busy_mark();
  }

  void add(LaneOwner& owner) noexcept;
  // The owner stays alive until the end of the turn.
  void remove(LaneOwner& owner) noexcept;
  void add_checked(Checked& checked) noexcept;
  // `visit` may remove owners.
  template <class Visit>
  void for_each_owner(Visit visit) {
    for (LaneOwner& owner : owners_) {
      if (owner.scheduling_ != LaneOwner::Scheduling::not_in_shard) visit(owner);
    }
  }

  // Starts the lane's events. It must not be called while the shard is handling events. Throws Error and
  // std::bad_alloc.
  void attach(Lane& lane, LaneOwner& owner, FrameSink& sink);
  void detach(Lane& lane) noexcept;

  // The shard calls the owner's transmit() after the current events, or in the next turn.
  void schedule_transmit(LaneOwner& owner) noexcept {
    if (owner.scheduling_ != LaneOwner::Scheduling::idle) return;
    owner.scheduling_ = LaneOwner::Scheduling::scheduled;
    scheduled_.push_back(owner);
  }
  // For an owner that has used up its share of this turn. It transmits again once the shard has polled.
  void schedule_next_turn(LaneOwner& owner) noexcept;
  // Like schedule_transmit(), for what a tick has made ready. The call may come at any time before the next tick.
  void schedule_ping(LaneOwner& owner) noexcept;
  // For an owner whose transmit() found no scratch block. It gets to try again in each turn, ahead of the others.
  void wait_for_scratch(LaneOwner& owner) noexcept;
  // The shard calls the owner's deliver() when the owner's turn comes.
  void schedule_delivery(LaneOwner& owner) noexcept;

  // The first message of a turn need not wait for the turn's end. Later messages are packed and posted together.
  bool may_post_immediately() const { return may_post_immediately_; }
  void note_immediate_post(const LaneOwner& owner) {
    may_post_immediately_ = false;
    last_sender_ = &owner;
  }
  // Call it for each batch. An owner's turns are short until it has been the only sender for a while.
  Lane::Turn next_turn(const LaneOwner& owner) {
    constexpr std::uint32_t kTurnsUntilAlone = 64;
    turns_alone_ = std::exchange(last_sender_, &owner) == &owner ? std::min(turns_alone_ + 1, kTurnsUntilAlone) : 0;
    return turns_alone_ == kTurnsUntilAlone ? Lane::Turn::is_full : Lane::Turn::is_short;
  }
  ReassemblyBudget& reassembly_budget() { return reassembly_budget_; }

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  bool linger() noexcept override;
  void on_abandoned() noexcept override;
  void on_stop() noexcept override;

 private:
  using Clock = std::chrono::steady_clock;
  template <LaneOwner::Hook LaneOwner::*hook>
  using OwnerList = boost::intrusive::list<LaneOwner, boost::intrusive::member_hook<LaneOwner, LaneOwner::Hook, hook>,
                                           boost::intrusive::constant_time_size<false>>;
  enum class Phase : std::uint8_t { running, lingering, flushing, stopped };

  // A LinkPoller is polled while it has lanes.
  struct Polled {
    LinkPoller* link_poller;  // the batch owns it
    std::unique_ptr<TxBatch> batch;
    std::size_t lanes = 0;
  };

  template <class Action>
  auto marked_busy(Action action) {
    return
        [self = shared_from_this(), action = std::move(action)]() mutable { self->run_marked_busy(std::ref(action)); };
  }
  // Relaxed: only the watchdog reads the mark, and it reads nothing else.
  void step_busy_mark() { busy_mark_.store(busy_mark_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

  [[gnu::always_inline]] void handle_events(LinkPoller& link_poller, std::size_t count) noexcept {
    step_busy_mark();
    next_event_ = events_.data();
    end_of_events_ = next_event_ + count;
    dispatch_events();
    if (!scheduled_.empty()) transmit_scheduled();
    link_poller.replenish();
    step_busy_mark();
  }
  [[gnu::always_inline]] void dispatch_events() noexcept {
    while (next_event_ != end_of_events_) {
      const LinkEvent& event = *next_event_++;
      Lane& lane = *static_cast<Lane*>(event.context);
      if (event.kind != LinkEvent::Kind::received) [[unlikely]] {
        lane.on_event(event);
      } else if (lane.on_packet(event)) {
        schedule_transmit(lane.owner());
      }
    }
  }
  void transmit_scheduled() noexcept;
  void put_off_transmit(LaneOwner& owner, OwnerList<&LaneOwner::transmit_hook_>& list) noexcept;
  std::size_t do_deferred_work() noexcept;
  void check_scratch() noexcept;
  void drop_what_has_left() noexcept;

  std::size_t serve_backlogs() noexcept;
  void catch_up() noexcept;
  void tick_owners() noexcept;
  void check_all() noexcept;
  std::size_t deliver_in_turn() noexcept;

  void begin_pings() noexcept;
  void release_pings() noexcept;

  bool advance_stop() noexcept;
  void finish_stop() noexcept;

  const std::size_t index_;
  const PollerHandle poller_;
  const BlockingPool blocking_;
  TimerQueue& timers_;
  const std::size_t most_events_of_a_lane_;
  const std::chrono::milliseconds linger_;
  const std::chrono::nanoseconds tick_interval_;
  const std::function<void()> on_stopped_;
  const UniqueFd epoll_;
  std::atomic<std::uint32_t> busy_mark_{0};
  std::atomic<bool> is_tick_posted_{false};
  std::atomic<bool> wants_check_{false};
  TimeSlice slice_;

  std::vector<Polled> polled_;
  OwnerList<&LaneOwner::transmit_hook_> scheduled_;
  bool may_post_immediately_ = true;
  bool has_deferred_work_ = false;
  std::uint32_t turns_alone_ = 0;
  const LaneOwner* last_sender_ = nullptr;  // it is only compared
  std::array<LinkEvent, LinkPoller::kMaxEvents> events_{};
  // The events that have yet to be dispatched. They are members, so that on_abandoned() can take over from a handler.
  const LinkEvent* next_event_ = nullptr;
  const LinkEvent* end_of_events_ = nullptr;

  OwnerList<&LaneOwner::member_hook_> owners_;
  OwnerList<&LaneOwner::transmit_hook_> waiting_for_turn_;
  OwnerList<&LaneOwner::transmit_hook_> waiting_for_scratch_;
  OwnerList<&LaneOwner::transmit_hook_> removed_;
  OwnerList<&LaneOwner::delivery_hook_> with_backlog_;
  OwnerList<&LaneOwner::ping_hook_> waiting_to_ping_;
  std::chrono::nanoseconds ping_gap_{};
  ShardTimer ping_timer_;
  ShardTimer scratch_timer_;
  bool is_tick_due_ = false;
  bool is_check_due_ = false;
  boost::intrusive::list<Checked, boost::intrusive::constant_time_size<false>> checked_;
  ReassemblyBudget reassembly_budget_;
  Phase phase_ = Phase::running;
  Clock::time_point end_of_phase_;
};

}  // namespace cqpoll::detail
