#pragma once

#include "transport/backends/rdma/verbs/port_choice.h"
#include "transport/backends/rdma/verbs/verbs_address.h"

namespace cqpoll::detail {

// Whether packets can pass between the two: they must agree in link layer, and on RoCE in family, scope and version.
bool agrees_with(const Gid& own, const VerbsAddress& peer);

// See Device::paths_to(). A path's number is the index of its GID.
std::vector<Path> gid_paths(const ChosenPort& port, const Destination& destination);

}  // namespace cqpoll::detail
