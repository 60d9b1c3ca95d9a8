#include "transport/backends/rdma/verbs/port_choice.h"

#include <algorithm>
#include <cstring>

#include "runtime/log.h"
#include "transport/backends/rdma/verbs/gid_rank.h"

namespace cqpoll::detail {
namespace {

using DeviceList = std::unique_ptr<ibv_device*, Destroy<ibv_free_device_list>>;

// The caller records the reason, and may then try another port, device or back end.
[[noreturn]] void throw_unusable(const std::string& reason) { throw Error(Errc::no_device, reason); }

void choose_gid(ChosenPort& port) {
  std::optional<GidRank> best;
  for (unsigned index = 0; index < static_cast<unsigned>(port.attributes.gid_tbl_len); ++index) {
    ibv_gid_entry entry{};
    if (port.wanted_gid.value_or(index) != index) continue;
    if (ibv_query_gid_ex(port.context.get(), port.number, index, &entry, 0) != 0) continue;
    if (const GidRank rank(entry); !best || rank.rank() > best->rank()) {
      best = rank;
      port.gid = entry;
    }
  }
  if (!best) {
    throw_unusable("port " + std::to_string(port.number) +
                   (port.wanted_gid ? " has no GID " + std::to_string(*port.wanted_gid) : " has no GID"));
  }
  const bool is_ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  if (port.wanted_gid) {
    port.gid_reason = "as asked";
  } else if (is_ethernet) {
    port.gid_reason = "the best in the table: " + best->describe();
  } else {
    port.gid_reason = "InfiniBand routes by LID";
  }
}

}  // namespace

ContextHandle open_device(const std::string& name) {
  const DeviceList list(ibv_get_device_list(nullptr));
  for (ibv_device** device = list.get(); device != nullptr && *device != nullptr; ++device) {
    if (name != ibv_get_device_name(*device)) continue;
    if ((*device)->transport_type != IBV_TRANSPORT_IB) throw_unusable("it is neither InfiniBand nor RoCE");
    return ContextHandle(made_by("ibv_open_device", ibv_open_device(*device)));
  }
  throw_unusable("it has been removed");
}

void ChosenPort::refresh() {
  const std::string name = "port " + std::to_string(number);
  if (const int error = ibv_query_port(context.get(), number, &attributes)) {
    throw Error(std::error_code(error, std::generic_category()), name + " cannot be queried");
  }
  if (attributes.state != IBV_PORT_ACTIVE) throw_unusable(name + " is not active");
  ibv_gid_entry now{};
  const bool is_unchanged = gid.port_num == number &&
                            ibv_query_gid_ex(context.get(), number, gid.gid_index, &now, 0) == 0 &&
                            std::memcmp(now.gid.raw, gid.gid.raw, sizeof(now.gid)) == 0 && now.gid_type == gid.gid_type;
  if (!is_unchanged) choose_gid(*this);
}

std::vector<std::string> verbs_device_names() {
  std::vector<std::string> names;
  const DeviceList list(ibv_get_device_list(nullptr));
  for (ibv_device** device = list.get(); device != nullptr && *device != nullptr; ++device) {
    names.emplace_back(ibv_get_device_name(*device));
  }
  if (names.empty()) {
    throw_unusable(
        "no verbs device was found; to run without hardware, start the program with `cqpoll mock -- COMMAND`");
  }
  return names;
}

ChosenPort choose_port(const nic::DeviceSelector& selector) {
  ChosenPort port{.context = open_device(selector.name), .wanted_gid = selector.address_index};
  if (const int error = ibv_query_device(port.context.get(), &port.device)) {
    throw verbs_failure("ibv_query_device", error);
  }
  std::vector<std::string> reasons;
  for (unsigned number = 1; number <= port.device.phys_port_cnt; ++number) {
    if (selector.port.value_or(number) != number) continue;
    port.number = static_cast<std::uint8_t>(number);
    try {
      port.refresh();
      port.skipped_ports = joined(reasons, ", ");
      return port;
    } catch (const Error& error) {
      reasons.emplace_back(error.what());
    }
  }
  throw_unusable(reasons.empty() ? "it has no port " + std::to_string(selector.port.value_or(1))
                                 : joined(reasons, ", "));
}

}  // namespace cqpoll::detail
