#pragma once

#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

// Every back end, in the order in which Backend::automatic tries them. Any thread.
Providers all_providers();

}  // namespace cqpoll::detail
