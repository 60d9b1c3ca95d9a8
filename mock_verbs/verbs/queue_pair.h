#pragma once

#include <infiniband/verbs.h>

namespace cqpoll::mock::verbs {

// Implements ibv_create_qp_ex(), which <infiniband/verbs.h> calls through the context.
ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* wanted) noexcept;

}  // namespace cqpoll::mock::verbs
