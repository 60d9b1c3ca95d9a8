// Binding, listening, and resolving addresses and routes.

#include "mock_verbs/cm/calls.h"
#include "mock_verbs/cm/id.h"
#include "mock_verbs/cm/synchronous.h"
#include "mock_verbs/engine/cm_addresses.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
  return call_on(Verb::cm_bind_addr, to_mock(id), [&] {
    if (addr == nullptr) refuse(EINVAL, "an address is needed");
    {
      const auto lock = to_mock(id).library->lock();
      to_mock(id).engine->bind(cm_address_of(*addr));
    }
    publish_addresses(to_mock(id));
  });
}

int rdma_listen(rdma_cm_id* id, int backlog) {
  return call_on(Verb::cm_listen, to_mock(id), [&] {
    const auto lock = to_mock(id).library->lock();
    to_mock(id).engine->listen(backlog);
    id->route.addr.src_storage = socket_address_of(to_mock(id).engine->source());
  });
}

// Resolving an address or a route gives its result at once, so the timeouts of these two calls never matter.
int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int /*timeout_ms*/) {
  return call_on(Verb::cm_resolve_addr, to_mock(id), [&] {
    if (dst_addr == nullptr) refuse(EINVAL, "a destination is needed");
    const bool has_source = src_addr != nullptr && src_addr->sa_family != AF_UNSPEC;
    const auto source = has_source ? std::optional(cm_address_of(*src_addr)) : std::nullopt;
    start_operation(to_mock(id), [&](CmId& engine) { engine.resolve_address(source, cm_address_of(*dst_addr)); });
  });
}

int rdma_resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
  return call_on(Verb::cm_resolve_route, to_mock(id),
                 [&] { start_operation(to_mock(id), [](CmId& engine) { engine.resolve_route(); }); });
}

// sockaddr_in and sockaddr_in6 keep the port at the same offset, so these two calls work for both families.
__be16 rdma_get_src_port(rdma_cm_id* id) { return id->route.addr.src_sin.sin_port; }
__be16 rdma_get_dst_port(rdma_cm_id* id) { return id->route.addr.dst_sin.sin_port; }
