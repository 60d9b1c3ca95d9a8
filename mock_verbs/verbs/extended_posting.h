#pragma once

#include <infiniband/verbs.h>

namespace cqpoll::mock::verbs {

// Fills in the operations behind the ibv_wr_* functions. The queue pair must have a RequestBatch.
void install_builders(ibv_qp_ex& ops);

}  // namespace cqpoll::mock::verbs
