#pragma once

#include <memory>
#include <vector>

#include "cqpoll/transport.h"
#include "transport/lane/shard.h"

namespace cqpoll::detail {

// Keeps time for the shards, so that their pollers need no clock. One repeating timer ticks each shard, and another
// ends the time slices and counts the handlers that keep a poller for too long. The timers end with the queue.
void start_watchdog(TimerQueue& timers, const std::vector<std::shared_ptr<Shard>>& shards,
                    const TransportOptions& options);

}  // namespace cqpoll::detail
