#include "mock_verbs/engine/pending_completions.h"

#include <algorithm>

namespace cqpoll::mock {
namespace {

// Chaos looks at most this far into the list for a completion that may overtake hidden completions.
constexpr std::size_t kReorderWindow = 32;

bool share_work_queue(const Completion& one, const Completion& other) {
  return one.wc.qp_num == other.wc.qp_num && one.is_receive == other.is_receive;
}

}  // namespace

bool PendingCompletions::is_held(const Completion& completion) const {
  return (launch_state_.held.load() & (completion.is_receive ? LaunchState::receives : LaunchState::sends)) != 0;
}

void PendingCompletions::push(const Completion& completion) {
  follow_releases();
  // A failed completion must not overtake any other completion. Polling a flushed marker request is the specification's
  // own way to learn that a queue has drained.
  const bool failed = completion.wc.status != IBV_WC_SUCCESS;
  if (failed) reveal();
  Pending& added = pending_.emplace_back(Pending{completion, is_held(completion)});
  if (added.held) {
    ++held_count_;
  } else {
    note_new_completion(completion);
  }
  if (!chaos_) return;
  const std::uint64_t polls = chaos_->one_in(3) ? 1 + chaos_->draw() % 12 : 0;
  added.hidden_for_polls = static_cast<std::uint8_t>(failed ? 0 : polls);
  scramble_undefined_fields(added.completion);
}

void PendingCompletions::scramble_undefined_fields(Completion& completion) {
  const auto garbage = [this] { return static_cast<std::uint32_t>(chaos_->draw()) | 1; };
  ibv_wc& wc = completion.wc;
  const bool failed = wc.status != IBV_WC_SUCCESS;
  const std::uint32_t noise = garbage();
  if (failed || !completion.is_datagram) {
    wc.src_qp = noise;
    wc.pkey_index = wc.slid = static_cast<std::uint16_t>(noise);
    wc.sl = wc.dlid_path_bits = static_cast<std::uint8_t>(noise);
  }
  if (failed || (wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV)) == 0) wc.imm_data = garbage();
  if (failed || wc.opcode == IBV_WC_SEND || wc.opcode == IBV_WC_RDMA_WRITE) wc.byte_len = garbage();
  if (!failed) return;
  wc.opcode = static_cast<ibv_wc_opcode>(completion.is_receive ? garbage() % 8 : IBV_WC_RECV | garbage() % 2);
  wc.wc_flags = garbage();
}

void PendingCompletions::note_new_completion(const Completion& completion) {
  any_new_ = true;
  solicited_new_ = solicited_new_ || completion.is_solicited || completion.wc.status != IBV_WC_SUCCESS;
}

void PendingCompletions::follow_releases() {
  if (held_count_ == 0) return;
  // Load the mask only once, so that a concurrent release applies either to all of these completions or to none.
  const std::uint32_t held = launch_state_.held.load();
  for (Pending& each : pending_) {
    if (!each.held || (held & (each.completion.is_receive ? LaunchState::receives : LaunchState::sends)) != 0) continue;
    each.held = false;
    --held_count_;
    note_new_completion(each.completion);
  }
}

void PendingCompletions::begin_poll() {
  follow_releases();
  if (!chaos_) return;
  for (Pending& each : pending_) {
    if (each.hidden_for_polls != 0) --each.hidden_for_polls;
  }
}

std::size_t PendingCompletions::next_visible(std::size_t from) const {
  for (std::size_t index = from; index < pending_.size(); ++index) {
    const Pending& candidate = pending_[index];
    if (held_count_ == 0 && index >= kReorderWindow) break;
    if (candidate.held || candidate.hidden_for_polls != 0) continue;
    const auto is_ahead = [&](const Pending& each) { return share_work_queue(each.completion, candidate.completion); };
    if (std::none_of(pending_.begin(), pending_.begin() + static_cast<std::ptrdiff_t>(index), is_ahead)) return index;
  }
  return pending_.size();
}

void PendingCompletions::detach_from_send_queue(std::uint32_t qpn) {
  for (Pending& each : pending_) {
    if (each.completion.wc.qp_num == qpn) each.completion.retires_sends = false;
  }
}

void PendingCompletions::drop(std::uint32_t qpn) {
  std::erase_if(pending_, [qpn](const Pending& each) { return each.completion.wc.qp_num == qpn; });
  held_count_ = static_cast<std::size_t>(std::ranges::count(pending_, true, &Pending::held));
}

void PendingCompletions::reveal() {
  if (!chaos_) return;
  for (Pending& each : pending_) each.hidden_for_polls = 0;
}

bool PendingCompletions::has_new_completions(bool solicited_only) {
  follow_releases();
  return solicited_only ? solicited_new_ : any_new_;
}

void PendingCompletions::clear_new_completions() {
  follow_releases();
  any_new_ = solicited_new_ = false;
}

}  // namespace cqpoll::mock
