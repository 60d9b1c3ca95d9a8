#include "mock_verbs/engine/completion_queue.h"

#include <algorithm>
#include <bit>

namespace cqpoll::mock {
namespace {

using Arming = CqRecord::Arming;

bool precedes(std::uint32_t ticket, std::uint32_t other) { return static_cast<std::int32_t>(ticket - other) < 0; }

// A ring has one cell more than the queue ever admits, because other entries can overtake the entry of a stalled
// writer.
std::uint32_t cells_for(std::uint32_t capacity) { return capacity + CqRecord::kMaxAllowance + 1; }

void fill_datagram_source(const std::byte* payload, Completion& completion) {
  DatagramSource source{};
  std::memcpy(&source, payload, sizeof(source));
  completion.is_datagram = true;
  completion.wc.src_qp = source.qpn;
  completion.wc.slid = source.lid;
  completion.wc.sl = source.service_level;
  if (source.has_grh) completion.wc.wc_flags |= IBV_WC_GRH;
}

}  // namespace

CompletionQueue::CompletionQueue(Context& context, QueueTable& queues, std::uint32_t capacity, EventQueue* channel,
                                 void* subject, std::string name)
    : context_(context),
      node_(context.node()),
      queues_(queues),
      channel_(channel),
      subject_(subject),
      instrumented_(node_.fabric().settings().instrumented),
      counter_stripe_(node_.fabric().port_counters().next_stripe()),
      name_(std::move(name)),
      record_block_(node_.heap().allocate(sizeof(CqRecord))),
      record_(*node_.mapping().at<CqRecord>(record_block_.offset())),
      capacity_(capacity),
      pending_(node_.fabric().launch_state(), node_.new_chaos()) {
  publish_ticket_limit();
  own_sub_cq_ =
      SubCqWriter(node_.mapping(), open_sub_cq(node_.slot(), node_.fabric().slot(node_.slot()).incarnation.load()));
  queues_.completion_queues().insert(this);
  node_.agent().subscribe(Topic::completion_queues, *this);
}

CompletionQueue::~CompletionQueue() {
  node_.agent().unsubscribe(Topic::completion_queues, *this);
  queues_.completion_queues().erase(this);
  context_.forget(subject_);
}

const Cell* CompletionQueue::follow_writer(OpenSubCq& sub_cq) {
  for (auto ring = sub_cq.rings_ahead.begin(); ring != sub_cq.rings_ahead.end(); ++ring) {
    if (!sub_cq.reader.move_to(*ring)) continue;
    sub_cq.rings_ahead.erase(sub_cq.rings_ahead.begin(), ring + 1);
    return sub_cq.reader.front();
  }
  return nullptr;
}

SubCqReader* CompletionQueue::earliest_sub_cq() {
  // An entry can appear in a sub-CQ that the scan has just passed, with an earlier ticket than the entry that the scan
  // found. So scan again, until a pass changes nothing.
  SubCqReader* earliest = nullptr;
  for (;;) {
    const SubCqReader* const before = earliest;
    for (OpenSubCq& sub_cq : sub_cqs_) {
      const Cell* cell = sub_cq.reader.front();
      if (cell == nullptr && !sub_cq.rings_ahead.empty()) [[unlikely]] {
        cell = follow_writer(sub_cq);
      }
      if (cell == nullptr) continue;
      if (cell->ticket == next_ticket_) return &sub_cq.reader;
      if (earliest == nullptr || precedes(cell->ticket, earliest->front()->ticket)) earliest = &sub_cq.reader;
    }
    if (earliest == before) return earliest;
  }
}

bool CompletionQueue::take(Completion& completion) {
  while (SubCqReader* sub_cq = earliest_sub_cq()) {
    const Cell& cell = *sub_cq->front();
    __builtin_prefetch(&cell.payload.back());
    if (!precedes(cell.ticket, next_ticket_)) next_ticket_ = cell.ticket + 1;
    const bool counts = resolve(cell, sub_cq->payload_of(cell), completion);
    sub_cq->pop();
    if (counts) return true;
    publish_ticket_limit();
  }
  return false;
}

// Turns an entry into a completion. Returns false for an entry that an evicted peer wrote too late, when its receive
// had already been flushed or its queue pair destroyed.
bool CompletionQueue::resolve(const Cell& cell, const std::byte* payload, Completion& completion) {
  const Cqe& entry = cell.entry;
  const QpEntry* queue_pair = queues_.find_queue_pair(entry.qpn);
  if (queue_pair == nullptr) return false;

  ibv_wc& wc = completion.wc;
  wc.status = static_cast<ibv_wc_status>(entry.status);
  wc.opcode = static_cast<ibv_wc_opcode>(entry.opcode);
  wc.byte_len = entry.length;
  wc.qp_num = entry.qpn;
  wc.imm_data = entry.immediate;
  wc.wc_flags = (entry.flags & Cqe::with_immediate) != 0 ? IBV_WC_WITH_IMM : 0;
  completion.is_datagram = false;
  if ((entry.flags & (Cqe::datagram | Cqe::invalidates)) != 0) [[unlikely]] {
    if ((entry.flags & Cqe::datagram) != 0) fill_datagram_source(payload, completion);
    if ((entry.flags & Cqe::invalidates) != 0) wc.wc_flags |= IBV_WC_WITH_INV;
  }
  completion.is_receive = entry.is_receive();
  completion.is_solicited = (entry.flags & Cqe::solicited) != 0;
  completion.retires_sends = !entry.is_receive() && (entry.flags & Cqe::marker) == 0;
  completion.sends_retired = entry.tag;
  if (entry.is_receive()) return queue_pair->receives.finish(entry, payload, wc);
  std::memcpy(&wc.wr_id, payload, sizeof(wc.wr_id));
  return true;
}

void CompletionQueue::retire(const Completion& completion) {
  const ibv_wc& wc = completion.wc;
  if (SendAudit* audit = node_.send_audit())
    audit->on_retire(wc.qp_num, completion.sends_retired, wc.status == IBV_WC_SUCCESS);
  queues_.find_queue_pair(wc.qp_num)->send_slots.retire(completion.sends_retired);
}

void CompletionQueue::publish_ticket_limit() {
  const std::uint32_t limit = next_ticket_ + capacity_ + allowance_ - pending_.size();
  // Release order: the reader must have finished with the cells before a writer may reuse them.
  record_.ticket_limit.store(limit, std::memory_order_release);
}

void CompletionQueue::drain_sub_cqs_locked() {
  Completion completion;
  while (take(completion)) pending_.push(completion);
}

void CompletionQueue::drain_sub_cqs() {
  const std::lock_guard lock(lock_);
  drain_sub_cqs_locked();
}

void CompletionQueue::reveal() {
  const std::lock_guard lock(lock_);
  drain_sub_cqs_locked();
  pending_.reveal();
}

void CompletionQueue::detach_from_send_queue(std::uint32_t qpn) {
  const std::lock_guard lock(lock_);
  pending_.detach_from_send_queue(qpn);
}

void CompletionQueue::drop(std::uint32_t qpn) {
  const std::lock_guard lock(lock_);
  drain_sub_cqs_locked();
  pending_.drop(qpn);
  publish_ticket_limit();
}

bool CompletionQueue::is_empty() {
  const std::lock_guard lock(lock_);
  drain_sub_cqs_locked();
  return pending_.empty();
}

void CompletionQueue::allow_for_lost_ticket() {
  const std::lock_guard lock(lock_);
  // One place is for the lost ticket, and the other for the flush of the same receive.
  allowance_ = std::min(allowance_ + 2, CqRecord::kMaxAllowance);
  publish_ticket_limit();
}

void CompletionQueue::write(const Cqe& entry, const SgList& payload) {
  if (own_sub_cq_.write(entry, payload) == SubCqWriter::Result::notify_owner) deliver_event();
}

void CompletionQueue::arm(bool solicited_only) {
  deliver_event();  // An event may still be due from the previous arming.
  const std::lock_guard lock(lock_);
  if (instrumented_ && record_.arming.load() == Arming::idle) {
    drain_sub_cqs_locked();
    pending_.clear_new_completions();
  }
  Arming seen = record_.arming.load();
  while (seen == Arming::idle || (seen == Arming::solicited && !solicited_only)) {
    if (!record_.arming.compare_exchange_weak(seen, solicited_only ? Arming::solicited : Arming::any)) continue;
    armed_for_solicited_only_ = solicited_only;
    break;
  }
  if (!instrumented_) return;
  // Drain again. A completion that arrived just before the arming raises no event, so chaos must not keep it hidden.
  drain_sub_cqs_locked();
  pending_.reveal();
}

// If the completion event is due, disarms the queue and returns true.
bool CompletionQueue::take_event() {
  Arming seen = Arming::fired;
  if (!instrumented_) return record_.arming.compare_exchange_strong(seen, Arming::idle);

  // A test may be holding back the completion that a writer fired the event for, and no writer fires for a completion
  // that a test releases. So the pending completions decide whether the event is due.
  const std::lock_guard lock(lock_);
  record_.arming.compare_exchange_strong(seen, armed_for_solicited_only_ ? Arming::solicited : Arming::any);
  if (seen == Arming::idle) return false;
  drain_sub_cqs_locked();
  if (!pending_.has_new_completions(armed_for_solicited_only_)) return false;
  record_.arming.store(Arming::idle);
  pending_.reveal();
  return true;
}

void CompletionQueue::deliver_event() {
  if (take_event() && channel_ != nullptr) context_.deliver(*channel_, {subject_});
  if (record_.overrun.load() && !overrun_reported_.load()) node_.agent().wake_at(*this, Clock::now());
}

void CompletionQueue::service() {
  deliver_event();
  if (!record_.overrun.load()) return;
  const bool was_reported = overrun_reported_.exchange(true);
  if (was_reported) return;
  node_.fabric().launch_state().report_misuse(
      name_of(Verb::create_cq, context_.api()) + " made " + name_ + " too small: more than its " +
      std::to_string(capacity_) +
      " completions waited at once, which overruns it; make room for every request that can complete or flush");
  context_.raise(IBV_EVENT_CQ_ERR, subject_);
  queues_.for_each_queue_pair([this](const QpEntry& entry) {
    if (&entry.send_completions == this || &entry.receive_completions == this) entry.control.on_cq_overrun();
  });
}

void CompletionQueue::on_peer_death() {
  {
    const std::lock_guard lock(lock_);
    for (OpenSubCq& sub_cq : sub_cqs_) {
      const bool is_dead = node_.fabric().slot(sub_cq.slot).incarnation.load() != sub_cq.incarnation;
      if (is_dead && (sub_cq.reader.front() != nullptr || follow_writer(sub_cq) != nullptr)) record_.fire(false);
    }
  }
  service();
}

std::vector<CompletionQueue::OpenSubCq>::iterator CompletionQueue::find_sub_cq(Offset sub_cq) {
  return std::find_if(sub_cqs_.begin(), sub_cqs_.end(),
                      [=](const OpenSubCq& open) { return open.record.offset() == sub_cq; });
}

CellRing CompletionQueue::add_ring(OpenSubCq& sub_cq, std::uint32_t cell_count) {
  const Offset cells = sub_cq.blocks.emplace_back(node_.heap().allocate(cell_count * sizeof(Cell))).offset();
  const CellRing ring{static_cast<std::uint32_t>(cells / sizeof(Cell)), cell_count};
  node_.mapping().at<SubCqRecord>(sub_cq.record.offset())->newest_ring.store(ring);
  return ring;
}

void CompletionQueue::resize(std::uint32_t capacity) {
  const std::lock_guard lock(lock_);
  drain_sub_cqs_locked();
  if (pending_.size() > capacity) refuse(EINVAL, "more completions wait in it than the new size holds");
  for (OpenSubCq& sub_cq : sub_cqs_) {
    const std::uint32_t has = sub_cq.rings_ahead.empty() ? sub_cq.reader.cell_count() : sub_cq.rings_ahead.back().count;
    if (has < cells_for(capacity)) sub_cq.rings_ahead.push_back(add_ring(sub_cq, std::bit_ceil(cells_for(capacity))));
  }
  capacity_ = capacity;
  publish_ticket_limit();
}

Offset CompletionQueue::open_sub_cq(std::uint32_t slot, std::uint32_t incarnation) {
  const std::lock_guard lock(lock_);
  for (OpenSubCq& sub_cq : sub_cqs_) {
    if (sub_cq.slot != slot || sub_cq.incarnation != incarnation) continue;
    ++sub_cq.users;
    return sub_cq.record.offset();
  }

  // Make the spill ring larger than a core's private cache where possible. Writes are slowest to the cache lines that
  // the reader still holds.
  const std::uint32_t spill_bytes =
      std::bit_ceil(std::clamp(capacity_, 32U, node_.heap().is_crowded() ? 32U : 2048U) * 2048);
  OpenSubCq sub_cq{
      .slot = slot, .incarnation = incarnation, .users = 1, .record = node_.heap().allocate(sizeof(SubCqRecord))};
  const Offset offset = sub_cq.record.offset();
  const Offset spill = sub_cq.blocks.emplace_back(node_.heap().allocate(spill_bytes)).offset();
  auto& record = *node_.mapping().at<SubCqRecord>(offset);
  record.shape = {record_block_.offset(), spill, spill_bytes};
  record.ring = add_ring(sub_cq, cells_for(capacity_));
  sub_cq.reader = SubCqReader(node_.mapping(), offset);
  sub_cq.reader.move_to(record.ring);
  sub_cqs_.push_back(std::move(sub_cq));
  return offset;
}

void CompletionQueue::close_sub_cq(Offset sub_cq) {
  const std::lock_guard lock(lock_);
  drain_sub_cqs_locked();
  const auto open = find_sub_cq(sub_cq);
  --open->users;
  if (open->users == 0) sub_cqs_.erase(open);
}

void CompletionQueue::abandon_sub_cq(Offset sub_cq) {
  const std::lock_guard lock(lock_);
  const auto open = find_sub_cq(sub_cq);
  record_block_.abandon();
  open->record.abandon();
  for (Heap::Block& block : open->blocks) block.abandon();
}

}  // namespace cqpoll::mock
