#include "mock_verbs/urma/jetty_queue_pairs.h"

#include <cstring>

#include "mock_verbs/engine/connect_request.h"

namespace cqpoll::mock::urma {
namespace {

// The statuses of the two markers. Verbs does not use these values, but they are within the range of ibv_wc_status.
constexpr std::uint8_t kSuspended = 30;
constexpr std::uint8_t kFlushed = 31;

// This value fills the fields of a record that have no meaning. The udma driver leaves stale bytes in those fields.
constexpr std::uint64_t kGarbage = 0xdead'bee7'dead'bee7;

void write_marker(CompletionQueue& queue, std::uint32_t jetty_id, std::uint8_t status) {
  std::uint64_t user_ctx = kGarbage;
  SgList payload;
  payload.add(&user_ctx, sizeof(user_ctx));
  queue.write({.qpn = jetty_id, .status = status, .flags = Cqe::marker}, payload);
}

// The engine drops the packets of a sender whose first PSN is not the expected PSN. Deriving the PSN from the token
// therefore makes the engine check the token.
std::uint32_t psn_of(std::uint32_t token) { return (token ^ token >> 24) & 0xff'ffff; }

urma_cr_status_t record_status_of(unsigned status) {
  switch (status) {
    case IBV_WC_LOC_LEN_ERR: return URMA_CR_LOC_LEN_ERR;
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR: return URMA_CR_LOC_ACCESS_ERR;
    case IBV_WC_WR_FLUSH_ERR: return URMA_CR_WR_FLUSH_ERR;
    case IBV_WC_BAD_RESP_ERR: return URMA_CR_REM_RESP_LEN_ERR;
    case IBV_WC_REM_INV_REQ_ERR: return URMA_CR_REM_UNSUPPORTED_REQ_ERR;
    case IBV_WC_REM_ACCESS_ERR: return URMA_CR_REM_ACCESS_ABORT_ERR;
    case IBV_WC_REM_OP_ERR: return URMA_CR_REM_OPERATION_ERR;
    case IBV_WC_RETRY_EXC_ERR: return URMA_CR_ACK_TIMEOUT_ERR;
    case IBV_WC_RNR_RETRY_EXC_ERR: return URMA_CR_RNR_RETRY_CNT_EXC_ERR;
    case kSuspended: return URMA_CR_WR_SUSPEND_DONE;
    case kFlushed: return URMA_CR_WR_FLUSH_ERR_DONE;
    default: return URMA_CR_LOC_OPERATION_ERR;
  }
}

void enter(QueuePair& queue_pair, ibv_qp_state state) {
  constexpr unsigned kRights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  queue_pair.modify({.qp_state = state, .qp_access_flags = kRights, .port_num = 1},
                    IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS : 0));
}

}  // namespace

JettyQueuePairs::JettyQueuePairs(Node& node, Context& context, urma_jetty_t& jetty, QueuePair::InitAttributes init)
    : node_(node), context_(context), jetty_(jetty), init_(init), first_(&*add_peer_qp(&jetty).queue_pair) {
  jetty.jetty_id = {jetty.urma_ctx->eid, jetty.urma_ctx->uasid, first_->number()};
  if (jetty.jetty_cfg.jfs_cfg.trans_mode != URMA_TM_RM) return;
  node_.agent().subscribe(Topic::queue_pairs, *this);
  set_listening(node_, first_->number(), true);
}

JettyQueuePairs::~JettyQueuePairs() {
  set_listening(node_, first_->number(), false);
  node_.agent().unsubscribe(Topic::queue_pairs, *this);
  for (PeerQp& peer_qp : peer_qps_) {
    const std::uint32_t qpn = peer_qp.queue_pair->number();
    peer_qp.queue_pair.reset();
    for (CompletionQueue* queue : {init_.send_completions, init_.receive_completions}) queue->drop(qpn);
  }
}

JettyQueuePairs::PeerQp& JettyQueuePairs::add_peer_qp(void* subject) {
  std::list<PeerQp> added(1);
  PeerQp& peer_qp = added.front();
  peer_qp.queue_pairs = this;
  QueuePair::InitAttributes init = init_;
  init.subject = subject;
  init.owner = &peer_qp;
  enter(peer_qp.queue_pair.emplace(node_, context_, init), IBV_QPS_INIT);
  peer_qps_.splice(peer_qps_.end(), added);
  return peer_qp;
}

void JettyQueuePairs::connect(PeerQp& peer_qp, const Peer& peer, std::uint32_t peer_qpn) {
  if (peer_qp.queue_pair->query().qp_state != IBV_QPS_INIT) return;  // The queue pair has failed meanwhile.
  const urma_jfs_cfg_t& sends = jetty_.jetty_cfg.jfs_cfg;
  const urma_jfr_cfg_t& receives = jetty_.jetty_cfg.shared.jfr->jfr_cfg;
  const bool wants_token = receives.flag.bs.token_policy != URMA_TOKEN_NONE;
  ibv_ah_attr path{
      .grh = {.sgid_index = static_cast<std::uint8_t>(jetty_.urma_ctx->eid_index)}, .is_global = 1, .port_num = 1};
  std::memcpy(path.grh.dgid.raw, peer.id.eid.raw, sizeof(path.grh.dgid));

  const auto reads = static_cast<std::uint8_t>(context_.limits().max_rd_atomic);
  peer_qp.peer = peer.id;
  peer_qp.queue_pair->modify({.qp_state = IBV_QPS_RTR,
                              .path_mtu = context_.spec().port(1)->mtu,
                              .rq_psn = wants_token ? psn_of(receives.token_value.token) : 0,
                              .dest_qp_num = peer_qpn,
                              .ah_attr = path,
                              .max_dest_rd_atomic = reads,
                              .min_rnr_timer = receives.min_rnr_timer},
                             IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  // The timeout is chosen so that eight tries take about as long as udma's timeout of 128 ms, 1 s, 8 s or 64 s.
  peer_qp.queue_pair->modify(
      {.qp_state = IBV_QPS_RTS,
       .sq_psn = psn_of(peer.token),
       .max_rd_atomic = reads,
       .timeout = static_cast<std::uint8_t>(12 + sends.err_timeout / 8 * 3),
       .retry_cnt = 7,
       .rnr_retry = context_.spec().quirks.ignores_rnr_retry ? std::uint8_t{0} : sends.rnr_retry},
      IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void JettyQueuePairs::bind(const Peer& peer) { connect(peer_qps_.front(), peer, peer.is_reached ? peer.id.id : 0); }

void JettyQueuePairs::unbind() {
  if (has_failed_.load()) return;
  enter(*first_, IBV_QPS_RESET);
  enter(*first_, IBV_QPS_INIT);
}

void JettyQueuePairs::fail() {
  const bool had_failed = has_failed_.exchange(true);
  if (had_failed) return;
  set_listening(node_, first_->number(), false);
  for (PeerQp& peer_qp : peer_qps_) enter(*peer_qp.queue_pair, IBV_QPS_ERR);
  write_marker(*init_.send_completions, first_->number(), kFlushed);
}

QueuePair& JettyQueuePairs::queue_pair_for(const Peer& peer) {
  const std::lock_guard lock(outward_mutex_);
  QueuePair*& known = outward_[{peer.id.id, peer.token}];
  if (known != nullptr) return *known;

  std::unique_lock control(node_.control_mutex());
  if (has_failed_.load() || context_.is_removed()) return *first_;
  PeerQp& peer_qp = add_peer_qp(nullptr);
  control.unlock();
  const ConnectRequest request{peer_qp.queue_pair->number() & 0xff'ffff, first_->number() & 0xff'ffff,
                               context_.device() & 0xff, jetty_.urma_ctx->eid_index & 0xff};
  const std::uint32_t peer_qpn = peer.is_reached ? send_connect_request(node_, request, peer.id.id) : 0;
  control.lock();
  connect(peer_qp, peer, peer_qpn);
  known = &*peer_qp.queue_pair;
  return *known;
}

void JettyQueuePairs::service() {
  const std::optional<ConnectRequest> request = pending_connect_request(node_, first_->number());
  if (!request) return;
  Peer peer{{.uasid = slot_of(request->qpn), .id = static_cast<std::uint32_t>(request->public_qpn)}};
  const Gid& eid = node_.fabric().machine().devices[request->device].ports[0].gids[request->gid_index].gid;
  std::memcpy(peer.id.eid.raw, eid.data(), eid.size());
  try {
    PeerQp& peer_qp = add_peer_qp(nullptr);
    connect(peer_qp, peer, request->qpn);
    reply_to_connect_request(node_, first_->number(), *request, peer_qp.queue_pair->number());
  } catch (const std::exception&) {
    reply_to_connect_request(node_, first_->number(), *request, 0);
  }
}

bool JettyQueuePairs::translate(const PeerQp& peer_qp, const Completion& completion, urma_cr_t& record,
                                bool& needs_marker) {
  const ibv_wc& wc = completion.wc;
  record.status = URMA_CR_SUCCESS;
  record.user_ctx = wc.wr_id;
  record.flag.bs = {completion.is_receive, true};
  record.completion_len = wc.byte_len;
  record.local_id = jetty_.jetty_id.id;
  if (completion.is_receive && wc.status == IBV_WC_SUCCESS) {
    const bool with_immediate = (wc.wc_flags & IBV_WC_WITH_IMM) != 0;
    if (wc.opcode == IBV_WC_RECV) {
      record.opcode = with_immediate ? URMA_CR_OPC_SEND_WITH_IMM : URMA_CR_OPC_SEND;
    } else {
      record.opcode = URMA_CR_OPC_WRITE_WITH_IMM;
    }
    record.remote_id = peer_qp.peer;
    record.imm_data = with_immediate ? wc.imm_data : kGarbage;
    return true;
  }
  record.opcode = URMA_CR_OPC_SEND_WITH_INV;
  std::memset(&record.remote_id, 0xa5, sizeof(record.remote_id));
  record.imm_data = kGarbage;
  return wc.status == IBV_WC_SUCCESS || translate_failure(completion, record, needs_marker);
}

// Of the sends that the engine flushes, only the first counts as begun and is reported in the JFC. The other sends are
// kept for urma_flush_jetty().
bool JettyQueuePairs::translate_failure(const Completion& completion, urma_cr_t& record, bool& needs_marker) {
  record.status = record_status_of(completion.wc.status);
  if (completion.is_receive) return true;
  const std::lock_guard lock(flush_mutex_);
  if (record.status == URMA_CR_WR_FLUSH_ERR_DONE) is_flushed_ = true;
  if (record.status == URMA_CR_WR_FLUSH_ERR) {
    const bool was_begun = !has_stopped_ && !is_flushed_;
    has_stopped_ = true;
    if (was_begun) return true;
    unhandled_.emplace_back(record).status = URMA_CR_WR_UNHANDLED;
    return false;
  }
  needs_marker = false;
  if (record.status < URMA_CR_WR_FLUSH_ERR && !init_.continues_after_error && !has_stopped_) {
    has_stopped_ = true;
    needs_marker = !has_failed_.load();
  }
  return true;
}

void JettyQueuePairs::mark_suspended(CompletionQueue& queue, std::uint32_t jetty_id) {
  write_marker(queue, jetty_id, kSuspended);
}

std::size_t JettyQueuePairs::take_unhandled(std::span<urma_cr_t> records) {
  const std::lock_guard lock(flush_mutex_);
  std::size_t count = 0;
  while (is_flushed_ && count < records.size() && !unhandled_.empty()) {
    records[count++] = unhandled_.front();
    unhandled_.pop_front();
  }
  return count;
}

bool JettyQueuePairs::has_unhandled() {
  const std::lock_guard lock(flush_mutex_);
  return is_flushed_ && !unhandled_.empty();
}

}  // namespace cqpoll::mock::urma
