#pragma once

#include <string>
#include <vector>

#include "transport/backends/rdma/nic.h"
#include "transport/backends/rdma/verbs/handles.h"

namespace cqpoll::detail {

struct ChosenPort {
  ContextHandle context;
  ibv_device_attr device{};
  std::uint8_t number = 0;
  std::optional<unsigned> wanted_gid;
  std::string ports_passed_over;

  // These can change while the device is open.
  ibv_port_attr attributes{};
  ibv_gid_entry gid{};
  std::string why_gid;

  // Looks at the port again, and chooses another GID if the last has gone. Throws Error if the port is of no use now.
  void refresh();
};

// All throw Error rather than return none.
ContextHandle open_device(const std::string& name);
nic::DeviceInfo query_device_info(const std::string& name);
std::vector<std::string> verbs_device_names();
ChosenPort choose_port(const nic::DeviceSelector& wish);

}  // namespace cqpoll::detail
