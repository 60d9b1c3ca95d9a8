#include <endian.h>

#include <algorithm>

#include "transport/backends/rdma/verbs/port_choice.h"

namespace cqpoll::detail {
namespace {

nic::DeviceInfo::Port query_port_info(ibv_context* context, const ibv_device_attr& device, std::uint8_t number) {
  ibv_port_attr attributes{};
  if (const int error = ibv_query_port(context, number, &attributes)) throw verbs_failure("ibv_query_port", error);
  const bool is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  nic::DeviceInfo::Port port{number, attributes.state == IBV_PORT_ACTIVE, is_roce ? "RoCE" : "InfiniBand",
                             128U << attributes.active_mtu, 128U << attributes.max_mtu};
  for (const Gid& gid : read_gid_table(context, number, gid_capacity(device, attributes))) {
    port.addresses.push_back({.index = gid.index,
                              .text = nic::address_text(gid.address),
                              .kind = is_roce ? gid.describe() : "LID " + std::to_string(attributes.lid),
                              .is_link_local = is_roce && is_link_local(gid.address),
                              .is_foreign = is_roce && !is_link_local(gid.address) && !gid.is_own(),
                              .is_roce_v1 = gid.type == IBV_GID_TYPE_ROCE_V1});
  }
  std::ranges::sort(port.addresses, {}, &nic::DeviceInfo::Address::index);
  __be16 first_pkey = 0;
  port.is_limited_member = ibv_query_pkey(context, number, 0, &first_pkey) == 0 && be16toh(first_pkey) < 0x8000;
  return port;
}

}  // namespace

nic::DeviceInfo query_device_info(const std::string& name) {
  const ContextHandle context = open_device(name);
  ibv_device_attr device{};
  if (const int error = ibv_query_device(context.get(), &device)) throw verbs_failure("ibv_query_device", error);
  nic::DeviceInfo info{context->device->ibdev_path,
                       {{"firmware", device.fw_ver},
                        {"vendor_id", std::to_string(device.vendor_id)},
                        {"part_id", std::to_string(device.vendor_part_id)},
                        {"max_qp", std::to_string(device.max_qp)},
                        {"max_qp_wr", std::to_string(device.max_qp_wr)},
                        {"max_sge", std::to_string(device.max_sge)},
                        {"max_cqe", std::to_string(device.max_cqe)},
                        {"max_srq", std::to_string(device.max_srq)}}};
  for (unsigned number = 1; number <= device.phys_port_cnt; ++number) {
    info.ports.push_back(query_port_info(context.get(), device, static_cast<std::uint8_t>(number)));
  }
  return info;
}

}  // namespace cqpoll::detail
