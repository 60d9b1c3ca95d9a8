#include "mock_verbs/engine/send_queue.h"

#include <algorithm>
#include <utility>

#include "mock_verbs/engine/opcodes.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

constexpr std::uint8_t kRetryForEver = 7;

// The peer's agent sends a notification when it has finished a copy. This periodic check only detects the peer's death.
constexpr std::chrono::milliseconds kAgentCheckInterval{10};

// Chaos holds back every other READ, so that the program can post a request that passes it. A READ that has been passed
// waits for longer, so that the peer can act on that request.
constexpr std::chrono::microseconds kSlowRead{100};
constexpr std::chrono::milliseconds kPassedRead{2};

// Decodes InfiniBand's RNR timer. The codes from 1 up mean 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on, and
// code 0 means the longest delay.
std::chrono::microseconds rnr_delay(unsigned code) {
  if (code == 1) return std::chrono::microseconds(10);
  if (code == 0) code = 32;
  return std::chrono::microseconds((code % 2 == 0 ? 10 : 15) << (code / 2));
}

ibv_qp_cap usable_part_of(ibv_qp_cap capacity, const Quirks& quirks) {
  if (quirks.keeps_inline_bytes_in_sges) {
    const std::uint32_t room = 16 * (std::max(capacity.max_send_sge, 4U) - 2);
    capacity.max_inline_data = std::min(capacity.max_inline_data, room);
  }
  return capacity;
}

}  // namespace

SendQueue::SendQueue(Node& node, Context& context, std::uint32_t pd, ibv_qp_type type, CompletionQueue& completions,
                     const ibv_qp_cap& capacity, bool signal_all, bool continues_after_error)
    : node_(node),
      fabric_(node.fabric()),
      audit_(node.send_audit()),
      api_(context.api()),
      instrumented_(fabric_.settings().instrumented),
      chaos_(node.new_chaos()),
      slots_(capacity.max_send_wr),
      completions_(completions),
      type_(type),
      opcodes_(opcodes_of(type)),
      capacity_(usable_part_of(capacity, context.spec().quirks)),
      max_read_sges_(context.limits().max_sge_rd),
      forced_flags_(signal_all ? IBV_SEND_SIGNALED : 0),
      continues_after_error_(continues_after_error),
      requester_(node, context, pd, type, completions.counter_stripe()) {}

void SendQueue::start(std::uint32_t qpn, const ibv_qp_attr& attributes) {
  requester_.connect(qpn, attributes);
  qpn_ = qpn;
  ack_timeout_ = attributes.timeout;
  retry_limit_ = attributes.retry_cnt;
  rnr_retry_limit_ = attributes.rnr_retry;
}

void SendQueue::reset() {
  deferred_.clear();
  slots_.reset();
  if (audit_ != nullptr) audit_->clear(std::exchange(qpn_, 0));
  failed_ = has_reported_failure_ = is_passing_ = awaits_agent_ = false;
  timeouts_ = rnr_retries_ = 0;
  finished_ = 0;
}

int SendQueue::post(ibv_send_wr* request, ibv_send_wr** bad_wr) {
  if (requester_.pacer() != nullptr && deferred_.empty()) requester_.pacer()->on_idle();
  for (; request != nullptr; request = request->next) {
    if (const int error = slots_.free_count() == 0 ? ENOMEM : validate(*request); error != 0) [[unlikely]] {
      *bad_wr = request;
      return error;
    }
    slots_.take();
    if (instrumented_) [[unlikely]] {
      post_instrumented(*request);
    } else if (!deferred_.empty() || !attempt(*request, {})) {
      defer(*request);
    }
  }
  return 0;
}

int SendQueue::post_and_lose(ibv_send_wr* request, ibv_send_wr** bad_wr) {
  if (const int error = check(request, bad_wr); error != 0) return error;
  for (; request != nullptr; request = request->next) slots_.take();
  return 0;
}

