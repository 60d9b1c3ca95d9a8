#pragma once

#include "transport/backends/rdma/nic.h"

namespace cqpoll::detail {

// libibverbs. The object lives as long as the process, and any thread may call it.
nic::Library& verbs_library();

}  // namespace cqpoll::detail
