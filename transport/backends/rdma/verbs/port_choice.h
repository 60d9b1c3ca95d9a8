#pragma once

#include <string>
#include <vector>

#include "transport/backends/rdma/nic.h"
#include "transport/backends/rdma/verbs/gid_table.h"
#include "transport/backends/rdma/verbs/handles.h"

namespace cqpoll::detail {

// An open device, with the port that is in use. Copies share the device.
struct ChosenPort {
  bool is_ethernet() const { return attributes.link_layer == IBV_LINK_LAYER_ETHERNET; }
  // Queries the port and its tables again. Throws Error if the port cannot be used now.
  void refresh();

  std::shared_ptr<ibv_context> context;
  ibv_device_attr device{};
  std::uint8_t number = 0;
  std::optional<unsigned> wanted_gid;
  std::optional<unsigned> wanted_pkey;
  std::string skipped_ports;  // why each earlier port was not chosen

  // These can change while the device is open.
  ibv_port_attr attributes{};
  std::vector<Gid> gids;  // those that may be used, the best first; there is at least one
  std::uint16_t pkey_index = 0;
};

// The room that ibv_query_gid_table() needs for the device of that port.
std::size_t gid_capacity(const ibv_device_attr& device, const ibv_port_attr& port);

// Each of these throws Error, with the reason, in place of returning nothing.
ContextHandle open_device(const std::string& name);
nic::DeviceInfo query_device_info(const std::string& name);
std::vector<std::string> verbs_device_names();
ChosenPort choose_port(const nic::DeviceSelector& selector, std::optional<unsigned> pkey);

}  // namespace cqpoll::detail
