#pragma once

#include <cstddef>

#include "cqpoll/poller_group.h"
#include "runtime/poller_core.h"

namespace cqpoll::detail {

// A poller thread's loop. Returns when the poller has stopped.
void drive(PollerCore& poller, const PollerGroupOptions& options, std::size_t index, bool yield) noexcept;

}  // namespace cqpoll::detail
