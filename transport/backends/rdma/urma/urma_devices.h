#pragma once

#include <urma_api.h>

#include <string>
#include <vector>

#include "transport/backends/rdma/nic.h"
#include "transport/backends/rdma/urma/urma_errors.h"

// What liburma says of its devices. Any thread may call these functions, which throw Error.
namespace cqpoll::detail {

struct UrmaDevice {
  urma_device_attr_t attributes{};
  std::vector<urma_eid_info_t> eids;
};

inline bool is_bonding_device(std::string_view name) { return name.starts_with("bonding_dev"); }
inline std::string urma_sysfs_path(const std::string& name) { return "/sys/class/ubcore/" + name; }

std::vector<std::string> urma_device_names(const UrmaErrors& errors);
// The code is std::errc::no_such_device if the device has been removed.
UrmaDevice query_urma_device(const UrmaErrors& errors, const std::string& name);
nic::DeviceInfo urma_device_info(const UrmaErrors& errors, const std::string& name);

// A context of a device. While a process has one, a child that it forks cannot use URMA.
struct DeleteContext {
  void operator()(urma_context_t* context) const noexcept;
};
using ContextOwner = std::unique_ptr<urma_context_t, DeleteContext>;
ContextOwner create_urma_context(const UrmaErrors& errors, const std::string& name, std::uint32_t eid_index);

}  // namespace cqpoll::detail
