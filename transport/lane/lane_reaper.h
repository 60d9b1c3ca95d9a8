#pragma once

#include <chrono>
#include <memory>

#include "transport/lane/shard.h"

// How a lane ends. Only the shard's poller may call these.
namespace cqpoll::detail {

// Begins the lane's drain, and makes sure that the lane's owner gets on_flushed() and on_drained() even if the device
// stays silent. The owner keeps `timer` with the lane, and resets the timer in on_drained().
void drain_lane(Shard& shard, Lane& lane, ShardTimer& timer, std::chrono::milliseconds peer_timeout) noexcept;
// Call it for each tick of the drain. It starts the timer if there was no memory for that before.
void watch_drain(Shard& shard, Lane& lane, ShardTimer& timer, std::chrono::milliseconds peer_timeout) noexcept;

// Takes over a lane that its connection has no more use for, drains the lane, and has it destroyed. `transport` is kept
// alive until then. Throws std::bad_alloc, and `lane` is then left as it was.
void reap_lane(Shard& shard, std::shared_ptr<Lane>& lane, std::shared_ptr<const void> transport,
               std::chrono::milliseconds peer_timeout);

}  // namespace cqpoll::detail
