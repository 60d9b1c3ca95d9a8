// Querying the attributes of a device and its ports.
#include "mock_verbs/verbs/query.h"

#include <endian.h>
#include <net/if.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <limits>

#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

const PortSpec& port_of(Opened& opened, std::uint32_t number) {
  const PortSpec* port = opened.engine->spec().port(number);
  if (port == nullptr) refuse(EINVAL, "the device has no port " + std::to_string(number));
  return *port;
}

const GidEntry& gid_of(Opened& opened, std::uint32_t port, std::uint32_t index) {
  require(index < kMaxGids, EINVAL, "the index is beyond the GID table");
  return port_of(opened, port).gids[index];
}

ibv_gid_entry describe(Opened& opened, std::uint32_t port, std::uint32_t index) {
  const GidEntry& gid = gid_of(opened, port, index);
  ibv_gid_entry entry{};
  std::memcpy(entry.gid.raw, gid.gid.data(), sizeof(entry.gid));
  entry.gid_index = index;
  entry.port_num = port;
  entry.gid_type = gid.type;
  if (gid.type != IBV_GID_TYPE_IB) entry.ndev_ifindex = ::if_nametoindex(port_of(opened, port).netdev.data());
  return entry;
}

int minus_one_if(int error) { return error != 0 ? -1 : 0; }

}  // namespace

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  return control(Verb::query_device, context, [&](Opened& opened) {
    const DeviceSpec& spec = opened.engine->spec();
    const auto limit = [&](std::uint32_t Limits::*member) { return static_cast<int>(spec.limits.*member); };
    ibv_device_attr& out = *attributes;
    out = {};
    std::snprintf(out.fw_ver, sizeof(out.fw_ver), "%s", CQPOLL_VERSION);
    out.node_guid = out.sys_image_guid = htobe64(spec.guid);
    out.max_mr_size = ~std::uint64_t{0};
    out.page_size_cap = ~std::uint64_t{0xfff};
    out.vendor_id = spec.vendor_id;
    out.vendor_part_id = spec.part_id;
    out.device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
                           IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    out.max_qp = limit(&Limits::max_qp);
    out.max_qp_wr = limit(&Limits::max_qp_wr);
    out.max_sge = out.max_srq_sge = limit(&Limits::max_sge);
    out.max_sge_rd = std::min(out.max_sge, limit(&Limits::max_sge_rd));
    out.max_cq = limit(&Limits::max_cq);
    out.max_cqe = limit(&Limits::max_cqe);
    out.max_ah = std::numeric_limits<int>::max();
    out.max_mr = out.max_mw = limit(&Limits::max_mr);
    out.max_pd = limit(&Limits::max_pd);
    out.max_srq = limit(&Limits::max_srq);
    out.max_srq_wr = limit(&Limits::max_srq_wr);
    out.max_qp_rd_atom = out.max_qp_init_rd_atom = limit(&Limits::max_rd_atomic);
    out.max_res_rd_atom = out.max_qp * out.max_qp_rd_atom;
    out.atomic_cap = IBV_ATOMIC_HCA;
    out.max_pkeys = static_cast<std::uint16_t>(std::ranges::max(spec.ports, {}, &PortSpec::pkey_count).pkey_count);
    out.phys_port_cnt = static_cast<std::uint8_t>(spec.port_count);
  });
}

// `size` is the size of the caller's structure, which may be an older or a newer version than this library's.
int verbs::query_device_ex(ibv_context* context, const ibv_query_device_ex_input* /*input*/,
                           ibv_device_attr_ex* attributes, std::size_t size) noexcept {
  ibv_device_attr_ex out{};
  if (const int error = ibv_query_device(context, &out.orig_attr); error != 0) return error;
  out.device_cap_flags_ex = out.orig_attr.device_cap_flags;
  out.phys_port_cnt_ex = out.orig_attr.phys_port_cnt;
  std::memset(attributes, 0, size);
  std::memcpy(attributes, &out, std::min(size, sizeof(out)));
  return 0;
}

