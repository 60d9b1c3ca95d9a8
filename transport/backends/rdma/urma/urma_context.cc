#include "transport/backends/rdma/urma/urma_context.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

std::atomic<int> open_contexts{0};
std::atomic<pid_t> process_of_contexts{0};

bool is_bonding(std::string_view name) { return name.starts_with("bonding_dev"); }

void refuse_after_fork(const UrmaErrors& errors) {
  if (open_contexts.load() == 0 || process_of_contexts.load() == ::getpid()) return;
  throw errors.make(
      Errc::forked,
      "this process was forked while URMA was in use, which liburma does not support; fork before making a transport");
}

// liburma does not count its users, and the host may use it too. So cqpoll never calls urma_uninit(), even if cqpoll
// was the first to call urma_init().
std::vector<urma_device_t*> list_devices(const UrmaErrors& errors) {
  refuse_after_fork(errors);
  static std::mutex mutex;  // urma_init() has no lock of its own
  const std::lock_guard lock(mutex);
  if (const urma_status_t status = urma_init(nullptr); status != URMA_SUCCESS && status != URMA_EEXIST) {
    throw errors.make(Errc::no_device, "urma_init failed with status " + std::to_string(status) +
                                           "; is a provider installed in urma/ beside liburma?");
  }
  int count = 0;
  const UrmaHandle<urma_device_t*, urma_free_device_list> list(urma_get_device_list(&count));
  if (!list || count <= 0) {
    throw errors.make(Errc::no_device, "no URMA device was found; are the ubcore and uburma kernel modules loaded?");
  }
  return {list.get(), list.get() + count};
}

urma_device_t* find_device(const UrmaErrors& errors, const std::string& name) {
  std::vector<std::string> plain;
  for (urma_device_t* device : list_devices(errors)) {
    if (is_bonding(device->name)) continue;
    if (name == device->name) return device;
    plain.emplace_back(device->name);
  }
  if (!is_bonding(name)) throw errors.make(Errc::no_device, "it has been removed");
  throw errors.make(Errc::no_device,
                    "cqpoll does not support bonding devices, " +
                        (plain.empty() ? "and there is no plain one" : "so use a plain one: " + joined(plain, ", ")));
}

urma_device_attr_t query(urma_device_t* device) {
  urma_device_attr_t attributes{};
  if (urma_query_device(device, &attributes) == URMA_SUCCESS) return attributes;
  throw Error(std::make_error_code(std::errc::no_such_device),
              "urma_query_device failed; has the device been removed?");
}

std::vector<urma_eid_info_t> eids_of(urma_device_t* device) {
  std::uint32_t count = 0;
  const UrmaHandle<urma_eid_info_t, urma_free_eid_list> list(urma_get_eid_list(device, &count));
  return {list.get(), list.get() + (list ? count : 0)};
}

const auto allows_rtp = [](const auto& priority) { return priority.tp_type.bs.rtp != 0; };
const auto allows_ctp = [](const auto& priority) { return priority.tp_type.bs.ctp != 0; };

}  // namespace

UrmaContext::ContextCount::ContextCount(const UrmaErrors& errors) {
  refuse_after_fork(errors);
  process_of_contexts.store(::getpid());
  ++open_contexts;
}

UrmaContext::ContextCount::~ContextCount() { --open_contexts; }

std::vector<std::string> UrmaContext::device_names(const UrmaErrors& errors) {
  std::vector<std::string> names;
  for (const urma_device_t* device : list_devices(errors)) names.emplace_back(device->name);
  return names;
}

nic::DeviceInfo UrmaContext::query_device_info(const UrmaErrors& errors, const std::string& name) {
  urma_device_t* device = find_device(errors, name);
  const urma_device_attr_t attributes = query(device);
  const urma_device_cap_t& caps = attributes.dev_cap;
  nic::DeviceInfo info{sysfs_path_of(name),
                       {{"transport_modes", std::to_string(caps.trans_mode)},
                        {"max_jfs_depth", std::to_string(caps.max_jfs_depth)},
                        {"max_jfr_depth", std::to_string(caps.max_jfr_depth)},
                        {"max_jfc_depth", std::to_string(caps.max_jfc_depth)}}};
  std::vector<nic::DeviceInfo::Address> addresses;
  for (const urma_eid_info_t& each : eids_of(device)) {
    addresses.push_back({each.eid_index, nic::address_text(each.eid.raw), "EID"});
  }
  const auto ports = std::clamp<std::size_t>(attributes.port_cnt, 1, std::size(attributes.port_attr));
  for (unsigned index = 0; index < ports; ++index) {
    const bool is_active = attributes.port_cnt == 0 || attributes.port_attr[index].state == URMA_PORT_ACTIVE;
    info.ports.push_back({.number = index + 1, .is_active = is_active, .link = "UB", .addresses = addresses});
  }
  info.reaches_itself =
      std::ranges::any_of(caps.priority_info, allows_rtp) || std::ranges::none_of(caps.priority_info, allows_ctp);
  return info;
}

