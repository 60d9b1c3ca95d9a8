#include "transport/backends/rdma/verbs/port_choice.h"

#include <endian.h>

#include <algorithm>
#include <mutex>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

using DeviceList = std::unique_ptr<ibv_device*, Destroy<ibv_free_device_list>>;

// The caller records the reason, and may then try another port, device or back end.
[[noreturn]] void throw_unusable(const std::string& reason) { throw Error(Errc::no_device, reason); }

constexpr unsigned kFullMember = 0x8000;

// As UCX does, this takes an entry of the partition that makes the port a full member, if there is one.
std::uint16_t find_pkey(const ChosenPort& port, unsigned wanted) {
  std::optional<std::uint16_t> limited;
  for (std::uint16_t index = 0; index < port.attributes.pkey_tbl_len; ++index) {
    __be16 entry = 0;
    if (ibv_query_pkey(port.context.get(), port.number, index, &entry) != 0) continue;
    if (be16toh(entry) == (wanted | kFullMember)) return index;
    if (be16toh(entry) == (wanted & ~kFullMember) && !limited) limited = index;
  }
  if (limited) return *limited;
  throw_unusable("port " + std::to_string(port.number) + " is not in the partition " + nic::pkey_text(wanted) +
                 (port.is_ethernet() ? "; RoCE has only 0xffff" : "; ask for it at the subnet manager"));
}

// On an old kernel, a fork leaves the device with the child's copy of a page that this process writes to. libibverbs
// protects its queues and the registered memory from that, but only if it is asked before any are made.
void protect_from_forks() {
  static std::once_flag once;
  if (ibv_is_fork_initialized() != IBV_FORK_DISABLED || ibv_fork_init() == 0) return;
  std::call_once(once, [] {
    log_warning(
        "this kernel needs ibv_fork_init(), and other code has used verbs too early for that, so a fork() would "
        "corrupt "
        "the connections; set RDMAV_FORK_SAFE=1 in the environment");
  });
}

}  // namespace

ContextHandle open_device(const std::string& name) {
  const DeviceList list(ibv_get_device_list(nullptr));
  for (ibv_device** device = list.get(); device != nullptr && *device != nullptr; ++device) {
    if (name != ibv_get_device_name(*device)) continue;
    if ((*device)->transport_type != IBV_TRANSPORT_IB) {
      const bool is_iwarp = (*device)->transport_type == IBV_TRANSPORT_IWARP;
      throw_unusable(is_iwarp
                         ? "it is an iWARP device, which cqpoll cannot use; if it has a RoCE v2 mode, switch to that"
                         : "it is neither InfiniBand nor RoCE, so cqpoll cannot use it; EFA is such a device");
    }
    protect_from_forks();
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
  gids = read_gid_table(context.get(), number, gid_capacity(device, attributes), gids);
  if (wanted_gid) std::erase_if(gids, [this](const Gid& each) { return each.index != *wanted_gid; });
  if (gids.empty()) throw_unusable(name + (wanted_gid ? " has no GID " + std::to_string(*wanted_gid) : " has no GID"));
  if (wanted_pkey) pkey_index = find_pkey(*this, *wanted_pkey);
}

// Another port of the device may have a longer table. The kernel takes at most 64 KiB of entries.
std::size_t gid_capacity(const ibv_device_attr& device, const ibv_port_attr& port) {
  constexpr std::size_t kMost = UINT16_MAX / sizeof(ibv_gid_entry);
  return device.phys_port_cnt == 1 ? std::min(static_cast<std::size_t>(port.gid_tbl_len), kMost) : kMost;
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

ChosenPort choose_port(const nic::DeviceSelector& selector, std::optional<unsigned> pkey) {
  ChosenPort port{.context = open_device(selector.name), .wanted_gid = selector.address_index, .wanted_pkey = pkey};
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
