#pragma once

#include <infiniband/verbs.h>

#include <cstddef>

namespace cqpoll::mock::verbs {

// Implements ibv_query_device_ex(), which <infiniband/verbs.h> calls through the context.
int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* input, ibv_device_attr_ex* attributes,
                    std::size_t size) noexcept;

}  // namespace cqpoll::mock::verbs
