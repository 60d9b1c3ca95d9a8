#include "mock_verbs/engine/route_header.h"
#include "mock_verbs/engine/transitions.h"
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  return create(Verb::create_ah, pd, [&](Opened& opened, Call&) {
    check_address(*attr, opened.engine->spec());
    return opened.ahs.add(opened, 0, [&](Ah& ah) {
      ah.context = pd->context;
      ah.pd = pd;
      ah.handle = pd->handle;
      ah.attributes = *attr;
      ++to_mock(pd).users;
    });
  });
}

int ibv_destroy_ah(ibv_ah* ah) {
  return control(Verb::destroy_ah, ah, [&](Opened& opened) {
    --to_mock(ah->pd).users;
    opened.ahs.remove(opened.node(), to_mock(ah));
  });
}

int ibv_init_ah_from_wc(ibv_context* context, std::uint8_t port_num, ibv_wc* wc, ibv_grh* grh, ibv_ah_attr* ah_attr) {
  *ah_attr = {.dlid = wc->slid, .sl = wc->sl, .src_path_bits = wc->dlid_path_bits, .port_num = port_num};
  if ((wc->wc_flags & IBV_WC_GRH) == 0) return 0;
  const int error = control(Verb::query_gid, context, [&](Opened& opened) {
    const PortSpec* port = opened.engine->spec().port(port_num);
    if (port == nullptr) refuse(EINVAL, "the device has no such port");
    const ReturnPath path = return_path_of(*grh);
    const auto* own_gid = std::ranges::find_if(port->gids, [&](const GidEntry& entry) {
      return entry.gid == path.own_gid && (entry.type == IBV_GID_TYPE_ROCE_V2) == path.is_roce_v2;
    });
    require(own_gid != port->gids.end(), ENOENT, "the datagram was sent to no GID of that port");
    ah_attr->is_global = 1;
    ah_attr->grh = path.route;
    ah_attr->grh.sgid_index = static_cast<std::uint8_t>(own_gid - port->gids.begin());
  });
  return error != 0 ? -1 : 0;
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, std::uint8_t port_num) {
  ibv_ah_attr attributes{};
  return ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attributes) == 0 ? ibv_create_ah(pd, &attributes)
                                                                               : nullptr;
}