UrmaContext::UrmaContext(const UrmaErrors& errors, const nic::DeviceSelector& selector)
    : errors_(errors),
      selector_(selector),
      context_count_(errors),
      device_(find_device(errors, selector.name)),
      attributes_(query(device_)),
      port_(active_port(attributes_)) {
  choose_path();
  if ((caps().trans_mode & mode()) == 0) throw errors.make(Errc::no_device, "it has no reliable jetties");

  // EID indexes may have gaps, so the index is taken from the device's list.
  const std::vector<urma_eid_info_t> known = eids_of(device_);
  const auto chosen = std::ranges::find_if(known, [&](const urma_eid_info_t& each) {
    return selector.address_index.value_or(each.eid_index) == each.eid_index;
  });
  if (chosen == known.end()) {
    std::vector<std::string> indexes;
    indexes.reserve(known.size());
    for (const urma_eid_info_t& each : known) indexes.push_back(std::to_string(each.eid_index));
    throw errors.make(Errc::no_device, known.empty() ? "it has no EID"
                                                     : "it has no EID " + std::to_string(*selector.address_index) +
                                                           "; choose from " + joined(indexes, ", "));
  }
  context_.reset(
      errors.made_by("urma_create_context", [&] { return urma_create_context(device_, chosen->eid_index); }));
  urma_jfc_cfg_t idle{.depth = 1};
  idle_jfc_.reset(errors.made_by("urma_create_jfc", [&] { return urma_create_jfc(get(), &idle); }));
}

// A context is not tied to a port, and some devices list no ports. Ports are numbered from 1, as in verbs.
unsigned UrmaContext::active_port(const urma_device_attr_t& attributes) const {
  const auto count = std::min<std::size_t>(attributes.port_cnt, std::size(attributes.port_attr));
  if (count == 0) return 1;
  for (unsigned number = 1; number <= count; ++number) {
    if (selector_.port.value_or(number) == number && attributes.port_attr[number - 1].state == URMA_PORT_ACTIVE) {
      return number;
    }
  }
  throw errors_.make(Errc::no_device, selector_.port || count == 1
                                          ? "port " + std::to_string(selector_.port.value_or(1)) + " is not active"
                                          : "no port is active");
}

// Prefers RTP, if any priority allows it. CTP carries fewer bytes in a SEND, and cannot carry anything from a device to
// itself.
void UrmaContext::choose_path() {
  const std::span priorities(caps().priority_info);
  auto found = std::ranges::find_if(priorities, allows_rtp);
  if (found == priorities.end()) found = std::ranges::find_if(priorities, allows_ctp);
  if (found == priorities.end()) return;
  priority_ = static_cast<std::uint8_t>(found - priorities.begin());
  path_ = found->tp_type.bs.rtp != 0 ? URMA_RTP : URMA_CTP;
}

void UrmaContext::refresh() const {
  active_port(query(device_));
  const auto is_ours = [this](const urma_eid_info_t& each) {
    return each.eid_index == context_->eid_index &&
           std::memcmp(each.eid.raw, context_->eid.raw, sizeof(each.eid.raw)) == 0;
  };
  if (std::ranges::none_of(eids_of(device_), is_ours)) {
    throw Error(std::make_error_code(std::errc::no_such_device), "its EID has changed");
  }
}

std::string UrmaContext::explain() const {
  return "EID " + std::to_string(context_->eid_index) + " = " + nic::address_text(context_->eid.raw) +
         (selector_.address_index ? " (as asked), " : " (the first), ") + (mode() == URMA_TM_RC ? "RC" : "RM") +
         " jetties over " + (path_ == URMA_RTP ? "RTP" : "CTP") + " at priority " + std::to_string(priority_);
}

}  // namespace cqpoll::detail
