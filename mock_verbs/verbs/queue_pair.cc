#include "mock_verbs/verbs/queue_pair.h"

#include <thread>

#include "mock_verbs/engine/opcodes.h"
#include "mock_verbs/engine/transitions.h"
#include "mock_verbs/fabric/reach.h"
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/verbs/extended_posting.h"
#include "mock_verbs/verbs/objects.h"
#include "mock_verbs/verbs/queue_pair_trace.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

void check_init_attributes(const ibv_qp_init_attr& wanted, const ibv_context* context, const DeviceSpec& device) {
  const Limits& limits = device.limits;
  require(device.transport == Transport::infiniband, EOPNOTSUPP,
          "the mock's iWARP and EFA devices have no queue pairs");
  require(wanted.qp_type == IBV_QPT_RC || wanted.qp_type == IBV_QPT_UC || wanted.qp_type == IBV_QPT_UD, EOPNOTSUPP,
          "only RC, UC and UD queue pairs are supported");
  if (wanted.send_cq == nullptr || wanted.recv_cq == nullptr) refuse(EINVAL, "send_cq and recv_cq are both needed");
  require(wanted.send_cq->context == context && wanted.recv_cq->context == context &&
              (wanted.srq == nullptr || wanted.srq->context == context),
          EINVAL, "its queues belong to another context");
  const ibv_qp_cap& cap = wanted.cap;
  require(std::max(cap.max_send_wr, cap.max_recv_wr) <= limits.max_qp_wr, EINVAL, "a depth is above max_qp_wr");
  require(std::max(cap.max_send_sge, cap.max_recv_sge) <= limits.max_sge, EINVAL, "an SGE count is above max_sge");
  require(cap.max_inline_data <= limits.max_inline, EINVAL, "max_inline_data is more than the device allows");
}

template <class Change>
void count_as_user(ibv_qp& qp, Change change) {
  change(to_mock(qp.pd).users);
  change(to_mock(qp.send_cq).users);
  change(to_mock(qp.recv_cq).users);
  if (qp.srq != nullptr) change(to_mock(qp.srq).users);
}

// The kernel looks for the destination's MAC address during the move to RTR, and waits a second for an answer.
void resolve_neighbour(const Context& context, const ibv_qp_attr& change, int mask) {
  if ((mask & IBV_QP_AV) == 0 || !context.spec().quirks.resolves_neighbours) return;
  const PortSpec& port = check_address(change.ah_attr, context.spec());
  if (!port.ethernet || has_neighbour(context.node().fabric().machine(), port, change.ah_attr)) return;
  std::this_thread::sleep_for(std::chrono::seconds(1));
  refuse(ETIMEDOUT, "no port on this network has the destination GID");
}

ibv_qp* create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  return create(Verb::create_qp, pd, [&](Opened& opened, Call& call) {
    ibv_qp_init_attr& wanted = *qp_init_attr;
    if (wanted.srq != nullptr) wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 0;
    check_init_attributes(wanted, pd->context, opened.engine->spec());
    require(opened.qps.size() < opened.engine->limits().max_qp, ENOMEM, "the device's max_qp is reached");
    call.require_alive(to_mock(wanted.send_cq));
    call.require_alive(to_mock(wanted.recv_cq));
    if (wanted.srq != nullptr) call.require_alive(to_mock(wanted.srq));
    const std::uint64_t entries = wanted.cap.max_send_wr + wanted.cap.max_recv_wr;
    return opened.qps.add(opened, entries * kLockedBytesPerEntry, [&](Qp& qp) {
      qp.signal_all = wanted.sq_sig_all != 0;
      const QueuePair::InitAttributes init{
          .type = wanted.qp_type,
          .pd = pd->handle,
          .send_completions = &*to_mock(wanted.send_cq).engine,
          .receive_completions = &*to_mock(wanted.recv_cq).engine,
          .shared_receives = wanted.srq != nullptr ? &*to_mock(wanted.srq).engine : nullptr,
          .capacity = wanted.cap,
          .signal_all = qp.signal_all,
          .subject = static_cast<ibv_qp*>(&qp)};
      qp.qp_num = qp.handle = qp.engine.emplace(opened.node(), *opened.engine, init).number();
      qp.name = "QP " + hex(qp.qp_num);
      qp.context = pd->context;
      qp.qp_context = wanted.qp_context;
      qp.pd = pd;
      qp.send_cq = wanted.send_cq;
      qp.recv_cq = wanted.recv_cq;
      qp.srq = wanted.srq;
      qp.qp_type = wanted.qp_type;
      count_as_user(qp, [](std::size_t& users) { ++users; });
    });
  });
}

}  // namespace

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  const int errno_before = errno;
  ibv_qp* qp = create_qp(pd, qp_init_attr);
  if (qp != nullptr || errno != EINVAL || to_mock(pd).destroyed.load()) return qp;
  const DeviceSpec& device = to_mock(pd->context).engine->spec();
  const bool is_too_wide = qp_init_attr->cap.max_inline_data > device.limits.max_inline;
  if (is_too_wide && device.quirks.refuses_inline_size_without_errno) errno = errno_before;
  return nullptr;
}

