#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "transport/backends/rdma/urma/urma_errors.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// What a peer needs in order to import a jetty. These bytes are sent in the hello.
struct UrmaAddress {
  enum Flag : std::uint8_t { rm = 1, ctp = 2, own_receives = 4, bonding = 8 };

  std::array<std::uint8_t, 16> eid{};
  std::uint32_t uasid = 0;
  std::uint32_t jetty = 0;
  std::uint32_t token = 0;
  std::uint16_t flags = 0;
  std::uint16_t eid_ordinal = 0;  // the EID's index plus one; the first release sends 0

  // Throws Error if the bytes cannot be an address.
  static UrmaAddress parse(const UrmaErrors& errors, std::string_view bytes) {
    if (bytes.size() >= sizeof(UrmaAddress)) return load<UrmaAddress>(bytes.data());
    throw errors.make(Errc::protocol_error, "the peer's hello has an impossible URMA address");
  }
  // The mode and the path, which both jetties must have. It is also the number of the Path.
  unsigned kind() const { return flags & unsigned{rm | ctp}; }
  static std::string describe(unsigned kind) {
    return std::string((kind & rm) != 0 ? "RM" : "RC") + " over " + ((kind & ctp) != 0 ? "CTP" : "RTP");
  }
  std::string describe() const {
    return ((flags & bonding) != 0 ? "bonding EID " : "EID ") + nic::address_text(eid) + ", " + describe(kind());
  }
};
static_assert(sizeof(UrmaAddress) == 32);

}  // namespace cqpoll::detail
