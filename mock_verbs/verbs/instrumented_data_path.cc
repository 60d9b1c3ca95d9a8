// Posting, polling and arming for an instrumented launch. These functions make the same engine calls as data_path.cc,
// but wrap each in a Call.
#include "mock_verbs/verbs/instrumented_data_path.h"

#include <unistd.h>

#include "mock_verbs/engine/transitions.h"
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/verbs/data_path.h"
#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {
namespace {

template <class Request>
std::string describe(const Request& request) {
  std::uint64_t bytes = 0;
  for (int i = 0; i < request.num_sge; ++i) bytes += request.sg_list[i].length;
  std::string text = "[wr_id " + std::to_string(request.wr_id) + ", " + std::to_string(bytes) + " bytes";
  if constexpr (std::is_same_v<Request, ibv_send_wr>) {
    static constexpr std::array kOpcodes{"WRITE",   "WRITE_WITH_IMM", "SEND",          "SEND_WITH_IMM",
                                         "READ",    "CMP_AND_SWP",    "FETCH_AND_ADD", "LOCAL_INV",
                                         "BIND_MW", "SEND_WITH_INV"};
    text += std::string(", ") + (request.opcode < kOpcodes.size() ? kOpcodes[request.opcode] : "unknown opcode");
    if ((request.send_flags & IBV_SEND_SIGNALED) != 0) text += ", signalled";
    if ((request.send_flags & IBV_SEND_FENCE) != 0) text += ", fenced";
    if ((request.send_flags & IBV_SEND_INLINE) != 0) text += ", inline";
  }
  return text + "]";
}

std::string describe(const ibv_wc& wc) {
  const bool received = wc.status == IBV_WC_SUCCESS && (wc.opcode & IBV_WC_RECV) != 0;
  return "[wr_id " + std::to_string(wc.wr_id) + ", QP " + hex(wc.qp_num) + ", " + kStatusNames.at(wc.status) +
         (received ? ", received " + std::to_string(wc.byte_len) + " bytes]" : "]");
}

void check_handles(Call& call, const ibv_qp& qp, const ibv_send_wr* request) {
  for (; request != nullptr; request = request->next) {
    if (qp.qp_type == IBV_QPT_UD && request->wr.ud.ah != nullptr) call.require_alive(to_mock(request->wr.ud.ah));
    if (request->opcode == IBV_WR_BIND_MW && request->bind_mw.mw != nullptr) {
      call.require_alive(to_mock(request->bind_mw.mw));
    }
  }
}

// If the engine refuses a request, `rule(error)` returns the explanation for the misuse report.
template <class Handle, class Request, class Post, class Rule>
int post(Verb verb, Handle* handle, Request* request, Request** bad_wr, Post post_to_engine, Rule rule) {
  Call call(verb, to_mock(handle));
  Request* first_bad_wr = request;
  const int error = call.run([&] {
    for (const Request* each = request; each != nullptr && call.is_traced(); each = each->next) {
      call.note(describe(*each));
    }
    if constexpr (std::is_same_v<Request, ibv_send_wr>) {
      if (call.is_strict()) check_handles(call, *handle, request);
    }
    const int refusal = post_to_engine(request, &first_bad_wr);
    if (refusal != 0) {
      refuse(refusal, "wr_id " + std::to_string(first_bad_wr->wr_id) + " is refused: " + rule(refusal));
    }
  });
  if (error != 0) *bad_wr = first_bad_wr;
  return error;
}

std::string rule_for(ibv_qp* qp, int error, bool sending) {
  if (error == EIO) return "the device has been removed";
  if (error == -EIO) return "this driver takes no request in the error state";
  const ibv_qp_attr now = [&] {
    const std::lock_guard lock(to_mock(qp->context).node().control_mutex());
    return to_mock(qp).engine->query();
  }();
  const ibv_qp_cap& cap = now.cap;
  if (!sending && qp->srq != nullptr) return "the queue pair takes its receives from a shared queue";
  if (now.qp_state < (sending ? IBV_QPS_RTS : IBV_QPS_INIT)) {
    return std::string("the queue pair is only in ") + name_of(now.qp_state);
  }
  if (!sending && error == ENOMEM) {
    return "the receive queue overflows its max_recv_wr of " + std::to_string(cap.max_recv_wr);
  }
  if (!sending) return "it has more pieces than max_recv_sge, which is " + std::to_string(cap.max_recv_sge);
  if (error == ENOMEM) {
    return "the send queue overflows its max_send_wr of " + std::to_string(cap.max_send_wr) +
           "; a request keeps its slot until its completion, or a later one, has been polled";
  }
  const bool has_less_room = to_mock(qp->context).engine->spec().quirks.keeps_inline_bytes_in_sges;
  return "it needs an opcode of the queue pair's type, its address handle or window if any, at most " +
         std::to_string(cap.max_send_sge) + " pieces (a READ, at most max_sge_rd) and, if inline, to be a SEND or " +
         "WRITE of at most " + std::to_string(cap.max_inline_data) + " bytes" +
         (has_less_room ? "; this driver also takes no more inline than 32 bytes, or 16 * (max_send_sge - 2)" : "");
}

int instrumented_post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad_wr) noexcept {
  return post(
      Verb::post_send, qp, request, bad_wr, [&](auto... both) { return to_mock(qp).engine->post_send(both...); },
      [&](int error) { return rule_for(qp, error, true); });
}

