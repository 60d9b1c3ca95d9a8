#pragma once

#include <chrono>
#include <functional>

#include "cqpoll/transport.h"

namespace cqpoll::detail {

// Transport::connect(): calls `start_connect`, and waits until that connection has opened. Throws Error if it does not
// open, and then calls none of the user's handlers. `peer_timeout` applies if the options have no timeout.
Connection connect_and_wait(Handlers handlers, const ConnectOptions& options, std::chrono::milliseconds peer_timeout,
                            const std::function<Connection(Handlers)>& start_connect);

}  // namespace cqpoll::detail
