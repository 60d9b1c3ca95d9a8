#pragma once

#include "transport/rdma/driver.h"

namespace cqpoll::detail {

// Any thread. Throws Error, saying why, if the module or liburma cannot be loaded.
driver::Driver& load_urma_driver();

}  // namespace cqpoll::detail
