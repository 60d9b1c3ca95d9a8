#include "transport/backends/rdma/verbs/gid_rank.h"
#include "transport/backends/rdma/verbs/port_choice.h"

namespace cqpoll::detail {
namespace {

nic::DeviceInfo::Port query_port_info(ibv_context* context, std::uint8_t number) {
  ibv_port_attr attributes{};
  if (const int error = ibv_query_port(context, number, &attributes)) throw verbs_failure("ibv_query_port", error);
  const bool is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  nic::DeviceInfo::Port port{number, attributes.state == IBV_PORT_ACTIVE, is_roce ? "RoCE" : "InfiniBand",
                             128U << attributes.active_mtu, 128U << attributes.max_mtu};
  for (unsigned index = 0; index < static_cast<unsigned>(attributes.gid_tbl_len); ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(context, number, index, &entry, 0) != 0) continue;
    const GidRank rank(entry);
    port.addresses.push_back({.index = index,
                              .text = nic::address_text(entry.gid.raw),
                              .kind = is_roce ? rank.describe() : "LID " + std::to_string(attributes.lid),
                              .is_link_local = is_roce && !rank.is_routable,
                              .is_foreign = is_roce && rank.is_routable && !rank.is_own,
                              .is_roce_v1 = is_roce && !rank.is_v2});
  }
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
    info.ports.push_back(query_port_info(context.get(), static_cast<std::uint8_t>(number)));
  }
  return info;
}

}  // namespace cqpoll::detail