int ibv_query_port(ibv_context* context, std::uint8_t port_num, _compat_ibv_port_attr* attributes) {
  return control(Verb::query_port, context, [&](Opened& opened) {
    constexpr std::uint8_t kDisabled = 3;
    constexpr std::uint8_t kLinkUp = 5;
    const PortSpec& port = port_of(opened, port_num);
    ibv_port_attr out{};
    const bool active = opened.engine->is_port_active(port_num);
    out.state = active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    out.phys_state = active ? kLinkUp : kDisabled;
    out.max_mtu = IBV_MTU_4096;
    out.active_mtu = port.mtu;
    out.gid_tbl_len = kMaxGids;
    out.max_msg_sz = opened.engine->limits().max_message;
    out.pkey_tbl_len = static_cast<std::uint16_t>(port.pkey_count);
    out.lid = port.lid;
    out.max_vl_num = 1;
    out.active_width = port.rate.lanes == 4 ? 2 : 1;
    out.active_speed = port.rate.speed;
    out.link_layer = port.ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    out.flags = port.ethernet ? IBV_QPF_GRH_REQUIRED : 0;
    // Copy only the older fields. A caller of this symbol may have been built when the structure ended at that offset.
    std::memcpy(attributes, &out, offsetof(ibv_port_attr, port_cap_flags2));
  });
}

// The installed headers may be too old to declare this function. The speed is in units of 100 Mb/s.
int query_port_speed(ibv_context* context, std::uint32_t port_num, std::uint64_t* speed) asm("ibv_query_port_speed");
int query_port_speed(ibv_context* context, std::uint32_t port_num, std::uint64_t* speed) {
  return control(Verb::query_port, context,
                 [&](Opened& opened) { *speed = std::uint64_t{10} * port_of(opened, port_num).rate.gbps; });
}

int ibv_query_gid(ibv_context* context, std::uint8_t port_num, int index, ibv_gid* gid) {
  const auto position = static_cast<std::uint32_t>(index);
  return minus_one_if(control(Verb::query_gid, context, [&](Opened& opened) {
    *gid = std::bit_cast<ibv_gid>(gid_of(opened, port_num, position).gid);
  }));
}

int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port_num, std::uint32_t gid_index, ibv_gid_entry* entry,
                      std::uint32_t flags, std::size_t entry_size) {
  return control(Verb::query_gid, context, [&](Opened& opened) {
    require(flags == 0 && entry_size >= sizeof(*entry), EINVAL, "flags must be 0");
    require(gid_of(opened, port_num, gid_index).present(), ENODATA, "that entry of the GID table is empty");
    *entry = describe(opened, port_num, gid_index);
  });
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t max_entries, std::uint32_t flags,
                             std::size_t entry_size) {
  std::size_t count = 0;
  const int error = control(Verb::query_gid, context, [&](Opened& opened) {
    require(flags == 0 && entry_size == sizeof(*entries), EINVAL, "flags must be 0");
    for (std::uint32_t port = 1; port <= opened.engine->spec().port_count; ++port) {
      for (std::uint32_t index = 0; index < kMaxGids; ++index) {
        if (!gid_of(opened, port, index).present()) continue;
        require(count < max_entries, EINVAL, "the array is too short for the GID tables");
        entries[count++] = describe(opened, port, index);
      }
    }
  });
  return error != 0 ? -error : static_cast<ssize_t>(count);
}

// This function is private to rdma-core, whose own tools call it. The type is 1 for RoCE v2, and 0 for InfiniBand and
// RoCE v1.
extern "C" int ibv_query_gid_type(ibv_context* context, std::uint8_t port_num, unsigned index, unsigned* type) {
  return minus_one_if(control(Verb::query_gid, context, [&](Opened& opened) {
    *type = gid_of(opened, port_num, index).type == IBV_GID_TYPE_ROCE_V2 ? 1 : 0;
  }));
}

int ibv_query_pkey(ibv_context* context, std::uint8_t port_num, int index, __be16* pkey) {
  return minus_one_if(control(Verb::query_pkey, context, [&](Opened& opened) {
    const PortSpec& port = port_of(opened, port_num);
    const auto position = static_cast<std::uint32_t>(index);
    require(position < port.pkey_count, EINVAL, "the index is beyond the P_Key table");
    *pkey = htobe16(port.pkeys[position]);
  }));
}

int ibv_get_pkey_index(ibv_context* context, std::uint8_t port_num, __be16 pkey) {
  int index = -1;
  control(Verb::query_pkey, context, [&](Opened& opened) {
    const PortSpec& port = port_of(opened, port_num);
    const auto found = std::ranges::find(port.pkeys, be16toh(pkey)) - port.pkeys.begin();
    require(found < port.pkey_count, ENOENT, "the P_Key table does not hold that key");
    index = static_cast<int>(found);
  });
  return index;
}
