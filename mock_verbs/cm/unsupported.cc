// librdmacm exports multicast, enhanced connection establishment, name resolution on an id, events that the program
// writes, and rsockets. The mock supports none of them.
#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>

#include <cerrno>

#include "mock_verbs/front/unsupported.h"

namespace {

int unsupported() {
  errno = EOPNOTSUPP;
  return -1;
}

}  // namespace

int rdma_join_multicast(rdma_cm_id*, sockaddr*, void*) { return unsupported(); }
int rdma_join_multicast_ex(rdma_cm_id*, rdma_cm_join_mc_attr_ex*, void*) { return unsupported(); }
int rdma_leave_multicast(rdma_cm_id*, sockaddr*) { return unsupported(); }
int rdma_set_local_ece(rdma_cm_id*, ibv_ece*) { return unsupported(); }
int rdma_get_remote_ece(rdma_cm_id*, ibv_ece*) { return unsupported(); }
CQPOLL_RETURNS_MINUS_ONE(rdma_resolve_addrinfo)
CQPOLL_RETURNS_MINUS_ONE(rdma_query_addrinfo)
CQPOLL_RETURNS_MINUS_ONE(rdma_write_cm_event)

// rpoll() and rselect() also accept ordinary descriptors. No rsocket can exist here, so every descriptor is ordinary.
int rpoll(pollfd* fds, nfds_t nfds, int timeout) { return ::poll(fds, nfds, timeout); }
int rselect(int nfds, fd_set* readfds, fd_set* writefds, fd_set* exceptfds, timeval* timeout) {
  return ::select(nfds, readfds, writefds, exceptfds, timeout);
}

CQPOLL_RETURNS_MINUS_ONE(repoll_create)
CQPOLL_RETURNS_MINUS_ONE(repoll_ctl)
CQPOLL_RETURNS_MINUS_ONE(repoll_wait)
int rsocket(int, int, int) { return unsupported(); }
int rbind(int, const sockaddr*, socklen_t) { return unsupported(); }
int rlisten(int, int) { return unsupported(); }
int raccept(int, sockaddr*, socklen_t*) { return unsupported(); }
int rconnect(int, const sockaddr*, socklen_t) { return unsupported(); }
int rshutdown(int, int) { return unsupported(); }
int rclose(int) { return unsupported(); }
int rfcntl(int, int, ...) { return unsupported(); }
int rgetpeername(int, sockaddr*, socklen_t*) { return unsupported(); }
int rgetsockname(int, sockaddr*, socklen_t*) { return unsupported(); }
int rgetsockopt(int, int, int, void*, socklen_t*) { return unsupported(); }
int rsetsockopt(int, int, int, const void*, socklen_t) { return unsupported(); }
ssize_t rrecv(int, void*, size_t, int) { return unsupported(); }
ssize_t rrecvfrom(int, void*, size_t, int, sockaddr*, socklen_t*) { return unsupported(); }
ssize_t rrecvmsg(int, msghdr*, int) { return unsupported(); }
ssize_t rread(int, void*, size_t) { return unsupported(); }
ssize_t rreadv(int, const iovec*, int) { return unsupported(); }
ssize_t rsend(int, const void*, size_t, int) { return unsupported(); }
ssize_t rsendto(int, const void*, size_t, int, const sockaddr*, socklen_t) { return unsupported(); }
ssize_t rsendmsg(int, const msghdr*, int) { return unsupported(); }
ssize_t rwrite(int, const void*, size_t) { return unsupported(); }
ssize_t rwritev(int, const iovec*, int) { return unsupported(); }
off_t riomap(int, void*, size_t, int, int, off_t) { return unsupported(); }
int riounmap(int, void*, size_t) { return unsupported(); }
size_t riowrite(int, const void*, size_t, off_t, int) { return static_cast<size_t>(unsupported()); }
