// Posting, polling and arming. Programs reach these functions through the context's operations, not through symbols.
#include "mock_verbs/verbs/data_path.h"

#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {
namespace {

int poll_cq(ibv_cq* cq, int count, ibv_wc* completions) noexcept { return poll_into(to_mock(cq), count, completions); }

int req_notify_cq(ibv_cq* cq, int solicited_only) noexcept {
  to_mock(cq).engine->arm(solicited_only != 0);
  return 0;
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad_wr) noexcept {
  return to_mock(qp).engine->post_send(request, bad_wr);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad_wr) noexcept {
  return to_mock(qp).engine->post_receive(request, bad_wr);
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad_wr) noexcept {
  return post_to_srq(to_mock(srq), request, bad_wr);
}

}  // namespace

void install_data_path(ibv_context_ops& ops) {
  ops.poll_cq = poll_cq;
  ops.req_notify_cq = req_notify_cq;
  ops.post_send = post_send;
  ops.post_recv = post_recv;
  ops.post_srq_recv = post_srq_recv;
}

}  // namespace cqpoll::mock::verbs