ibv_qp* verbs::create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* wanted) noexcept {
  const auto has = [wanted](std::uint32_t field) { return (wanted->comp_mask & field) != 0; };
  constexpr std::uint32_t kKnown = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
                                   IBV_QP_INIT_ATTR_MAX_TSO_HEADER | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  const bool builds = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
  const bool is_supported = !has(~kKnown) && (!has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || wanted->create_flags == 0) &&
                            (!has(IBV_QP_INIT_ATTR_MAX_TSO_HEADER) || wanted->max_tso_header == 0) &&
                            (!builds || (wanted->send_ops_flags & ~std::uint64_t{opcodes_of(wanted->qp_type)}) == 0);
  if (!is_supported || !has(IBV_QP_INIT_ATTR_PD) || wanted->pd == nullptr) {
    Call(Verb::create_qp, to_mock(context)).run([&] {
      require(is_supported, EOPNOTSUPP, "it asks for a flag, a field or an operation that its type does not have here");
      refuse(EINVAL, "a PD is needed");
    });
    return nullptr;
  }
  ibv_qp_init_attr plain{wanted->qp_context, wanted->send_cq, wanted->recv_cq,   wanted->srq,
                         wanted->cap,        wanted->qp_type, wanted->sq_sig_all};
  ibv_qp* qp = ibv_create_qp(wanted->pd, &plain);
  if (qp == nullptr) return nullptr;
  wanted->cap = plain.cap;
  if (builds) {
    to_mock(qp).batch = std::make_unique<RequestBatch>();
    to_mock(qp).batch->opcodes = wanted->send_ops_flags;
    install_builders(to_mock(qp).extended());
  }
  return qp;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  Call call(Verb::modify_qp, to_mock(qp));
  if (call.is_traced()) call.note(describe_change(*attr, attr_mask));
  return call.run([&] {
    Opened& opened = to_mock(qp->context);
    resolve_neighbour(*opened.engine, *attr, attr_mask);
    const std::unique_lock lock = lock_control(opened);
    to_mock(qp).engine->modify(*attr, attr_mask);
    if ((attr_mask & IBV_QP_STATE) != 0) qp->state = attr->qp_state;
  });
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
  return control(Verb::query_qp, qp, [&](Opened&) {
    *attr = to_mock(qp).engine->query();
    *init_attr = {
        qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq, attr->cap, qp->qp_type, to_mock(qp).signal_all ? 1 : 0};
    if ((attr_mask & IBV_QP_STATE) != 0) qp->state = attr->qp_state;
  });
}

int ibv_destroy_qp(ibv_qp* qp) {
  Call call(Verb::destroy_qp, to_mock(qp));
  return call.run([&] {
    Opened& opened = to_mock(qp->context);
    std::unique_lock lock = lock_control(opened);
    to_mock(qp).engine.reset();
    lock.unlock();
    await_acknowledgements(call, opened.engine->events(), qp);
    lock.lock();
    count_as_user(*qp, [](std::size_t& users) { --users; });
    opened.qps.remove(opened.node(), to_mock(qp));
  });
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) { return to_mock(qp).batch ? &to_mock(qp).extended() : nullptr; }

// The mock guarantees only that the last byte of a WRITE arrives last, so it does not claim in-order data.
int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/, std::uint32_t /*flags*/) { return 0; }
