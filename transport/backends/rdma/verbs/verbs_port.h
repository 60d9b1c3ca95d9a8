#pragma once

#include "transport/backends/rdma/nic.h"

namespace cqpoll::detail {

nic::Library& verbs_library();

}  // namespace cqpoll::detail
