// Building blocks for tests of librdmacm. Like those for verbs, they know nothing of the device underneath.
#pragma once

#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {

struct EndId {
  void operator()(rdma_cm_id* id) const { rdma_destroy_ep(id); }
};
using CmId = std::unique_ptr<rdma_cm_id, EndId>;
using CmChannel = std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)>;

inline CmChannel make_cm_channel() { return {rdma_create_event_channel(), rdma_destroy_event_channel}; }

inline void must(int result, const char* call) {
  if (result != 0) throw std::runtime_error(std::string(call) + ": " + std::strerror(errno));
}

// An event that has been acknowledged.
struct CmEvent : rdma_cm_event {
  std::string data;
};

inline CmEvent expect_event(const CmChannel& channel, rdma_cm_event_type type) {
  rdma_cm_event* event = nullptr;
  if (!readable(channel->fd, 3 * kDeadline)) throw std::runtime_error(std::string("no ") + rdma_event_str(type));
  must(rdma_get_cm_event(channel.get(), &event), "rdma_get_cm_event");
  const auto* data = static_cast<const char*>(event->param.conn.private_data);
  CmEvent copy{*event, {data, data + event->param.conn.private_data_len}};
  must(rdma_ack_cm_event(event), "rdma_ack_cm_event");
  if (copy.event != type)
    throw std::runtime_error(std::string(rdma_event_str(copy.event)) + ", not " + rdma_event_str(type));
  return copy;
}

inline rdma_conn_param saying(std::string_view words) {
  return {words.data(), static_cast<std::uint8_t>(words.size()), 1, 1, 0, 7, 7};
}

inline ibv_qp_init_attr small_qp(ibv_qp_type type = IBV_QPT_RC) {
  return {.cap = {4, 4, 1, 1, 64}, .qp_type = type, .sq_sig_all = 1};
}

inline void add_qp(const CmId& id) {
  ibv_qp_init_attr wanted = small_qp(id->qp_type);
  must(rdma_create_qp(id.get(), nullptr, &wanted), "rdma_create_qp");
}

// A listener on the device's IPv4 address, and steps towards a connection with it.
struct CmPeers {
  explicit CmPeers(rdma_port_space port_space = RDMA_PS_TCP, int backlog = 8) : space(port_space) {
    const ibv_gid gid = Device().gid();
    std::memcpy(&address.sin_addr, &gid.raw[12], sizeof(address.sin_addr));
    listener = make_id(server);
    must(rdma_bind_addr(listener.get(), where()), "rdma_bind_addr");
    must(rdma_listen(listener.get(), backlog), "rdma_listen");
    address.sin_port = rdma_get_src_port(listener.get());
  }

  sockaddr* where() { return reinterpret_cast<sockaddr*>(&address); }
  CmId make_id(const CmChannel& channel) {
    rdma_cm_id* id = nullptr;
    must(rdma_create_id(channel.get(), &id, this, space), "rdma_create_id");
    return CmId(id);
  }
  CmId routed() {
    CmId id = make_id(client);
    must(rdma_resolve_addr(id.get(), nullptr, where(), 2000), "rdma_resolve_addr");
    expect_event(client, RDMA_CM_EVENT_ADDR_RESOLVED);
    must(rdma_resolve_route(id.get(), 2000), "rdma_resolve_route");
    expect_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
  }
  void call(std::string_view words = "") {
    caller = routed();
    add_qp(caller);
    rdma_conn_param terms = saying(words);
    must(rdma_connect(caller.get(), &terms), "rdma_connect");
  }
  CmEvent take_request() {
    CmEvent request = expect_event(server, RDMA_CM_EVENT_CONNECT_REQUEST);
    callee.reset(request.id);
    return request;
  }
  void accept(std::string_view words = "") const {
    add_qp(callee);
    rdma_conn_param terms = saying(words);
    must(rdma_accept(callee.get(), &terms), "rdma_accept");
  }
  void connect() {
    call();
    take_request();
    accept();
    expect_event(client, RDMA_CM_EVENT_ESTABLISHED);
    expect_event(server, RDMA_CM_EVENT_ESTABLISHED);
  }

  const rdma_port_space space;
  sockaddr_in address{AF_INET};
  CmChannel server = make_cm_channel();
  CmChannel client = make_cm_channel();
  CmId listener;
  CmId caller;
  CmId callee;
};

}  // namespace cqpoll::test
