#include "transport/backends/rdma/urma/urma_devices.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

namespace cqpoll::detail {
namespace {

std::atomic<int> open_contexts{0};
std::atomic<pid_t> process_of_contexts{0};

// The devices, which may be used only while this object exists: the next listing frees the record of a removed device.
class DeviceList {
 public:
  // liburma does not count its users, and the host may use it too. So cqpoll never calls urma_uninit(), even if cqpoll
  // was the first to call urma_init().
  explicit DeviceList(const UrmaErrors& errors) {
    if (open_contexts.load() != 0 && process_of_contexts.load() != ::getpid()) {
      throw errors.make(Errc::forked,
                        "this process was forked while URMA was in use, which liburma does not support; fork before "
                        "making a transport");
    }
    static std::mutex mutex;  // urma_init() has no lock of its own either
    lock_ = std::unique_lock(mutex);
    if (const urma_status_t status = urma_init(nullptr); status != URMA_SUCCESS && status != URMA_EEXIST) {
      throw errors.make(Errc::no_device, "urma_init failed with status " + std::to_string(status) +
                                             "; is a provider installed in urma/ beside liburma?");
    }
    int count = 0;
    list_.reset(urma_get_device_list(&count));
    if (list_ && count > 0) devices_ = {list_.get(), static_cast<std::size_t>(count)};
  }

  std::span<urma_device_t*> devices() const { return devices_; }

  urma_device_t* find(const std::string& name) const {
    const auto found = std::ranges::find_if(devices_, [&](const urma_device_t* each) { return name == each->name; });
    if (found != devices_.end()) return *found;
    throw Error(std::make_error_code(std::errc::no_such_device), "it has been removed");
  }

 private:
  std::unique_lock<std::mutex> lock_;
  UrmaHandle<urma_device_t*, urma_free_device_list> list_;
  std::span<urma_device_t*> devices_;
};

}  // namespace

std::vector<std::string> urma_device_names(const UrmaErrors& errors) {
  const DeviceList list(errors);
  std::vector<std::string> names;
  for (const urma_device_t* device : list.devices()) names.emplace_back(device->name);
  if (!names.empty()) return names;
  throw errors.make(Errc::no_device, "no URMA device was found; are the ubcore and uburma kernel modules loaded?");
}

UrmaDevice query_urma_device(const UrmaErrors& errors, const std::string& name) {
  const DeviceList list(errors);
  UrmaDevice device;
  if (urma_query_device(list.find(name), &device.attributes) != URMA_SUCCESS) {
    throw Error(std::make_error_code(std::errc::no_such_device),
                "urma_query_device failed; has the device been removed?");
  }
  std::uint32_t count = 0;
  const UrmaHandle<urma_eid_info_t, urma_free_eid_list> eids(urma_get_eid_list(list.find(name), &count));
  device.eids.assign(eids.get(), eids.get() + (eids ? count : 0));
  return device;
}

nic::DeviceInfo urma_device_info(const UrmaErrors& errors, const std::string& name) {
  const auto [attributes, eids] = query_urma_device(errors, name);
  const urma_device_cap_t& caps = attributes.dev_cap;
  nic::DeviceInfo info{urma_sysfs_path(name),
                       {{"transport_modes", std::to_string(caps.trans_mode)},
                        {"max_jfs_depth", std::to_string(caps.max_jfs_depth)},
                        {"max_jfr_depth", std::to_string(caps.max_jfr_depth)},
                        {"max_jfc_depth", std::to_string(caps.max_jfc_depth)}}};
  std::vector<nic::DeviceInfo::Address> addresses;
  addresses.reserve(eids.size());
  for (const urma_eid_info_t& each : eids)
    addresses.push_back({each.eid_index, nic::address_text(each.eid.raw), "EID"});
  const auto ports = std::clamp<std::size_t>(attributes.port_cnt, 1, std::size(attributes.port_attr));
  for (unsigned index = 0; index < ports; ++index) {
    const bool is_active = attributes.port_cnt == 0 || attributes.port_attr[index].state == URMA_PORT_ACTIVE;
    info.ports.push_back({.number = index + 1, .is_active = is_active, .link = "UB", .addresses = addresses});
  }
  const auto allows_rtp = [](const auto& priority) { return priority.tp_type.bs.rtp != 0; };
  const auto allows_ctp = [](const auto& priority) { return priority.tp_type.bs.ctp != 0; };
  info.reaches_itself = !is_bonding_device(name) && (std::ranges::any_of(caps.priority_info, allows_rtp) ||
                                                     std::ranges::none_of(caps.priority_info, allows_ctp));
  info.reports_port_states = false;  // udma and bonding say "active" whatever the cable does
  return info;
}

void DeleteContext::operator()(urma_context_t* context) const noexcept {
  urma_delete_context(context);
  --open_contexts;
}

ContextOwner create_urma_context(const UrmaErrors& errors, const std::string& name, std::uint32_t eid_index) {
  const DeviceList list(errors);
  urma_device_t* device = list.find(name);
  ContextOwner context(errors.made_by("urma_create_context", [&] { return urma_create_context(device, eid_index); }));
  process_of_contexts.store(::getpid());
  ++open_contexts;
  return context;
}

}  // namespace cqpoll::detail
