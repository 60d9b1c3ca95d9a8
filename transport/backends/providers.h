#pragma once

#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

// Every back end. Backend::automatic tries those that reach other hosts, in this order. Any thread.
Providers all_providers();

}  // namespace cqpoll::detail
