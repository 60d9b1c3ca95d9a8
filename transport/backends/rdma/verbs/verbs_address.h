#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "transport/backend_api/path.h"

namespace cqpoll::detail {

// What a peer needs in order to connect to a QP. These bytes are sent in the hello.
struct VerbsAddress {
  // The first release sets neither of the RoCE versions.
  enum Flag : std::uint8_t { ethernet = 1, own_receives = 2, roce_v1 = 4, roce_v2 = 8 };

  // Throws Error if the bytes cannot be an address.
  static VerbsAddress parse(std::string_view bytes);
  bool has(Flag flag) const { return (flags & flag) != 0; }
  std::string describe() const;

  std::uint32_t qpn = 0;
  std::uint32_t psn = 0;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::uint8_t flags = 0;
  IpAddress gid{};
  std::uint32_t reads_served = 0;  // how many RDMA READs this side can serve at once
};
static_assert(sizeof(VerbsAddress) == 32);

}  // namespace cqpoll::detail
