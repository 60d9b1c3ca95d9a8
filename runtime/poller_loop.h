#pragma once

#include <cstddef>

#include "cqpoll/poller_group.h"
#include "runtime/poller_core.h"

namespace cqpoll::detail {

// The loop of a poller's own thread, which must have set PollerCore::current and called begin_turn(). `index` is passed
// to the idle hook. Returns when the poller has stopped.
void run_poller_loop(PollerCore& poller, const PollerGroupOptions& options, std::size_t index) noexcept;

}  // namespace cqpoll::detail
