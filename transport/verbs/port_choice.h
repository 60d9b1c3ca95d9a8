#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cqpoll/transport.h"
#include "transport/verbs/handles.h"

namespace cqpoll::detail {

struct ChosenPort {
  ContextHandle context;
  ibv_device_attr device{};
  std::uint8_t number = 0;
  std::optional<unsigned> wanted_gid;
  std::string why_device;

  // These can change while the device is open.
  ibv_port_attr attributes{};
  ibv_gid_entry gid{};
  std::string why_gid;

  // Looks at the port again, and chooses another GID if the last has gone. Throws Error if the port is of no use now.
  void refresh();
};

// Opens the ports that the options ask for, but for those `taken` (a device's name, and a number). Adds a line to
// `passed_over` for each device that will not do. Throws Error for a list of devices that makes no sense.
std::vector<ChosenPort> choose_ports(const TransportOptions& options,
                                     const std::vector<std::pair<std::string, unsigned>>& taken,
                                     std::vector<std::string>& passed_over);

}  // namespace cqpoll::detail
