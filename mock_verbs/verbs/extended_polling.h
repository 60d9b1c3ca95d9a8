#pragma once

#include <infiniband/verbs.h>

namespace cqpoll::mock::verbs {

// Implements ibv_create_cq_ex(), which <infiniband/verbs.h> calls through the context.
ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* wanted) noexcept;

}  // namespace cqpoll::mock::verbs
