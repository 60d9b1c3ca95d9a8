#pragma once

#include <chrono>

#include "transport/setup/transport_core.h"

namespace cqpoll::detail {

// Transport::wait_for_closes().
Error wait_for_closes(TransportCore& core, std::chrono::milliseconds timeout);

}  // namespace cqpoll::detail
