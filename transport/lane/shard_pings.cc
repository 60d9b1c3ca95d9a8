// One tick may make thousands of idle lanes ping. All at once, the pings and their pongs would overflow the shared
// receive queues, and the devices would count an RNR NAK for each retry. So they go out in batches, over half a tick.
#include "transport/lane/shard.h"

namespace cqpoll::detail {
namespace {

constexpr std::int64_t kPingBatch = 16;

}  // namespace

void Shard::schedule_ping(LaneOwner& owner) noexcept {
  const bool is_in_shard = owner.scheduling_ != LaneOwner::Scheduling::not_in_shard;
  if (is_in_shard && !owner.ping_hook_.is_linked()) waiting_to_ping_.push_back(owner);
}

void Shard::begin_pings() noexcept {
  ping_gap_ = tick_interval_ / 2 / (std::ssize(waiting_to_ping_) / kPingBatch + 1);
  release_pings();
}

// If there is no memory for the timer, the next tick releases the rest.
void Shard::release_pings() noexcept {
  ping_timer_ = {};
  for (std::int64_t count = 0; count < kPingBatch && !waiting_to_ping_.empty(); ++count) {
    schedule_transmit(waiting_to_ping_.front());
    waiting_to_ping_.pop_front();
  }
  if (waiting_to_ping_.empty()) return;
  unless_out_of_memory([this] { ping_timer_ = start_timer(ping_gap_, [this] { release_pings(); }); });
}

}  // namespace cqpoll::detail
