#pragma once

#include <infiniband/verbs.h>

namespace cqpoll::mock::verbs {

// Fills in the operations that allocate, bind and deallocate memory windows.
void install_windows(ibv_context_ops& ops);

}  // namespace cqpoll::mock::verbs
