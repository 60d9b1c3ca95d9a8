#pragma once

#include "transport/backends/rdma/nic.h"

namespace cqpoll::detail {

// Any thread. Throws Error, saying why, if the module or liburma cannot be loaded.
nic::Library& load_urma_library();

}  // namespace cqpoll::detail
