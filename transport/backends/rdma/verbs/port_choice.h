#pragma once

#include <string>
#include <vector>

#include "transport/backends/rdma/nic.h"
#include "transport/backends/rdma/verbs/handles.h"

namespace cqpoll::detail {

// An open device, with the port and the GID that are in use. Copies share the device.
struct ChosenPort {
  std::shared_ptr<ibv_context> context;
  ibv_device_attr device{};
  std::uint8_t number = 0;
  std::optional<unsigned> wanted_gid;
  std::string skipped_ports;  // why each earlier port was not chosen

  // These can change while the device is open.
  ibv_port_attr attributes{};
  ibv_gid_entry gid{};
  std::string gid_reason;

  // Queries the port again, and chooses another GID if the chosen GID has gone. Throws Error if the port cannot be used
  // now.
  void refresh();
};

// Each of these throws Error, with the reason, in place of returning nothing.
ContextHandle open_device(const std::string& name);
nic::DeviceInfo query_device_info(const std::string& name);
std::vector<std::string> verbs_device_names();
ChosenPort choose_port(const nic::DeviceSelector& selector);

}  // namespace cqpoll::detail
