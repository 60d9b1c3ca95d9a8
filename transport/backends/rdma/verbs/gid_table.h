#pragma once

#include <infiniband/verbs.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "transport/backend_api/path.h"

namespace cqpoll::detail {

bool is_ipv4(const IpAddress& address);
bool is_link_local(const IpAddress& address);

// An entry of a port's GID table.
struct Gid {
  // Without regard to a peer, the GID with the greater tuple is the better. The most important property comes first.
  auto rank() const {
    return std::tuple(!is_link_local(address), is_own(), type == IBV_GID_TYPE_ROCE_V2, is_ipv4(address));
  }
  // Whether an interface of this network namespace has the address. In a container the table also holds the addresses
  // of other namespaces, which this process cannot use.
  bool is_own() const { return prefix_bits.has_value(); }
  // Gives the properties that rank() compares. It is for RoCE.
  std::string describe() const;

  unsigned index = 0;
  IpAddress address{};
  std::uint32_t type = IBV_GID_TYPE_IB;
  std::optional<int> prefix_bits;  // of that interface's subnet, in all 128 bits
};

// Returns the port's GIDs, the best first. If they are those of `known`, the interfaces are not read again. Throws
// Error.
std::vector<Gid> read_gid_table(ibv_context* context, unsigned port, std::size_t most_of_device,
                                const std::vector<Gid>& known = {});

}  // namespace cqpoll::detail
