#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/backends/rdma/nic.h"

namespace cqpoll::detail {

struct OpenedPort {
  std::string device;
  std::unique_ptr<nic::Port> port;
  bool was_named = false;
};

// The kinds of device that the options allow, the best first.
std::vector<Backend> kinds_allowed(const TransportOptions& options);

// Throws Error, saying why, if it cannot be loaded.
nic::Library& driver_of(Backend kind);

// Those of the device's NUMA node; none if that cannot be told.
std::vector<int> cpus_near(const std::string& sysfs_path);

// Opens the ports of that kind that the options ask for. Adds a line to `passed_over` for each device that will not do.
// Throws Error only for a list of devices that makes no sense.
std::vector<OpenedPort> open_ports(Backend kind, const TransportOptions& options,
                                   std::vector<std::string>& passed_over);

}  // namespace cqpoll::detail
