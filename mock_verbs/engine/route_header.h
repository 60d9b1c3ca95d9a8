#pragma once

#include <infiniband/verbs.h>

#include "mock_verbs/fabric/machine.h"

// Builds and parses the 40 bytes in front of a received datagram. They hold InfiniBand's GRH, which is laid out like an
// IPv6 header. For RoCE v2 over IPv4, the last 20 bytes hold an IPv4 header instead.
namespace cqpoll::mock {

ibv_grh route_header(const GidEntry& source, const ibv_global_route& route, std::size_t payload_bytes);

struct ReturnPath {
  ibv_global_route route{};  // The route back to the sender. The caller has to fill in sgid_index.
  Gid own_gid{};
  bool is_roce_v2 = false;
};
ReturnPath return_path_of(const ibv_grh& header);

}  // namespace cqpoll::mock
