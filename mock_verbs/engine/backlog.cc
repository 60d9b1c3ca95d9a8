#include "mock_verbs/engine/backlog.h"

#include <algorithm>

namespace cqpoll::mock {
namespace {

// How far chaos looks for a completion that may overtake hidden ones.
constexpr std::size_t kReorderWindow = 32;

bool share_work_queue(const Completion& one, const Completion& other) {
  return one.wc.qp_num == other.wc.qp_num && one.is_receive == other.is_receive;
}

}  // namespace

bool Backlog::is_held(const Completion& completion) const {
  return (instruments_.held.load() & (completion.is_receive ? Instruments::receives : Instruments::sends)) != 0;
}

void Backlog::push(const Completion& completion) {
  follow_releases();
  // An error overtakes nothing: a flushed marker is the specification's own way to learn that a queue is drained.
  const bool failed = completion.wc.status != IBV_WC_SUCCESS;
  if (failed) reveal();
  Waiting& added = waiting_.emplace_back(Waiting{completion, is_held(completion)});
  if (added.held) {
    ++held_count_;
  } else {
    note_news(completion);
  }
  if (!chaos_) return;
  const std::uint64_t polls = chaos_->one_in(3) ? 1 + chaos_->draw() % 12 : 0;
  added.hidden_for_polls = static_cast<std::uint8_t>(failed ? 0 : polls);
  scramble_undefined_fields(added.completion);
}

void Backlog::scramble_undefined_fields(Completion& completion) {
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

void Backlog::note_news(const Completion& completion) {
  any_news_ = true;
  solicited_news_ = solicited_news_ || completion.is_solicited || completion.wc.status != IBV_WC_SUCCESS;
}

void Backlog::follow_releases() {
  if (held_count_ == 0) return;
  const std::uint32_t held = instruments_.held.load();  // once, so that a release lets go of all or none
  for (Waiting& each : waiting_) {
    if (!each.held || (held & (each.completion.is_receive ? Instruments::receives : Instruments::sends)) != 0) continue;
    each.held = false;
    --held_count_;
    note_news(each.completion);
  }
}

void Backlog::begin_poll() {
  follow_releases();
  if (!chaos_) return;
  for (Waiting& each : waiting_) {
    if (each.hidden_for_polls != 0) --each.hidden_for_polls;
  }
}

std::size_t Backlog::next_visible(std::size_t from) const {
  for (std::size_t index = from; index < waiting_.size(); ++index) {
    const Waiting& candidate = waiting_[index];
    if (held_count_ == 0 && index >= kReorderWindow) break;
    if (candidate.held || candidate.hidden_for_polls != 0) continue;
    const auto is_ahead = [&](const Waiting& each) { return share_work_queue(each.completion, candidate.completion); };
    if (std::none_of(waiting_.begin(), waiting_.begin() + static_cast<std::ptrdiff_t>(index), is_ahead)) return index;
  }
  return waiting_.size();
}

void Backlog::disown(std::uint32_t qpn) {
  for (Waiting& each : waiting_) {
    if (each.completion.wc.qp_num == qpn) each.completion.retires_sends = false;
  }
}

void Backlog::drop(std::uint32_t qpn) {
  std::erase_if(waiting_, [qpn](const Waiting& each) { return each.completion.wc.qp_num == qpn; });
  held_count_ = static_cast<std::size_t>(std::ranges::count(waiting_, true, &Waiting::held));
}

void Backlog::reveal() {
  if (!chaos_) return;
  for (Waiting& each : waiting_) each.hidden_for_polls = 0;
}

bool Backlog::has_news(bool solicited_only) {
  follow_releases();
  return solicited_only ? solicited_news_ : any_news_;
}

void Backlog::forget_news() {
  follow_releases();
  any_news_ = solicited_news_ = false;
}

}  // namespace cqpoll::mock
