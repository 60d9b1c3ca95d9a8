#pragma once

#include "transport/rdma/driver.h"

namespace cqpoll::detail {

driver::Driver& verbs_driver();

}  // namespace cqpoll::detail
