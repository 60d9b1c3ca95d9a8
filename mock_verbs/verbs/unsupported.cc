// libibverbs exports these functions, but the mock device does not support them. Unsupported calls that go through the
// context's operations need no stub, because <infiniband/verbs.h> itself refuses them.
#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/front/unsupported.h"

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

ibv_context* ibv_import_device(int) { return nothing(); }
ibv_pd* ibv_import_pd(ibv_context*, std::uint32_t) { return nothing(); }
ibv_mr* ibv_import_mr(ibv_pd*, std::uint32_t) { return nothing(); }
ibv_dm* ibv_import_dm(ibv_context*, std::uint32_t) { return nothing(); }
void ibv_unimport_pd(ibv_pd*) {}
void ibv_unimport_mr(ibv_mr*) {}
void ibv_unimport_dm(ibv_dm*) {}

// DMA handles, the export of memory as a dma-buf, and completion counters.
CQPOLL_RETURNS_NULL(ibv_alloc_dmah)
CQPOLL_RETURNS_ERRNO(ibv_dealloc_dmah)
CQPOLL_RETURNS_MINUS_ONE(ibv_dm_export_dmabuf_fd)
CQPOLL_RETURNS_MINUS_ONE(ibv_export_buf_dmabuf_fd)
CQPOLL_RETURNS_NULL(ibv_create_comp_cntr)
CQPOLL_RETURNS_ERRNO(_ibv_query_comp_cntr_caps)
CQPOLL_RETURNS_ERRNO(ibv_destroy_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_inc_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_inc_err_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_qp_attach_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_read_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_read_err_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_set_comp_cntr)
CQPOLL_RETURNS_ERRNO(ibv_set_err_comp_cntr)

// Vendor libraries bind to libibverbs' private symbols when they are loaded, and call one of them to register their
// drivers. No mock device belongs to a vendor's driver, so those libraries never get any further. symbols.cmake writes
// the list.
#include "provider_symbols.inc"

extern "C" {
bool verbs_allow_disassociate_destroy = false;
}