int SendQueue::check(ibv_send_wr* request, ibv_send_wr** bad_wr) const {
  std::uint32_t room = slots_.free_count();
  for (; request != nullptr; request = request->next) {
    *bad_wr = request;
    if (room == 0) return ENOMEM;
    if (const int error = validate(*request); error != 0) return error;
    --room;
  }
  return 0;
}

void SendQueue::post_instrumented(const ibv_send_wr& request) {
  if (audit_ != nullptr && !failed_) {
    const auto has_fence = [](const Deferred& each) { return (each.request.send_flags & IBV_SEND_FENCE) != 0; };
    audit_->on_post(qpn_, slots_.posted(), request,
                    {api_, forced_flags_ != 0, type_ == IBV_QPT_UD, std::ranges::any_of(deferred_, has_fence)});
  }
  InjectedFault injected =
      failed_ ? InjectedFault{} : inject_into_request(fabric_, is_among(request.opcode, kMessages));
  auto delay = chaos_ ? chaos_->delay() : std::chrono::microseconds();
  if (chaos_ && request.opcode == IBV_WR_RDMA_READ && chaos_->one_in(2)) delay += kSlowRead;
  if (delay.count() != 0) {
    injected.delay += delay;
    fabric_.launch_state().trace("chaos defers request " + std::to_string(slots_.posted()) + " of QP " + hex(qpn_) +
                                 " by " + std::to_string(delay.count()) + " us");
  }
  Deferred& deferred = defer(request);
  deferred.injected = injected;
  deferred.count = slots_.posted();
  deferred.not_before = Clock::now() + injected.delay;
  const bool may_pass = chaos_ && Clock::now() < deferred_.front().not_before;
  if (deferred_.size() == 1 || may_pass) resume_at_ = {};
  resume();
  if (!deferred_.empty()) deferred_.back().has_waited = true;
}

int SendQueue::validate(const ibv_send_wr& request) const {
  if (static_cast<std::uint32_t>(request.num_sge) > capacity_.max_send_sge) return EINVAL;
  if (!is_among(request.opcode, opcodes_) || (type_ == IBV_QPT_UD && request.wr.ud.ah == nullptr)) return EINVAL;
  if (request.opcode == IBV_WR_BIND_MW) [[unlikely]] {
    const ibv_mw_bind_info& wanted = request.bind_mw.bind_info;
    if (request.bind_mw.mw == nullptr || (wanted.mr == nullptr && wanted.length != 0)) return EINVAL;
  }
  if ((request.send_flags & IBV_SEND_INLINE) == 0) {
    return request.opcode == IBV_WR_RDMA_READ && std::cmp_greater(request.num_sge, max_read_sges_) ? EINVAL : 0;
  }
  std::uint64_t length = 0;
  for (int i = 0; i < request.num_sge; ++i) length += request.sg_list[i].length;
  return length <= capacity_.max_inline_data && !is_among(request.opcode, kFetches) ? 0 : EINVAL;
}

SendQueue::Deferred& SendQueue::defer(const ibv_send_wr& request) {
  Deferred& deferred = deferred_.emplace_back();
  deferred.sges.assign(request.sg_list, request.sg_list + request.num_sge);
  if ((request.send_flags & IBV_SEND_INLINE) != 0) {
    std::vector<std::byte>& bytes = deferred.inline_bytes;
    for (const ibv_sge& sge : deferred.sges) {
      const auto* start = reinterpret_cast<const std::byte*>(sge.addr);
      bytes.insert(bytes.end(), start, start + sge.length);
    }
    deferred.sges = {{reinterpret_cast<std::uintptr_t>(bytes.data()), static_cast<std::uint32_t>(bytes.size()), 0}};
  }
  deferred.request = request;
  deferred.request.next = nullptr;
  deferred.request.sg_list = deferred.sges.data();
  deferred.request.num_sge = static_cast<int>(deferred.sges.size());
  Handles& handles = deferred.handles;
  if (type_ == IBV_QPT_UD) {
    handles.address = static_cast<AddressHandle&>(*request.wr.ud.ah);
    deferred.request.wr.ud.ah = &handles.address;
  }
  if (request.opcode == IBV_WR_BIND_MW) {
    auto& bind = deferred.request.bind_mw;
    handles.window = *bind.mw;
    bind.mw = &handles.window;
    if (bind.bind_info.mr != nullptr) {
      handles.region = *bind.bind_info.mr;
      bind.bind_info.mr = &handles.region;
    }
  }
  return deferred;
}

