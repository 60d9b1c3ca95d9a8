#include "transport/backends/rdma/urma/urma_context.h"

#include <urma_ubagg.h>

#include <algorithm>

#include "runtime/log.h"

namespace cqpoll::detail {

UrmaContext::UrmaContext(const UrmaErrors& errors, nic::DeviceSelector selector, TransportOptions options)
    : errors_(errors),
      selector_(std::move(selector)),
      options_(std::move(options)),
      device_(query_urma_device(errors, name())),
      port_(active_port(device_.attributes)),
      context_(create_urma_context(errors, name(), chosen_eid_index())) {
  if (is_bonding()) set_bonding_mode();
  urma_jfc_cfg_t idle{.depth = 1};
  idle_jfc_.reset(errors.made_by("urma_create_jfc", [&] { return urma_create_jfc(get(), &idle); }));
}

// EID indexes may have gaps, so the index is taken from the device's list.
std::uint32_t UrmaContext::chosen_eid_index() const {
  std::vector<std::string> indexes;
  for (const urma_eid_info_t& each : eids()) {
    if (selector_.address_index.value_or(each.eid_index) == each.eid_index) return each.eid_index;
    indexes.push_back(std::to_string(each.eid_index));
  }
  if (indexes.empty() || !selector_.address_index) throw errors_.make(Errc::no_device, "it has no EID");
  throw errors_.make(Errc::no_device, "it has no EID " + std::to_string(*selector_.address_index) + "; choose from " +
                                          joined(indexes, ", "));
}

// At this level the device stands for one I/O die's primary EID, which reaches the whole plane and which liburma does
// not name otherwise. At the default level, every receive would go to the first port. The other modes need every send
// signalled, or do not keep the order.
void UrmaContext::set_bonding_mode() const {
  bondp_set_bonding_mode_in_t mode{BONDP_BONDING_MODE_STANDALONE, BONDP_BONDING_LEVEL_IODIE};
  urma_user_ctl_in_t in{reinterpret_cast<std::uintptr_t>(&mode), sizeof(mode), BONDP_USER_CTL_SET_BONDING_MODE};
  urma_user_ctl_out_t out{};
  if (const urma_status_t status = urma_user_ctl(get(), &in, &out); status != URMA_SUCCESS) {
    throw errors_.of_call("urma_user_ctl, which sets the bonding mode,", status);
  }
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

void UrmaContext::refresh() const {
  const UrmaDevice now = query_urma_device(errors_, name());
  active_port(now.attributes);
  const auto is_ours = [this](const urma_eid_info_t& each) {
    return each.eid_index == context_->eid_index && std::ranges::equal(each.eid.raw, context_->eid.raw);
  };
  if (std::ranges::none_of(now.eids, is_ours)) {
    throw Error(std::make_error_code(std::errc::no_such_device), "its EID has changed");
  }
}

}  // namespace cqpoll::detail
