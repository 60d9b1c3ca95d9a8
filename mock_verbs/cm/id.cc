#include "mock_verbs/cm/id.h"

#include <algorithm>
#include <bit>

#include "mock_verbs/cm/calls.h"
#include "mock_verbs/engine/cm_addresses.h"

namespace cqpoll::mock::cm {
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

void publish_addresses(Id& id) {
  std::unique_lock lock = id.library->lock();
  const Fabric& fabric = id.library->dispatcher->fabric();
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
  ibv_context* context = check_created(id.library->context_of(source.device), "ibv_open_device");
  if (id.pd == nullptr) id.pd = id.library->default_pd_of(context);
  id.verbs = context;
}

}  // namespace cqpoll::mock::cm
