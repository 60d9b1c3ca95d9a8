#include "transport/verbs/port_choice.h"

#include <netinet/in.h>

#include <cstring>
#include <optional>
#include <span>
#include <string>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

[[noreturn]] void pass_over(const std::string& reason) { throw Error(Errc::no_device, reason); }

// A GID that can be routed beats one that cannot, then RoCE v2 beats v1, then IPv4 beats IPv6.
int rank_of(const ibv_gid_entry& entry) {
  in6_addr address{};
  std::memcpy(&address, entry.gid.raw, sizeof(address));
  const bool is_v4 = IN6_IS_ADDR_V4MAPPED(&address);
  const bool link_local =
      is_v4 ? entry.gid.raw[12] == 169 && entry.gid.raw[13] == 254 : IN6_IS_ADDR_LINKLOCAL(&address);
  return (link_local ? 0 : 4) + (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 0) + (is_v4 ? 1 : 0);
}

std::optional<ibv_gid_entry> choose_gid(const ChosenPort& port, const TransportOptions& options) {
  std::optional<ibv_gid_entry> best;
  for (unsigned index = 0; index < static_cast<unsigned>(port.attributes.gid_tbl_len); ++index) {
    ibv_gid_entry entry{};
    if (options.gid_index.value_or(index) != index) continue;
    if (ibv_query_gid_ex(port.context.get(), port.number, index, &entry, 0) != 0) continue;
    if (!best || rank_of(entry) > rank_of(*best)) best = entry;
  }
  return best;
}

ChosenPort try_device(ibv_device* device, const TransportOptions& options) {
  if (device->transport_type != IBV_TRANSPORT_IB) pass_over("it is neither InfiniBand nor RoCE");
  ChosenPort port{ContextHandle(made_by("ibv_open_device", ibv_open_device(device)))};
  if (const int error = ibv_query_device(port.context.get(), &port.device))
    throw verbs_failure("ibv_query_device", error);
  if (port.device.max_srq == 0) pass_over("it has no shared receive queues");

  std::string reasons;
  for (unsigned number = 1; number <= port.device.phys_port_cnt; ++number) {
    if (options.port.value_or(number) != number) continue;
    port.number = static_cast<std::uint8_t>(number);
    reasons += (reasons.empty() ? "port " : ", port ") + std::to_string(number);
    if (ibv_query_port(port.context.get(), port.number, &port.attributes) != 0) {
      reasons += " cannot be queried";
    } else if (port.attributes.state != IBV_PORT_ACTIVE) {
      reasons += " is not active";
    } else if (const auto gid = choose_gid(port, options)) {
      port.gid = *gid;
      return port;
    } else {
      reasons += options.gid_index ? " has no GID " + std::to_string(*options.gid_index) : " has no GID";
    }
  }
  pass_over(reasons.empty() ? "it has no port " + std::to_string(options.port.value_or(1)) : reasons);
}

}  // namespace

ChosenPort choose_port(const TransportOptions& options) {
  int count = 0;
  const std::unique_ptr<ibv_device*, Destroy<ibv_free_device_list>> list(ibv_get_device_list(&count));
  if (!list || count == 0) {
    pass_over("no RDMA device found; to run without hardware, start the program with `cqpoll mock -- COMMAND`");
  }
  std::string names;
  std::string reasons;
  for (ibv_device* device : std::span(list.get(), static_cast<std::size_t>(count))) {
    const std::string name = ibv_get_device_name(device);
    names += (names.empty() ? "" : ", ") + name;
    if (!options.device.empty() && options.device != name) continue;
    try {
      return try_device(device, options);
    } catch (const Error& error) {
      reasons += (reasons.empty() ? "" : "; ") + name + ": " + error.what();
    }
  }
  if (reasons.empty()) pass_over("there is no RDMA device " + quoted(options.device) + "; choose from " + names);
  pass_over("no usable RDMA device (" + reasons + ")");
}

}  // namespace cqpoll::detail
