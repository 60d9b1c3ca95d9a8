// Binding, listening, and resolving addresses and routes.
#include <bit>

#include "mock_verbs/cm/objects.h"
#include "mock_verbs/engine/cm_addresses.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

ibv_gid gid_at(const Fabric& fabric, const CmAddress& address) {
  return std::bit_cast<ibv_gid>(port_at(fabric, address).gids[address.gid_index].gid);
}

void publish_route(Id& id, const Fabric& fabric, const CmAddress& source, const CmAddress& destination) {
  const PortSpec& near = port_at(fabric, source);
  const PortSpec& far = port_at(fabric, destination);
  id.path = {.dgid = gid_at(fabric, destination),
             .sgid = gid_at(fabric, source),
             .dlid = htons(far.lid),
             .slid = htons(near.lid),
             .hop_limit = path_between(fabric, source, destination).grh.hop_limit,
             .traffic_class = id.type_of_service,
             .reversible = 1,
             .numb_path = 1,
             .pkey = 0xffff,
             .mtu = static_cast<std::uint8_t>(std::min(near.mtu, far.mtu)),
             .rate = IBV_RATE_100_GBPS,
             .packet_life_time = static_cast<std::uint8_t>(std::max<int>(id.ack_timeout, 1) - 1)};
  id.route.path_rec = &id.path;
  id.route.num_paths = 1;
}

}  // namespace

void cm::publish_addresses(Id& id) {
  std::unique_lock lock = id.library->lock();
  const Fabric& fabric = id.library->exchange->fabric();
  const CmAddress source = id.engine->source();
  const CmAddress& destination = id.engine->destination();
  id.route.addr.src_storage = socket_address_of(source);
  id.route.addr.dst_storage = socket_address_of(destination);
  if (source.device == CmAddress::kAnyDevice) return;
  id.port_num = source.device_port;
  id.route.addr.addr.ibaddr = {gid_at(fabric, source), is_any(destination) ? ibv_gid{} : gid_at(fabric, destination),
                               0xffff};
  if (id.engine->has_route() && !is_any(destination)) publish_route(id, fabric, source, destination);
  lock.unlock();
  if (id.verbs != nullptr) return;
  ibv_context* context = made(id.library->context_of(source.device), "ibv_open_device");
  if (id.pd == nullptr) id.pd = id.library->default_pd_of(context);
  id.verbs = context;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
  return call_on(Verb::cm_bind_addr, own(id), [&] {
    if (addr == nullptr) refuse(EINVAL, "an address is needed");
    {
      const auto lock = own(id).library->lock();
      own(id).engine->bind(cm_address_of(*addr));
    }
    publish_addresses(own(id));
  });
}

int rdma_listen(rdma_cm_id* id, int backlog) {
  return call_on(Verb::cm_listen, own(id), [&] {
    const auto lock = own(id).library->lock();
    own(id).engine->listen(backlog);
    id->route.addr.src_storage = socket_address_of(own(id).engine->source());
  });
}

// Both answer at once, so their timeouts never matter.
int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int /*timeout_ms*/) {
  return call_on(Verb::cm_resolve_addr, own(id), [&] {
    if (dst_addr == nullptr) refuse(EINVAL, "a destination is needed");
    const bool has_source = src_addr != nullptr && src_addr->sa_family != AF_UNSPEC;
    const auto source = has_source ? std::optional(cm_address_of(*src_addr)) : std::nullopt;
    begin(own(id), [&](CmId& engine) { engine.resolve_address(source, cm_address_of(*dst_addr)); });
  });
}

int rdma_resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
  return call_on(Verb::cm_resolve_route, own(id),
                 [&] { begin(own(id), [](CmId& engine) { engine.resolve_route(); }); });
}

// The port is in the same place in both families.
__be16 rdma_get_src_port(rdma_cm_id* id) { return id->route.addr.src_sin.sin_port; }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return id->route.addr.dst_sin.sin_port; }
