#pragma once

#include <infiniband/verbs.h>

#include <string>

namespace cqpoll::mock::verbs {

// Returns the attributes that `mask` selects, as the NAME=VALUE words of a line of the trace.
std::string describe_change(const ibv_qp_attr& change, int mask);

}  // namespace cqpoll::mock::verbs
