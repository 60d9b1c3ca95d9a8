// The synchronous endpoint calls, and rdma_getaddrinfo(), which provides their addresses.
#include <netdb.h>
#include <rdma/rdma_verbs.h>

#include <cstring>

#include "mock_verbs/cm/calls.h"
#include "mock_verbs/cm/id.h"
#include "mock_verbs/cm/synchronous.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

constexpr int kResolveTimeoutMs = 2000;

struct AddressInfo : rdma_addrinfo {
  sockaddr_storage source{};
  sockaddr_storage destination{};

  void keep(bool is_source, const sockaddr* address, socklen_t length) {
    if (address == nullptr || length == 0 || length > sizeof(sockaddr_storage)) return;
    if (is_source) {
      ai_src_addr = static_cast<sockaddr*>(std::memcpy(&source, address, length));
      ai_src_len = length;
    } else {
      ai_dst_addr = static_cast<sockaddr*>(std::memcpy(&destination, address, length));
      ai_dst_len = length;
    }
    ai_family = address->sa_family;
  }
};

bool set_up(rdma_cm_id* id, const rdma_addrinfo& where, ibv_pd* pd, ibv_qp_init_attr* wanted) {
  if (wanted != nullptr) wanted->qp_type = id->qp_type;
  if ((where.ai_flags & RAI_PASSIVE) == 0) {
    return rdma_resolve_addr(id, where.ai_src_addr, where.ai_dst_addr, kResolveTimeoutMs) == 0 &&
           rdma_resolve_route(id, kResolveTimeoutMs) == 0 && (wanted == nullptr || rdma_create_qp(id, pd, wanted) == 0);
  }
  if (pd != nullptr) id->pd = pd;
  if (wanted != nullptr) to_mock(id).qp_init_for_requests = *wanted;
  return rdma_bind_addr(id, where.ai_src_addr) == 0;
}

}  // namespace

int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints, rdma_addrinfo** res) {
  if (node == nullptr && service == nullptr && hints == nullptr) {
    errno = EINVAL;
    return -1;
  }
  const rdma_addrinfo given = hints != nullptr ? *hints : rdma_addrinfo{};
  const bool is_passive = (given.ai_flags & RAI_PASSIVE) != 0;
  const bool for_datagrams = given.ai_qp_type == IBV_QPT_UD || given.ai_port_space == RDMA_PS_UDP;
  auto info = std::make_unique<AddressInfo>();
  info->ai_flags = given.ai_flags;
  info->ai_family = given.ai_family;
  info->ai_qp_type = for_datagrams ? IBV_QPT_UD : IBV_QPT_RC;
  const int default_space = for_datagrams ? RDMA_PS_UDP : RDMA_PS_TCP;
  info->ai_port_space = given.ai_port_space != 0 ? given.ai_port_space : default_space;
  info->keep(true, given.ai_src_addr, given.ai_src_len);
  info->keep(false, given.ai_dst_addr, given.ai_dst_len);

  if (node != nullptr || service != nullptr) {
    const addrinfo asked{
        .ai_flags = (is_passive ? AI_PASSIVE : 0) | ((given.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0),
        .ai_family = given.ai_family,
        .ai_socktype = for_datagrams ? SOCK_DGRAM : SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int error = ::getaddrinfo(node, service, &asked, &found); error != 0) return error;
    info->keep(is_passive, found->ai_addr, found->ai_addrlen);
    ::freeaddrinfo(found);
  }
  *res = info.release();
  return 0;
}

void rdma_freeaddrinfo(rdma_addrinfo* res) { delete static_cast<AddressInfo*>(res); }

int rdma_create_ep(rdma_cm_id** id, rdma_addrinfo* res, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  rdma_cm_id* endpoint = nullptr;
  if (rdma_create_id(nullptr, &endpoint, nullptr, static_cast<rdma_port_space>(res->ai_port_space)) != 0) return -1;
  if (!set_up(endpoint, *res, pd, qp_init_attr)) {
    const int error = errno;
    rdma_destroy_ep(endpoint);
    errno = error;
    return -1;
  }
  *id = endpoint;
  return 0;
}

void rdma_destroy_ep(rdma_cm_id* id) {
  rdma_destroy_qp(id);
  rdma_destroy_srq(id);
  rdma_destroy_id(id);
}

int rdma_get_request(rdma_cm_id* listen, rdma_cm_id** id) {
  return call_on(Verb::cm_get_request, to_mock(listen), [&] {
    require(to_mock(listen).is_synchronous, EINVAL, "the listener has an event channel; read its requests there");
    await_event(to_mock(listen));
    require(listen->event->event == RDMA_CM_EVENT_CONNECT_REQUEST, EINVAL, "the next event is no request");
    rdma_cm_id* new_id = listen->event->id;
    new_id->event = std::exchange(listen->event, nullptr);
    if (std::optional wanted = to_mock(listen).qp_init_for_requests;
        wanted && rdma_create_qp(new_id, listen->pd, &*wanted) != 0) {
      const int error = errno;
      rdma_destroy_id(new_id);
      refuse(error, "its queue pair cannot be made");
    }
    *id = new_id;
  });
}