void SendQueue::resume() {
  if (deferred_.empty() || (!failed_ && !awaits_agent_ && Clock::now() < resume_at_)) return;
  while (!deferred_.empty()) {
    const Deferred& oldest = deferred_.front();
    if (!failed_ && oldest.early_outcome) {
      complete(oldest.request, oldest.early_outcome->status, oldest.early_outcome->length);
    } else if (!failed_ && (is_passing_ || Clock::now() < oldest.not_before)) {
      resume_at_ = oldest.not_before;
      awaits_agent_ = false;
      if (!chaos_ || !pass_waiting_reads()) return;
      continue;
    } else {
      audit_attempt(oldest);
      if (!attempt(oldest.request, oldest.injected)) {
        audit_retry(oldest);
        return;
      }
    }
    deferred_.pop_front();
  }
}

// A device may execute the SENDs and WRITEs behind a READ before that READ has fetched its bytes, unless they are
// fenced. Returns true if the oldest READ has ended meanwhile.
bool SendQueue::pass_waiting_reads() {
  Deferred& oldest = deferred_.front();
  if (oldest.request.opcode != IBV_WR_RDMA_READ) return false;
  for (Deferred& later : deferred_) {
    const ibv_send_wr& request = later.request;
    const bool is_faulty = later.injected.status != IBV_WC_SUCCESS || later.injected.receive_status != IBV_WC_SUCCESS;
    if (is_faulty || (&later != &oldest && (request.send_flags & IBV_SEND_FENCE) != 0)) break;
    if (later.early_outcome && later.early_outcome->status != IBV_WC_SUCCESS) break;
    if (later.early_outcome || request.opcode == IBV_WR_RDMA_READ) continue;
    if (!is_among(request.opcode, kMessages | kWrites)) break;
    if (Clock::now() < later.not_before) {
      resume_at_ = std::min(resume_at_, later.not_before);
      break;
    }

    if (!is_passing_) audit_attempt(later);
    const Outcome outcome = requester_.execute(request, IBV_WC_SUCCESS);
    is_passing_ = awaits_agent_ = outcome.kind == Outcome::Kind::pending;
    if (is_passing_) resume_at_ = Clock::now() + kAgentCheckInterval;
    if (outcome.kind != Outcome::Kind::finished) {
      audit_retry(later);
      break;
    }
    later.early_outcome = outcome;
    if (outcome.status != IBV_WC_SUCCESS) {
      // An error at the responder has put it into the error state, so it will not answer the READ either.
      const bool is_local = outcome.status == IBV_WC_LOC_LEN_ERR || outcome.status == IBV_WC_LOC_PROT_ERR;
      if (!is_local) oldest.early_outcome = Outcome{Outcome::Kind::finished, outcome.status};
      return !is_local;
    }
    resume_at_ = oldest.not_before = std::max(oldest.not_before, Clock::now() + kPassedRead);
    fabric_.launch_state().trace("chaos lets wr_id " + std::to_string(request.wr_id) + " of QP " + hex(qpn_) +
                                 " pass a READ, as it has no fence");
  }
  return false;
}

void SendQueue::flush(std::uint32_t qpn) {
  qpn_ = qpn;
  failed_ = true;
  if (audit_ != nullptr) audit_->clear(qpn);  // The device reads no buffer from now on.
  resume();
}

