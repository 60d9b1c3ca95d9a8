#include "transport/lane/lane_reaper.h"

namespace cqpoll::detail {
namespace {

// A healthy device drains in microseconds. A dead device never does, and nor does a device that raises no "last WQE
// reached" event.
constexpr std::chrono::seconds kDrainTimeout{1};
constexpr int kPeerTimeoutsUntilAbandoned = 8;

void start_drain_timer(Shard& shard, Lane& lane, ShardTimer& timer, std::chrono::milliseconds time_left) noexcept {
  timer = {};
  unless_out_of_memory([&] {
    timer = shard.start_timer(kDrainTimeout, [&shard, &lane, &timer, time_left] {
      lane.on_drain_timeout(time_left.count() <= 0);
      if (lane.state() != Lane::State::detached) start_drain_timer(shard, lane, timer, time_left - kDrainTimeout);
    });
  });
}

class LaneReaper final : public LaneOwner {
 public:
  LaneReaper(Shard& shard, std::shared_ptr<const void> transport) : transport_(std::move(transport)), shard_(shard) {}

  void start(std::shared_ptr<Lane> lane, std::chrono::milliseconds peer_timeout) noexcept {
    lane_ = std::move(lane);
    peer_timeout_ = peer_timeout;
    shard_.add(*this);
    lane_->set_owner(*this);
    lane_->discard_input();
    drain_lane(shard_, *lane_, timer_, peer_timeout);
  }

 private:
  void on_drained() noexcept override {
    timer_ = {};
    shard_.detach(*lane_);
    shard_.remove(*this);
  }
  void tick() override { watch_drain(shard_, *lane_, timer_, peer_timeout_); }
  void on_removed() noexcept override { shard_.blocking().destroy(std::move(lane_)); }
  bool awaits_flush() const noexcept override { return lane_->state() == Lane::State::draining; }
  void finish_stop() noexcept override { on_drained(); }

  const std::shared_ptr<const void> transport_;
  Shard& shard_;
  std::shared_ptr<Lane> lane_;
  std::chrono::milliseconds peer_timeout_{};
  ShardTimer timer_;
};

}  // namespace

void drain_lane(Shard& shard, Lane& lane, ShardTimer& timer, std::chrono::milliseconds peer_timeout) noexcept {
  lane.begin_drain();
  timer = {};
  watch_drain(shard, lane, timer, peer_timeout);
}

void watch_drain(Shard& shard, Lane& lane, ShardTimer& timer, std::chrono::milliseconds peer_timeout) noexcept {
  if (!timer.action) start_drain_timer(shard, lane, timer, kPeerTimeoutsUntilAbandoned * peer_timeout);
}

void reap_lane(Shard& shard, std::shared_ptr<Lane>& lane, std::shared_ptr<const void> transport,
               std::chrono::milliseconds peer_timeout) {
  const auto reaper = std::make_shared<LaneReaper>(shard, std::move(transport));
  reaper->start(std::move(lane), peer_timeout);
}

}  // namespace cqpoll::detail
