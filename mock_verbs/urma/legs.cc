#include "mock_verbs/urma/legs.h"

#include <cstring>

#include "mock_verbs/engine/introduction.h"

namespace cqpoll::mock::urma {
namespace {

// Statuses beyond those of verbs, yet in the range of their type.
constexpr std::uint8_t kSuspended = 30;
constexpr std::uint8_t kFlushed = 31;

// For the fields that mean nothing, where udma leaves stale bytes.
constexpr std::uint64_t kGarbage = 0xdead'bee7'dead'bee7;

void write_marker(CompletionQueue& queue, std::uint32_t jetty_id, std::uint8_t status) {
  std::uint64_t user_ctx = kGarbage;
  Gather payload;
  payload.add(&user_ctx, sizeof(user_ctx));
  queue.write({.qpn = jetty_id, .status = status, .flags = Entry::marker}, payload);
}

// The engine drops packets whose first sequence number is not the one expected, so that stands for the token.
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

Legs::Legs(Node& node, Context& context, urma_jetty_t& jetty, QueuePair::Parts parts)
    : node_(node), context_(context), jetty_(jetty), parts_(parts), first_(&*add_leg(&jetty).queue_pair) {
  jetty.jetty_id = {jetty.urma_ctx->eid, jetty.urma_ctx->uasid, first_->number()};
  if (jetty.jetty_cfg.jfs_cfg.trans_mode != URMA_TM_RM) return;
  node_.agent().serve(Topic::queue_pairs, *this);
  take_callers(node_, first_->number(), true);
}

Legs::~Legs() {
  take_callers(node_, first_->number(), false);
  node_.agent().dismiss(Topic::queue_pairs, *this);
  for (Leg& leg : legs_) {
    const std::uint32_t qpn = leg.queue_pair->number();
    leg.queue_pair.reset();
    for (CompletionQueue* queue : {parts_.send_completions, parts_.receive_completions}) queue->drop(qpn);
  }
}

Legs::Leg& Legs::add_leg(void* subject) {
  std::list<Leg> added(1);
  Leg& leg = added.front();
  leg.legs = this;
  QueuePair::Parts parts = parts_;
  parts.subject = subject;
  parts.owner = &leg;
  enter(leg.queue_pair.emplace(node_, context_, parts), IBV_QPS_INIT);
  legs_.splice(legs_.end(), added);
  return leg;
}

void Legs::connect(Leg& leg, const Peer& peer, std::uint32_t peer_qpn) {
  if (leg.queue_pair->query().qp_state != IBV_QPS_INIT) return;  // it has failed meanwhile
  const urma_jfs_cfg_t& sends = jetty_.jetty_cfg.jfs_cfg;
  const urma_jfr_cfg_t& receives = jetty_.jetty_cfg.shared.jfr->jfr_cfg;
  const bool wants_token = receives.flag.bs.token_policy != URMA_TOKEN_NONE;
  ibv_ah_attr path{
      .grh = {.sgid_index = static_cast<std::uint8_t>(jetty_.urma_ctx->eid_index)}, .is_global = 1, .port_num = 1};
  std::memcpy(path.grh.dgid.raw, peer.id.eid.raw, sizeof(path.grh.dgid));

  leg.peer = peer.id;
  leg.queue_pair->modify({.qp_state = IBV_QPS_RTR,
                          .path_mtu = context_.spec().port(1)->mtu,
                          .rq_psn = wants_token ? psn_of(receives.token_value.token) : 0,
                          .dest_qp_num = peer_qpn,
                          .ah_attr = path,
                          .min_rnr_timer = receives.min_rnr_timer},
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  // Eight tries in udma's 128 ms, 1 s, 8 s or 64 s.
  leg.queue_pair->modify(
      {.qp_state = IBV_QPS_RTS,
       .sq_psn = psn_of(peer.token),
       .timeout = static_cast<std::uint8_t>(12 + sends.err_timeout / 8 * 3),
       .retry_cnt = 7,
       .rnr_retry = sends.rnr_retry},
      IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void Legs::bind(const Peer& peer) { connect(legs_.front(), peer, peer.id.id); }

void Legs::unbind() {
  if (has_failed_.load()) return;
  enter(*first_, IBV_QPS_RESET);
  enter(*first_, IBV_QPS_INIT);
}

void Legs::fail() {
  const bool had_failed = has_failed_.exchange(true);
  if (had_failed) return;
  take_callers(node_, first_->number(), false);
  for (Leg& leg : legs_) enter(*leg.queue_pair, IBV_QPS_ERR);
  write_marker(*parts_.send_completions, first_->number(), kFlushed);
}

QueuePair& Legs::towards(const Peer& peer) {
  const std::lock_guard lock(outward_mutex_);
  QueuePair*& known = outward_[{peer.id.id, peer.token}];
  if (known != nullptr) return *known;

  std::unique_lock control(node_.control());
  if (has_failed_.load() || context_.is_removed()) return *first_;
  Leg& leg = add_leg(nullptr);
  control.unlock();
  const Caller caller{leg.queue_pair->number() & 0xff'ffff, first_->number() & 0xff'ffff, context_.device() & 0xff,
                      jetty_.urma_ctx->eid_index & 0xff};
  const std::uint32_t peer_qpn = introduce(node_, caller, peer.id.id);
  control.lock();
  connect(leg, peer, peer_qpn);
  known = &*leg.queue_pair;
  return *known;
}

void Legs::attend() {
  const std::optional<Caller> caller = waiting_caller(node_, first_->number());
  if (!caller) return;
  Peer peer{{.uasid = slot_of(caller->qpn), .id = static_cast<std::uint32_t>(caller->public_qpn)}};
  const Gid& eid = node_.fabric().machine().devices[caller->device].ports[0].gids[caller->gid_index].gid;
  std::memcpy(peer.id.eid.raw, eid.data(), eid.size());
  try {
    Leg& leg = add_leg(nullptr);
    connect(leg, peer, caller->qpn);
    answer(node_, first_->number(), *caller, leg.queue_pair->number());
  } catch (const std::exception&) {
    answer(node_, first_->number(), *caller, 0);
  }
}

bool Legs::translate(const Leg& leg, const Completion& completion, urma_cr_t& record, bool& owes_marker) {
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
    record.remote_id = leg.peer;
    record.imm_data = with_immediate ? wc.imm_data : kGarbage;
    return true;
  }
  record.opcode = URMA_CR_OPC_SEND_WITH_INV;
  std::memset(&record.remote_id, 0xa5, sizeof(record.remote_id));
  record.imm_data = kGarbage;
  return wc.status == IBV_WC_SUCCESS || translate_failure(completion, record, owes_marker);
}

// Of the sends that the engine flushes, only the first had been begun. The rest wait for urma_flush_jetty().
bool Legs::translate_failure(const Completion& completion, urma_cr_t& record, bool& owes_marker) {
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
  owes_marker = false;
  if (record.status < URMA_CR_WR_FLUSH_ERR && !parts_.carries_on && !has_stopped_) {
    has_stopped_ = true;
    owes_marker = !has_failed_.load();
  }
  return true;
}

void Legs::mark_suspended(CompletionQueue& queue, std::uint32_t jetty_id) { write_marker(queue, jetty_id, kSuspended); }

std::size_t Legs::take_unhandled(std::span<urma_cr_t> records) {
  const std::lock_guard lock(flush_mutex_);
  std::size_t count = 0;
  while (is_flushed_ && count < records.size() && !unhandled_.empty()) {
    records[count++] = unhandled_.front();
    unhandled_.pop_front();
  }
  return count;
}

bool Legs::has_unhandled() {
  const std::lock_guard lock(flush_mutex_);
  return is_flushed_ && !unhandled_.empty();
}

}  // namespace cqpoll::mock::urma
