// The queues that the library creates for an id, and the attributes that a queue pair takes from its connection.
#include "mock_verbs/cm/queues.h"

#include <rdma/rdma_verbs.h>

#include "mock_verbs/cm/calls.h"
#include "mock_verbs/engine/cm_addresses.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

// Fills in the attributes for the transition to `out.qp_state`, and returns their mask.
int fill_attributes(Id& id, ibv_qp_attr& out) {
  const auto lock = id.library->lock();
  const CmId& engine = *id.engine;
  require(id.verbs != nullptr, EINVAL, "it has no address yet");
  out = {.qp_state = out.qp_state, .sq_psn = engine.first_psn(), .port_num = id.port_num};
  if (out.qp_state == IBV_QPS_INIT) {
    out.qkey = RDMA_UDP_QKEY;
    // Remote access is allowed only after the peer's request or reply has arrived.
    if (engine.peer_params()) {
      out.qp_access_flags = IBV_ACCESS_REMOTE_WRITE |
                            (id.responder_resources != 0 ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC : 0U);
    }
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_for_datagrams(id) ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  }
  require(out.qp_state == IBV_QPS_RTR || out.qp_state == IBV_QPS_RTS, EINVAL, "the state must be INIT, RTR or RTS");
  if (is_for_datagrams(id)) return IBV_QP_STATE | (out.qp_state == IBV_QPS_RTS ? IBV_QP_SQ_PSN : 0);
  if (!engine.peer_params()) refuse(EINVAL, "the peer's request or reply has not come yet");

  const CmConnParams& peer = *engine.peer_params();
  if (out.qp_state == IBV_QPS_RTS) {
    out.timeout = id.ack_timeout;
    out.retry_cnt = id.retry_count;
    out.rnr_retry = peer.rnr_retry_count;
    out.max_rd_atomic = id.initiator_depth;
    return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
  }
  out.ah_attr = path_between(id.library->dispatcher->fabric(), engine.source(), engine.destination());
  out.ah_attr.grh.traffic_class = id.type_of_service;
  out.path_mtu = static_cast<ibv_mtu>(id.path.mtu);
  out.dest_qp_num = peer.qpn;
  out.rq_psn = peer.psn;
  out.max_dest_rd_atomic = id.responder_resources;
  return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER;
}

void make_completion_queue(Id& id, std::uint32_t depth, ibv_comp_channel*& channel, ibv_cq*& cq) {
  if (cq != nullptr) return;
  channel = check_created(ibv_create_comp_channel(id.verbs), "ibv_create_comp_channel");
  cq = check_created(
      ibv_create_cq(id.verbs, static_cast<int>(std::max(depth, 1U)), static_cast<rdma_cm_id*>(&id), channel, 0),
      "ibv_create_cq");
}

// A program may have stored its own CQs and channels in the id, and may use the same CQ or channel for both directions.
void destroy_completion_queues(rdma_cm_id& id) {
  if (id.send_cq == id.recv_cq) id.send_cq = nullptr;
  if (id.send_cq_channel == id.recv_cq_channel) id.send_cq_channel = nullptr;
  for (ibv_cq** cq : {&id.send_cq, &id.recv_cq}) {
    if (*cq != nullptr) ibv_destroy_cq(std::exchange(*cq, nullptr));
  }
  for (ibv_comp_channel** channel : {&id.send_cq_channel, &id.recv_cq_channel}) {
    if (*channel != nullptr) ibv_destroy_comp_channel(std::exchange(*channel, nullptr));
  }
}

ibv_pd* domain_for(const Id& id, ibv_pd* given) {
  require(id.verbs != nullptr, EINVAL, "it has no device yet; bind it or resolve an address first");
  require(given == nullptr || given->context == id.verbs, EINVAL, "the PD is not of the id's context");
  return given != nullptr ? given : id.pd;
}

}  // namespace

void cm::move_queue_pair(Id& id, ibv_qp_state state) {
  for (const ibv_qp_state step : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR}) {
    if (id.qp == nullptr || step > state || (state == IBV_QPS_ERR && step != state)) continue;
    ibv_qp_attr attributes{.qp_state = step};
    const int mask = step != IBV_QPS_ERR ? fill_attributes(id, attributes) : IBV_QP_STATE;
    if (const int error = ibv_modify_qp(id.qp, &attributes, mask); error != 0) refuse(error, "ibv_modify_qp fails");
  }
}

