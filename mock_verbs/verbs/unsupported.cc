// libibverbs exports these functions, but the mock device does not support them. Unsupported calls that go through the
// context's operations need no stub, because <infiniband/verbs.h> itself refuses them.
#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

namespace {

int unsupported() {
  errno = EOPNOTSUPP;
  return EOPNOTSUPP;
}

std::nullptr_t nothing() {
  errno = EOPNOTSUPP;
  return nullptr;
}

}  // namespace

int ibv_attach_mcast(ibv_qp*, const ibv_gid*, std::uint16_t) { return unsupported(); }
int ibv_detach_mcast(ibv_qp*, const ibv_gid*, std::uint16_t) { return unsupported(); }
int ibv_query_ece(ibv_qp*, ibv_ece*) { return unsupported(); }
int ibv_set_ece(ibv_qp*, ibv_ece*) { return unsupported(); }
int ibv_resolve_eth_l2_from_gid(ibv_context*, ibv_ah_attr*, std::uint8_t[ETHERNET_LL_SIZE], std::uint16_t*) {
  return unsupported();
}
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int) { return nothing(); }

ibv_context* ibv_import_device(int) { return nothing(); }
ibv_pd* ibv_import_pd(ibv_context*, std::uint32_t) { return nothing(); }
ibv_mr* ibv_import_mr(ibv_pd*, std::uint32_t) { return nothing(); }
ibv_dm* ibv_import_dm(ibv_context*, std::uint32_t) { return nothing(); }
void ibv_unimport_pd(ibv_pd*) {}
void ibv_unimport_mr(ibv_mr*) {}
void ibv_unimport_dm(ibv_dm*) {}

// Vendor libraries bind to these private symbols when they are loaded, and call some of them to register their drivers.
// No mock device belongs to a vendor's driver, so those libraries never get any further. The list of symbols is
// generated from the installed libibverbs.
using AnyObject = void*;
#define CQPOLL_PRIVATE_CALL(name) \
  int name() { return unsupported(); }
#define CQPOLL_PRIVATE_MAKER(name) \
  AnyObject name() { return nothing(); }
#define CQPOLL_PRIVATE_DATA(name) long name = 0;
extern "C" {
#include "provider_symbols.inc"
}
