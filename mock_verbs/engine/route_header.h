#pragma once

#include <infiniband/verbs.h>

#include "mock_verbs/fabric/machine.h"

// The 40 bytes in front of a datagram: InfiniBand's GRH, which is laid out like an IPv6 header or, for RoCE v2 over
// IPv4, an IPv4 header in the last 20.
namespace cqpoll::mock {

ibv_grh route_header(const GidEntry& source, const ibv_global_route& route, std::size_t payload_bytes);

struct ReturnPath {
  ibv_global_route route{};  // to the sender, but for sgid_index
  Gid own_gid{};
  bool is_roce_v2 = false;
};
ReturnPath return_path_of(const ibv_grh& header);

}  // namespace cqpoll::mock
