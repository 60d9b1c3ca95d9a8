#include "transport/backends/rdma/verbs/verbs_address.h"

#include "transport/backends/rdma/verbs/handles.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

VerbsAddress VerbsAddress::parse(std::string_view bytes) {
  const VerbsAddress address = bytes.size() >= sizeof(VerbsAddress) ? load<VerbsAddress>(bytes.data()) : VerbsAddress{};
  if (address.mtu < IBV_MTU_256 || address.mtu > IBV_MTU_4096 || (address.qpn | address.psn) >> 24 != 0) {
    throw Error(Errc::protocol_error, "the peer's hello has an impossible verbs address");
  }
  return address;
}

std::string VerbsAddress::describe() const {
  const std::string text = "GID " + nic::address_text(gid);
  if (!has(ethernet)) return text + ", LID " + std::to_string(lid);
  return text + (has(roce_v1) ? ", RoCE v1" : "") + (has(roce_v2) ? ", RoCE v2" : "");
}

}  // namespace cqpoll::detail