void cm::connect_queue_pair(Id& id, const std::function<void(CmId&)>& step) try {
  move_queue_pair(id, IBV_QPS_RTS);
  const auto lock = id.library->lock();
  step(*id.engine);
} catch (const std::system_error&) {
  ibv_qp_attr failed{.qp_state = IBV_QPS_ERR};
  if (id.qp != nullptr) ibv_modify_qp(id.qp, &failed, IBV_QP_STATE);
  throw;
}

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
  return call_on(Verb::cm_init_qp_attr, to_mock(id), [&] { *qp_attr_mask = fill_attributes(to_mock(id), *qp_attr); });
}

int rdma_create_qp_ex(rdma_cm_id* id, ibv_qp_init_attr_ex* qp_init_attr) {
  return call_on(Verb::cm_create_qp, to_mock(id), [&] {
    ibv_qp_init_attr_ex& wanted = *qp_init_attr;
    require(id->qp == nullptr, EINVAL, "it has a queue pair already");
    wanted.pd = domain_for(to_mock(id), (wanted.comp_mask & IBV_QP_INIT_ATTR_PD) != 0 ? wanted.pd : nullptr);
    wanted.comp_mask |= IBV_QP_INIT_ATTR_PD;
    require(wanted.qp_type == id->qp_type, EINVAL, "the TCP port space takes RC queue pairs, and the UDP one UD");
    try {
      if (wanted.send_cq == nullptr) {
        make_completion_queue(to_mock(id), wanted.cap.max_send_wr, id->send_cq_channel, id->send_cq);
      }
      if (wanted.recv_cq == nullptr) {
        make_completion_queue(to_mock(id), wanted.cap.max_recv_wr, id->recv_cq_channel, id->recv_cq);
      }
      if (wanted.send_cq == nullptr) wanted.send_cq = id->send_cq;
      if (wanted.recv_cq == nullptr) wanted.recv_cq = id->recv_cq;
      if (wanted.srq == nullptr) wanted.srq = id->srq;
      id->qp = check_created(ibv_create_qp_ex(id->verbs, &wanted), "ibv_create_qp");
      move_queue_pair(to_mock(id), is_for_datagrams(*id) ? IBV_QPS_RTS : IBV_QPS_INIT);
    } catch (const std::system_error&) {
      rdma_destroy_qp(id);
      throw;
    }
    id->pd = wanted.pd;
  });
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  ibv_qp_init_attr& plain = *qp_init_attr;
  ibv_qp_init_attr_ex wanted{plain.qp_context, plain.send_cq,    plain.recv_cq,       plain.srq, plain.cap,
                             plain.qp_type,    plain.sq_sig_all, IBV_QP_INIT_ATTR_PD, pd};
  if (rdma_create_qp_ex(id, &wanted) != 0) return -1;
  plain = {wanted.qp_context, wanted.send_cq, wanted.recv_cq,   wanted.srq,
           wanted.cap,        wanted.qp_type, wanted.sq_sig_all};
  return 0;
}

void rdma_destroy_qp(rdma_cm_id* id) {
  if (id->qp != nullptr) ibv_destroy_qp(std::exchange(id->qp, nullptr));
  destroy_completion_queues(*id);
}

int rdma_create_srq_ex(rdma_cm_id* id, ibv_srq_init_attr_ex* attr) {
  return call_on(Verb::cm_create_srq, to_mock(id), [&] {
    attr->pd = domain_for(to_mock(id), (attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) != 0 ? attr->pd : nullptr);
    attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
    id->srq = check_created(ibv_create_srq_ex(id->verbs, attr), "ibv_create_srq");
    id->pd = attr->pd;
  });
}

int rdma_create_srq(rdma_cm_id* id, ibv_pd* pd, ibv_srq_init_attr* attr) {
  ibv_srq_init_attr_ex wanted{attr->srq_context, attr->attr, IBV_SRQ_INIT_ATTR_PD, IBV_SRQT_BASIC, pd};
  return rdma_create_srq_ex(id, &wanted);
}

void rdma_destroy_srq(rdma_cm_id* id) {
  if (id->srq != nullptr) ibv_destroy_srq(std::exchange(id->srq, nullptr));
}