// An attempt that waits for the peer's agent is still under way, so these two do nothing for it.
void SendQueue::audit_attempt(const Deferred& deferred) {
  if (audit_ == nullptr || failed_ || awaits_agent_) return;
  const std::uint32_t slot = slot_of(requester_.target_of(deferred.request)) % kProcessSlots;
  Arrivals* const target = slot != 0 ? &node_.arena_of(slot).arrivals : nullptr;
  audit_->on_attempt(qpn_, deferred.count, deferred.request.opcode, target, deferred.has_waited);
}

void SendQueue::audit_retry(const Deferred& deferred) {
  if (audit_ != nullptr && !awaits_agent_) audit_->on_retry(qpn_, deferred.count);
}

// Returns true if the request has finished, whether it succeeded or failed.
bool SendQueue::attempt(const ibv_send_wr& request, const InjectedFault& injected) {
  const std::uint8_t forced_status = failed_ ? std::uint8_t{IBV_WC_WR_FLUSH_ERR} : injected.status;
  const Outcome outcome = forced_status != IBV_WC_SUCCESS ? Outcome{Outcome::Kind::finished, forced_status}
                                                          : requester_.execute(request, injected.receive_status);
  if (outcome.kind != Outcome::Kind::finished) [[unlikely]] {
    return !retry_later(request, outcome);
  }
  complete(request, outcome.status, outcome.length);
  return true;
}

// Schedules the next attempt. If the retries are used up, fails the request instead and returns false.
bool SendQueue::retry_later(const ibv_send_wr& request, Outcome outcome) {
  const Clock::time_point now = Clock::now();
  awaits_agent_ = outcome.kind == Outcome::Kind::pending;
  if (awaits_agent_) {
    resume_at_ = now + kAgentCheckInterval;
    return true;
  }
  if (outcome.kind == Outcome::Kind::paced) {
    resume_at_ = requester_.pacer()->due_at();
    return true;
  }
  if (requester_.pacer() != nullptr) requester_.pacer()->on_idle();
  PortCounters::Retries& retries = fabric_.port_counters().retries(requester_.port_index());
  ++(outcome.kind == Outcome::Kind::receiver_not_ready ? retries.rnr_naks : retries.ack_timeouts);
  if (outcome.kind == Outcome::Kind::receiver_not_ready) {
    timeouts_ = 0;
    resume_at_ = now + rnr_delay(outcome.rnr_timer);
    if (rnr_retry_limit_ == kRetryForEver) return true;
    if (rnr_retries_ < rnr_retry_limit_) {
      ++rnr_retries_;
      return true;
    }
    complete(request, IBV_WC_RNR_RETRY_EXC_ERR, 0);
    return false;
  }
  // A timeout of 0 disables the timer, so the request waits for a response for ever.
  resume_at_ = ack_timeout_ == 0 ? Clock::time_point::max() : now + std::chrono::nanoseconds(4096LL << ack_timeout_);
  if (timeouts_ <= retry_limit_) {
    ++timeouts_;
    return true;
  }
  complete(request, IBV_WC_RETRY_EXC_ERR, 0);
  return false;
}

void SendQueue::complete(const ibv_send_wr& request, std::uint8_t status, std::uint32_t length) {
  ++finished_;
  timeouts_ = rnr_retries_ = 0;
  awaits_agent_ = false;
  if (status == IBV_WC_SUCCESS && ((request.send_flags | forced_flags_) & IBV_SEND_SIGNALED) == 0) return;
  if (status != IBV_WC_SUCCESS) [[unlikely]] {
    has_reported_failure_ = true;
    if (!continues_after_error_) failed_ = true;
  }
  std::uint64_t wr_id = request.wr_id;
  SgList payload;
  payload.add(&wr_id, sizeof(wr_id));
  const auto opcode = static_cast<std::uint8_t>(completion_opcode(request.opcode));
  completions_.write({.qpn = qpn_, .length = length, .tag = finished_, .status = status, .opcode = opcode}, payload);
}

}  // namespace cqpoll::mock
