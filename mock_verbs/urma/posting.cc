// Translates URMA work requests into the engine's requests, and posts them.
#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

namespace {

// The reason why a request is refused. It is a return value, because the data path throws no exception unless the
// launch is instrumented.
struct PostError {
  int error = 0;
  const char* rule = "";
};

constexpr std::uint32_t kMostPiecesOfARead = 6;
constexpr std::uint32_t kMostPiecesWithImmediate = 12;
constexpr unsigned kImmediateBits = 20;

struct Send {  // NOLINT(cppcoreguidelines-pro-type-member-init): translate() fills in what is read
  ibv_send_wr request;
  std::array<ibv_sge, kMaxSge> sges;
  QueuePair* queue_pair;
};

// Writes one ibv_sge for each piece, starting at `next`. Returns the total length of the pieces.
std::uint64_t translate(const urma_sg_t& pieces, bool is_inline, ibv_sge* next) {
  std::uint64_t length = 0;
  for (const urma_sge_t& piece : std::span(pieces.sge, pieces.num_sge)) {
    *next++ = {piece.addr, piece.len, !is_inline && piece.tseg != nullptr ? to_mock(piece.tseg).local_key : 0};
    length += piece.len;
  }
  return length;
}

PostError translate_target(const Jetty& jetty, const urma_jfs_wr_t& wanted, ibv_send_wr& request) {
  const bool is_read = wanted.opcode == URMA_OPC_READ;
  const urma_sg_t& remote = is_read ? wanted.rw.src : wanted.rw.dst;
  if (jetty.jetty_cfg.jfs_cfg.max_rsge == 0) return {EINVAL, "READ and WRITE need a jetty with max_rsge set"};
  if (remote.num_sge != 1) return {EINVAL, "the remote side is one piece: dst for a WRITE, src for a READ"};
  const urma_sge_t& far = *remote.sge;
  if (far.tseg == nullptr || !to_mock(far.tseg).is_imported || to_mock(far.tseg).destroyed.load()) {
    return {EINVAL, "the remote side needs a live segment from urma_import_seg: dst for a WRITE, src for a READ"};
  }
  if (is_read && wanted.rw.dst.num_sge > kMostPiecesOfARead) return {EINVAL, "a READ has at most 6 local pieces"};
  if (wanted.opcode == URMA_OPC_WRITE_IMM && wanted.rw.src.num_sge > kMostPiecesWithImmediate) {
    return {EINVAL, "a WRITE_IMM has at most 12 local pieces"};
  }
  if (is_read) {
    request.opcode = IBV_WR_RDMA_READ;
  } else {
    request.opcode = wanted.opcode == URMA_OPC_WRITE ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM;
  }
  request.wr.rdma = {far.addr, to_mock(far.tseg).remote_key};
  return {};
}

PostError find_queue_pair(Jetty& jetty, const urma_jfs_wr_t& wanted, QueuePair*& queue_pair) {
  if (jetty.jetty_cfg.jfs_cfg.trans_mode == URMA_TM_RC) {
    queue_pair = &jetty.engine->first();
    return jetty.remote_jetty != nullptr ? PostError{}
                                         : PostError{EINVAL, "the RC jetty is not bound, on which udma crashes"};
  }
  if (wanted.tjetty == nullptr || to_mock(wanted.tjetty).destroyed.load()) {
    return {EINVAL, "on RM each request needs a live tjetty, without which udma crashes"};
  }
  if (jetty.jetty_cfg.jfs_cfg.priority != priority_of(to_mock(wanted.tjetty).path)) {
    return {EINVAL, "the jetty's priority does not allow the tjetty's tp_type"};
  }
  try {
    queue_pair = &jetty.engine->queue_pair_for(to_mock(wanted.tjetty).peer);
  } catch (const std::exception&) {
    return {EIO, "the mock is out of queue pairs or memory"};
  }
  return {};
}

const urma_sg_t& local_side_of(const urma_jfs_wr_t& wanted) {
  if (wanted.opcode == URMA_OPC_SEND || wanted.opcode == URMA_OPC_SEND_IMM) return wanted.send.src;
  return wanted.opcode == URMA_OPC_READ ? wanted.rw.dst : wanted.rw.src;
}

PostError translate(Jetty& jetty, const urma_jfs_wr_t& wanted, Send& send) {
  ibv_send_wr& request = send.request;
  const bool is_send = wanted.opcode == URMA_OPC_SEND || wanted.opcode == URMA_OPC_SEND_IMM;
  if (is_send) {
    request.opcode = wanted.opcode == URMA_OPC_SEND ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM;
  } else if (wanted.opcode > URMA_OPC_WRITE_IMM && wanted.opcode != URMA_OPC_READ) {
    return {EINVAL, "the mock has SEND, WRITE and READ, and no other opcode"};
  } else if (const PostError failure = translate_target(jetty, wanted, request); failure.error != 0) {
    return failure;
  }

  std::uint64_t immediate = 0;
  if (wanted.opcode == URMA_OPC_SEND_IMM) {
    immediate = wanted.send.imm_data;
  } else if (wanted.opcode == URMA_OPC_WRITE_IMM) {
    immediate = wanted.rw.notify_data;
  }
  if (immediate >> kImmediateBits != 0) {
    return {EINVAL, "only the low 20 bits of immediate data are the program's on every device"};
  }
  const auto flags = wanted.flag.bs;
  const urma_sg_t& local = local_side_of(wanted);
  if (local.num_sge > jetty.jetty_cfg.jfs_cfg.max_sge) return {EINVAL, "it has more pieces than the jetty's max_sge"};
  const std::uint64_t length = translate(local, flags.inline_flag != 0, send.sges.data());
  if (is_send && length > 4096 && (length > 65536 || jetty.jetty_cfg.jfs_cfg.priority == priority_of(URMA_CTP))) {
    return {EINVAL, "a SEND is at most 4 KB over CTP, and 64 KB over RTP"};
  }

  request.wr_id = wanted.user_ctx;
  request.next = nullptr;
  request.sg_list = send.sges.data();
  request.num_sge = static_cast<int>(local.num_sge);
  request.imm_data = static_cast<std::uint32_t>(immediate);
  request.send_flags = (flags.complete_enable != 0 ? unsigned{IBV_SEND_SIGNALED} : 0U) |
                       (flags.solicited_enable != 0 ? unsigned{IBV_SEND_SOLICITED} : 0U) |
                       (flags.fence != 0 ? unsigned{IBV_SEND_FENCE} : 0U) |
                       (flags.inline_flag != 0 ? unsigned{IBV_SEND_INLINE} : 0U);
  return find_queue_pair(jetty, wanted, send.queue_pair);
}

PostError post(Jetty& jetty, Send& send) {
  ibv_send_wr* bad_wr = nullptr;
  const int error = send.queue_pair->post_send(&send.request, &bad_wr);
  if (error == 0) return {};
  if (error == ENOMEM) {
    return {error,
            "the send queue overflows its depth; a request keeps its slot until its record, or a later one, has been "
            "polled"};
  }
  if (jetty.open_device->engine->is_removed()) return {EIO, "the device has been removed"};
  return {error, "if it is inline, it must be a SEND or WRITE of at most max_inline_data bytes"};
}

// RM guarantees no order unless a request asks for order. To expose programs that assume an order, a request that is
// allowed to overtake the previous request does so. Returns true if `wanted.next` has been posted ahead of `wanted`.
[[gnu::noinline]] bool lets_next_overtake(Jetty& jetty, const urma_jfs_wr_t& wanted, const Send& send) {
  if (wanted.next->flag.bs.place_order == URMA_STRONG_ORDER || wanted.next->flag.bs.comp_order != 0) return false;
  Send next;  // NOLINT(cppcoreguidelines-pro-type-member-init): see Send
  return send.queue_pair->free_send_slots() >= 2 && translate(jetty, *wanted.next, next).error == 0 &&
         post(jetty, next).error == 0;
}

// Posts the list. On failure, `wanted` is left pointing at the request that was refused.
PostError post_all(Jetty& jetty, urma_jfs_wr_t*& wanted) {
  for (; wanted != nullptr; wanted = wanted->next) {
    Send send;  // NOLINT(cppcoreguidelines-pro-type-member-init): see Send
    if (const PostError failure = translate(jetty, *wanted, send); failure.error != 0) return failure;
    const bool is_overtaken = wanted->next != nullptr && jetty.jetty_cfg.jfs_cfg.trans_mode == URMA_TM_RM &&
                              lets_next_overtake(jetty, *wanted, send);
    if (const PostError failure = post(jetty, send); failure.error != 0) return failure;
    if (is_overtaken) wanted = wanted->next;
  }
  return {};
}

PostError post_all(Jfr& jfr, urma_jfr_wr_t*& wanted) {
  if (jfr.has_failed.load()) return {EINVAL, "the JFR is in the error state"};
  for (; wanted != nullptr; wanted = wanted->next) {
    if (wanted->src.num_sge > jfr.jfr_cfg.max_sge) return {EINVAL, "it has more pieces than the JFR's max_sge"};
    std::array<ibv_sge, kMaxSge> sges;  // NOLINT(cppcoreguidelines-pro-type-member-init): translate() fills it
    translate(wanted->src, false, sges.data());
    ibv_recv_wr request{wanted->user_ctx, nullptr, sges.data(), static_cast<int>(wanted->src.num_sge)};
    if (ibv_recv_wr* bad_wr = nullptr; jfr.engine->post(&request, &bad_wr) != 0) {
      return {ENOMEM, "the JFR overflows its depth"};
    }
  }
  return {};
}

template <class Queue, class Request>
[[gnu::noinline]] int post_instrumented(Verb verb, Queue& queue, Request*& next, bool may_report) {
  Call call(verb, queue);
  return call.run([&] {
    call.require_or_misuse(may_report, EINVAL, "bad_wr may not be null");
    for (const Request* each = next; each != nullptr && call.is_traced(); each = each->next) {
      call.note("[user_ctx " + std::to_string(each->user_ctx) + "]");
    }
    const PostError failure = post_all(queue, next);
    if (failure.error != 0) {
      refuse(failure.error, "user_ctx " + std::to_string(next->user_ctx) + " is refused: " + failure.rule);
    }
  });
}

template <class Queue, class Request>
urma_status_t post(Verb verb, Queue& queue, Request* next, Request** bad_wr) {
  const bool is_plain = !queue.open_device->instrumented && bad_wr != nullptr;
  const int error = is_plain ? post_all(queue, next).error : post_instrumented(verb, queue, next, bad_wr != nullptr);
  if (error == 0) return URMA_SUCCESS;
  if (bad_wr != nullptr) *bad_wr = next;
  return status_of(error);
}

}  // namespace

urma_status_t urma_post_jetty_send_wr(urma_jetty_t* jetty, urma_jfs_wr_t* request, urma_jfs_wr_t** bad_wr) {
  return post(Verb::post_send, to_mock(jetty), request, bad_wr);
}

urma_status_t urma_post_jfr_wr(urma_jfr_t* jfr, urma_jfr_wr_t* request, urma_jfr_wr_t** bad_wr) {
  return post(Verb::post_srq_recv, to_mock(jfr), request, bad_wr);
}

urma_status_t urma_post_jetty_recv_wr(urma_jetty_t* jetty, urma_jfr_wr_t* request, urma_jfr_wr_t** bad_wr) {
  return urma_post_jfr_wr(jetty->jetty_cfg.shared.jfr, request, bad_wr);
}
