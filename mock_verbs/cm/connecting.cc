// Connecting, accepting, rejecting and disconnecting.
#include <cstring>

#include "mock_verbs/cm/calls.h"
#include "mock_verbs/cm/id.h"
#include "mock_verbs/cm/queues.h"
#include "mock_verbs/cm/synchronous.h"
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::cm;

namespace {

// The number of bytes of private data that each InfiniBand CM message can carry. The peer always receives the full
// size, padded with zeros.
struct DataLimit {
  std::uint8_t connected;
  std::uint8_t datagram;
};
constexpr DataLimit kInRequest{56, 180};
constexpr DataLimit kInReply{196, 136};
constexpr DataLimit kInRejection{148, 136};

CmConnParams with_data(const Id& id, const void* data, std::uint8_t length, DataLimit limit) {
  CmConnParams params{.data_length = is_for_datagrams(id) ? limit.datagram : limit.connected};
  if (length > params.data_length) {
    refuse(EINVAL, "this message carries at most " + std::to_string(params.data_length) + " bytes of private data");
  }
  if (data != nullptr) std::memcpy(params.data.data(), data, length);
  return params;
}

// Resolves the program's connection parameters against the device's limits and records them in the id. Returns the
// parameters to send to the peer.
CmConnParams resolve_params(Id& id, const rdma_conn_param* given, DataLimit limit, bool is_active_side) {
  if (id.verbs == nullptr) refuse(EINVAL, "it has no address yet");
  constexpr rdma_conn_param kDefault{nullptr, 0, RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH, 0, 7, 7, 0, 0};
  const rdma_conn_param& wanted = given != nullptr ? *given : kDefault;
  require(id.qp != nullptr || given != nullptr, EINVAL, "it has no queue pair, and no conn_param names one");
  CmConnParams params = with_data(id, wanted.private_data, wanted.private_data_len, limit);
  const auto most = static_cast<std::uint8_t>(verbs::to_mock(id.verbs).engine->limits().max_rd_atomic);
  const auto depth = [&](std::uint8_t asked, std::uint8_t offered) {
    if (is_for_datagrams(id)) return std::uint8_t{0};
    if (asked == RDMA_MAX_RESP_RES) return is_active_side ? most : std::min(offered, most);
    require(asked <= most, EINVAL, "responder_resources or initiator_depth is above the device's limit");
    return asked;
  };
  params.responder_resources = depth(wanted.responder_resources, id.responder_resources);
  params.initiator_depth = depth(wanted.initiator_depth, id.initiator_depth);
  params.qpn = id.qp != nullptr ? id.qp->qp_num : wanted.qp_num;
  params.srq = id.qp != nullptr ? static_cast<std::uint8_t>(id.qp->srq != nullptr) : wanted.srq;
  params.psn = id.engine->first_psn();
  params.flow_control = wanted.flow_control;
  params.rnr_retry_count = std::min<std::uint8_t>(wanted.rnr_retry_count, 7);
  if (is_active_side) id.retry_count = params.retry_count = std::min<std::uint8_t>(wanted.retry_count, 7);
  id.responder_resources = params.responder_resources;
  id.initiator_depth = params.initiator_depth;
  return params;
}

int reject(rdma_cm_id* id, const void* data, std::uint8_t length, int reason) {
  return call_on(Verb::cm_reject, to_mock(id), [&] {
    const auto lock = to_mock(id).library->lock();
    to_mock(id).engine->reject(with_data(to_mock(id), data, length, kInRejection), reason);
  });
}

}  // namespace

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  return call_on(Verb::cm_connect, to_mock(id), [&] {
    rdma_conn_param empty_params{};
    const bool needs_none = conn_param == nullptr && is_for_datagrams(*id);
    const CmConnParams params = resolve_params(to_mock(id), needs_none ? &empty_params : conn_param, kInRequest, true);
    start_operation(to_mock(id), [&](CmId& engine) { engine.connect(params); });
  });
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
  return call_on(Verb::cm_accept, to_mock(id), [&] {
    const CmConnParams params = resolve_params(to_mock(id), conn_param, kInReply, false);
    if (is_for_datagrams(*id)) {
      const auto lock = to_mock(id).library->lock();
      to_mock(id).engine->accept(params);
      return;
    }
    // Read the flag first. Another thread may destroy an asynchronous id as soon as the accept has been sent.
    const bool waits = to_mock(id).is_synchronous;
    connect_queue_pair(to_mock(id), [&](CmId& engine) { engine.accept(params); });
    if (waits) await_event(to_mock(id));
  });
}

int rdma_reject(rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len) {
  return reject(id, private_data, private_data_len, kRejectedByProgram);
}

int rdma_reject_ece(rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len) {
  return reject(id, private_data, private_data_len, kRejectedForVendorOption);
}

int rdma_establish(rdma_cm_id* id) {
  return call_on(Verb::cm_establish, to_mock(id), [&] {
    require(id->qp == nullptr, EINVAL, "an id with a queue pair of its own establishes by itself");
    const auto lock = to_mock(id).library->lock();
    to_mock(id).engine->establish();
  });
}

// The mock never loses a message for good, so the ESTABLISHED event that this call would force arrives anyway.
int rdma_notify(rdma_cm_id* /*id*/, ibv_event_type event) {
  if (event == IBV_EVENT_COMM_EST) return 0;
  errno = EINVAL;
  return -1;
}

int rdma_disconnect(rdma_cm_id* id) {
  return call_on(Verb::cm_disconnect, to_mock(id), [&] {
    Id& self = to_mock(id);
    move_queue_pair(self, IBV_QPS_ERR);
    std::unique_lock lock = self.library->lock();
    const bool event_follows = self.engine->disconnect() || !self.engine->unread_events().empty();
    const bool waits = self.is_synchronous && event_follows;
    lock.unlock();
    if (waits) await_event(self);
  });
}
