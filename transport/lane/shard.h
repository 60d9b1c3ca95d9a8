#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "cqpoll/poller.h"
#include "runtime/system.h"
#include "runtime/timer_queue.h"
#include "transport/lane/lane.h"

namespace cqpoll::detail {

// A pending Shard::start_timer(). Once the shard's poller has destroyed or replaced this, the action does not run.
struct ShardTimer {
  TimerHandle timer;
  std::shared_ptr<std::function<void()>> action;
};

// One transport's part of one data poller. In each turn it polls the LinkPollers that have lanes, hands each event to
// its lane, and then lets the lanes' owners transmit what the handlers have sent, in batches.
class Shard final : public Source, public std::enable_shared_from_this<Shard> {
 public:
  // `timers` must outlive the shard's lane owners. `on_stopped` is called on the poller when the poller stops.
  Shard(std::size_t index, PollerHandle poller, PollerHandle background, TimerQueue& timers,
        std::size_t reassembly_bytes, std::function<void()> on_stopped);

  // Any thread may call this group.
  std::size_t index() const { return index_; }
  const PollerHandle& poller() const { return poller_; }
  // Odd while handlers may be running, and different for each such stretch. The watchdog reads it.
  std::uint32_t busy_mark() const { return busy_mark_.load(); }
  // Ticks every owner. Ticks do not pile up, so a poller that has been late does not blame its peers.
  void post_tick();
  // Runs `action`, which may call handlers, on the poller. Returns false if the poller is not running.
  template <class Action>
  bool post(Action action) {
    return !poller_.post([self = shared_from_this(), action = std::move(action)]() mutable {
      self->step_busy_mark();
      action();
      self->step_busy_mark();
    });
  }

  // Only the shard's poller may make the remaining calls.

  // Runs `action` on this poller after `delay`, unless the background poller has stopped by then.
  [[nodiscard]] ShardTimer start_timer(std::chrono::nanoseconds delay, std::function<void()> action);

  void add(LaneOwner& owner);
  // The owner stays alive until the end of the turn.
  void remove(LaneOwner& owner);
  std::vector<std::shared_ptr<LaneOwner>> owners() const;

  // Starts the lane's events. It must not be called while the shard is handling events. Throws Error.
  void attach(Lane& lane, LaneOwner& owner, FrameSink& sink);
  void detach(Lane& lane);
  // Destroying device objects is slow, so the background poller does it. The shard keeps `object` until the end of the
  // turn, because the turn's remaining events may still refer to a lane.
  void destroy_in_background(std::shared_ptr<void> object);

  // The shard calls the owner's transmit() after the current events, or in the next turn.
  void schedule_transmit(LaneOwner& owner) {
    if (owner.scheduling_ != LaneOwner::Scheduling::idle) return;
    owner.scheduling_ = LaneOwner::Scheduling::scheduled;
    scheduled_.push_back(&owner);
  }
  // For an owner whose transmit() found no scratch block. It gets to try again in each turn, ahead of the others.
  void wait_for_scratch(LaneOwner& owner);

  // The first message of a turn need not wait for the turn's end. Later messages are packed and posted together.
  bool may_post_immediately() const { return may_post_immediately_; }
  void note_immediate_post() { may_post_immediately_ = false; }
  // The bytes that the unfinished messages of all the shard's connections may still take.
  std::size_t& reassembly_room() { return reassembly_room_; }

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  void on_stop() noexcept override;

 private:
  // A LinkPoller is polled while it has lanes.
  struct Polled {
    LinkPoller* link_poller;  // the batch owns it
    std::unique_ptr<TxBatch> batch;
    std::size_t lanes = 0;
  };

  // Relaxed: only the watchdog reads the mark, and it reads nothing else.
  void step_busy_mark() { busy_mark_.store(busy_mark_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }
  void dispatch(const LinkEvent& event);
  void transmit_scheduled();
  std::size_t do_deferred_work();

  const std::size_t index_;
  const PollerHandle poller_;
  const PollerHandle background_;
  TimerQueue& timers_;
  const std::function<void()> on_stopped_;
  const UniqueFd epoll_;
  std::atomic<std::uint32_t> busy_mark_{0};
  std::atomic<bool> is_tick_posted_{false};

  std::vector<Polled> polled_;
  std::vector<LaneOwner*> scheduled_;
  bool may_post_immediately_ = true;
  bool has_deferred_work_ = false;
  std::array<LinkEvent, LinkPoller::kMaxEvents> events_{};
  std::vector<LaneOwner*> waiting_for_scratch_;
  std::size_t reassembly_room_;
  std::unordered_map<LaneOwner*, std::shared_ptr<LaneOwner>> owners_;
  std::vector<std::shared_ptr<LaneOwner>> removed_owners_;
  std::vector<std::shared_ptr<void>> to_destroy_;
};

}  // namespace cqpoll::detail
