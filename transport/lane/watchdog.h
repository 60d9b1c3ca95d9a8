#pragma once

#include <memory>
#include <vector>

#include "cqpoll/transport.h"
#include "runtime/fd_watcher.h"

namespace cqpoll::detail {

class Shard;

// Sets the reactor's timers that keep time for the shards, so that their pollers need no clock: one ticks them, and one
// counts the handlers that keep them too long. They end with the reactor.
void start_watchdog(Reactor& reactor, const std::vector<std::shared_ptr<Shard>>& shards,
                    const TransportOptions& options);

}  // namespace cqpoll::detail