int instrumented_post_recv(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad_wr) noexcept {
  return post(
      Verb::post_recv, qp, request, bad_wr, [&](auto... both) { return to_mock(qp).engine->post_receive(both...); },
      [&](int error) { return rule_for(qp, error, false); });
}

int instrumented_post_srq_recv(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad_wr) noexcept {
  return post(
      Verb::post_srq_recv, srq, request, bad_wr, [&](auto... both) { return post_to_srq(to_mock(srq), both...); },
      [&](int error) {
        const ReceiveQueue& queue = *to_mock(srq).engine;
        return error == ENOMEM ? "the shared queue overflows its max_wr of " + std::to_string(queue.max_wr())
                               : "it has more pieces than max_sge, which is " + std::to_string(queue.max_sge());
      });
}

int instrumented_poll_cq(ibv_cq* cq, int count, ibv_wc* completions) noexcept {
  int polled = 0;
  Call call(Verb::poll_cq, to_mock(cq));
  const int error = call.run([&] {
    polled = poll_into(to_mock(cq), count, completions);
    if (polled == 0) call.leave_out_of_trace();
    for (int i = 0; i < polled && call.is_traced(); ++i) call.note(describe(completions[i]));
  });
  return error != 0 ? -error : polled;
}

int instrumented_req_notify_cq(ibv_cq* cq, int solicited_only) noexcept {
  return Call(Verb::req_notify_cq, to_mock(cq)).run([&] {
    call_arm_hook(to_mock(cq->context), cq);
    to_mock(cq).engine->arm(solicited_only != 0);
  });
}

}  // namespace

int post_whole_list(ibv_qp* qp, ibv_send_wr* first) noexcept {
  ibv_send_wr* bad_wr = nullptr;
  return post(
      Verb::post_send, qp, first, &bad_wr, [&](auto... both) { return to_mock(qp).engine->post_all_or_none(both...); },
      [&](int error) { return rule_for(qp, error, true); });
}

void install_instrumented_data_path(ibv_context_ops& ops) {
  ops.poll_cq = instrumented_poll_cq;
  ops.req_notify_cq = instrumented_req_notify_cq;
  ops.post_send = instrumented_post_send;
  ops.post_recv = instrumented_post_recv;
  ops.post_srq_recv = instrumented_post_srq_recv;
}

}  // namespace cqpoll::mock::verbs
