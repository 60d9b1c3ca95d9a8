#include "mock_verbs/engine/completion_queue.h"

#include <algorithm>
#include <bit>

namespace cqpoll::mock {
namespace {

using Arming = CqRecord::Arming;

bool precedes(std::uint32_t ticket, std::uint32_t other) { return static_cast<std::int32_t>(ticket - other) < 0; }

// One more cell than there is ever room for, as the entry of a writer that stalled can be overtaken.
std::uint32_t cells_for(std::uint32_t capacity) { return capacity + CqRecord::kMaxAllowance + 1; }

void name_sender(const std::byte* payload, Completion& completion) {
  Origin origin{};
  std::memcpy(&origin, payload, sizeof(origin));
  completion.is_datagram = true;
  completion.wc.src_qp = origin.qpn;
  completion.wc.slid = origin.lid;
  completion.wc.sl = origin.service_level;
  if (origin.has_grh) completion.wc.wc_flags |= IBV_WC_GRH;
}

}  // namespace

CompletionQueue::CompletionQueue(Context& context, QueueTable& queues, std::uint32_t capacity, EventQueue* channel,
                                 void* subject, std::string name)
    : context_(context),
      node_(context.node()),
      queues_(queues),
      channel_(channel),
      subject_(subject),
      watched_(node_.fabric().settings().watched),
      name_(std::move(name)),
      record_block_(node_.heap().allocate(sizeof(CqRecord))),
      record_(*node_.arena().at<CqRecord>(record_block_.offset())),
      capacity_(capacity),
      backlog_(node_.fabric().instruments(), node_.new_chaos()) {
  publish_room();
  own_lane_ = LaneWriter(node_.arena(), open_lane(node_.slot(), node_.fabric().slot(node_.slot()).life.load()));
  queues_.completion_queues().insert(this);
  node_.agent().serve(Topic::completion_queues, *this);
}

CompletionQueue::~CompletionQueue() {
  node_.agent().dismiss(Topic::completion_queues, *this);
  queues_.completion_queues().erase(this);
  context_.forget(subject_);
}

const Cell* CompletionQueue::follow_writer(OpenLane& lane) {
  for (auto ring = lane.rings_ahead.begin(); ring != lane.rings_ahead.end(); ++ring) {
    if (!lane.reader.move_to(*ring)) continue;
    lane.rings_ahead.erase(lane.rings_ahead.begin(), ring + 1);
    return lane.reader.front();
  }
  return nullptr;
}

LaneReader* CompletionQueue::earliest_lane() {
  // An entry can appear in a lane just passed, ahead of the one found. So look again, until a pass changes nothing.
  LaneReader* earliest = nullptr;
  for (;;) {
    const LaneReader* const before = earliest;
    for (OpenLane& lane : lanes_) {
      const Cell* cell = lane.reader.front();
      if (cell == nullptr && !lane.rings_ahead.empty()) [[unlikely]] {
        cell = follow_writer(lane);
      }
      if (cell == nullptr) continue;
      if (cell->ticket == next_ticket_) return &lane.reader;
      if (earliest == nullptr || precedes(cell->ticket, earliest->front()->ticket)) earliest = &lane.reader;
    }
    if (earliest == before) return earliest;
  }
}

bool CompletionQueue::take(Completion& completion) {
  while (LaneReader* lane = earliest_lane()) {
    const Cell& cell = *lane->front();
    __builtin_prefetch(&cell.payload.back());
    if (!precedes(cell.ticket, next_ticket_)) next_ticket_ = cell.ticket + 1;
    const bool counts = resolve(cell, lane->payload_of(cell), completion);
    lane->pop();
    if (counts) return true;
    publish_room();
  }
  return false;
}

// Returns false for an entry that an evicted peer wrote too late: its receive has been flushed already.
bool CompletionQueue::resolve(const Cell& cell, const std::byte* payload, Completion& completion) {
  const Entry& entry = cell.entry;
  const QpEntry* queue_pair = queues_.find_queue_pair(entry.qpn);
  if (queue_pair == nullptr) return false;

  ibv_wc& wc = completion.wc;
  wc.status = static_cast<ibv_wc_status>(entry.status);
  wc.opcode = static_cast<ibv_wc_opcode>(entry.opcode);
  wc.byte_len = entry.length;
  wc.qp_num = entry.qpn;
  wc.imm_data = entry.immediate;
  wc.wc_flags = (entry.flags & Entry::with_immediate) != 0 ? IBV_WC_WITH_IMM : 0;
  completion.is_datagram = false;
  if ((entry.flags & (Entry::datagram | Entry::invalidates)) != 0) [[unlikely]] {
    if ((entry.flags & Entry::datagram) != 0) name_sender(payload, completion);
    if ((entry.flags & Entry::invalidates) != 0) wc.wc_flags |= IBV_WC_WITH_INV;
  }
  completion.is_receive = entry.is_receive();
  completion.is_solicited = (entry.flags & Entry::solicited) != 0;
  completion.retires_sends = !entry.is_receive() && (entry.flags & Entry::marker) == 0;
  completion.sends_retired = entry.tag;
  if (entry.is_receive()) return queue_pair->receives.finish(entry, payload, wc);
  std::memcpy(&wc.wr_id, payload, sizeof(wc.wr_id));
  return true;
}

void CompletionQueue::retire(const Completion& completion) {
  const ibv_wc& wc = completion.wc;
  queues_.find_queue_pair(wc.qp_num)->send_slots.retire(wc.qp_num, completion.sends_retired,
                                                        wc.status == IBV_WC_SUCCESS);
}

void CompletionQueue::publish_room() {
  const std::uint32_t limit = next_ticket_ + capacity_ + allowance_ - backlog_.size();
  // Release: the cells have been read before a writer may reuse them.
  record_.ticket_limit.store(limit, std::memory_order_release);
}

void CompletionQueue::settle_locked() {
  Completion completion;
  while (take(completion)) backlog_.push(completion);
}

void CompletionQueue::settle() {
  const std::lock_guard lock(lock_);
  settle_locked();
}

void CompletionQueue::reveal() {
  const std::lock_guard lock(lock_);
  settle_locked();
  backlog_.reveal();
}

void CompletionQueue::disown(std::uint32_t qpn) {
  const std::lock_guard lock(lock_);
  backlog_.disown(qpn);
}

void CompletionQueue::drop(std::uint32_t qpn) {
  const std::lock_guard lock(lock_);
  settle_locked();
  backlog_.drop(qpn);
  publish_room();
}

bool CompletionQueue::is_empty() {
  const std::lock_guard lock(lock_);
  settle_locked();
  return backlog_.empty();
}

void CompletionQueue::allow_for_lost_ticket() {
  const std::lock_guard lock(lock_);
  allowance_ = std::min(allowance_ + 2, CqRecord::kMaxAllowance);  // that ticket, and the flush of the same receive
  publish_room();
}

void CompletionQueue::write(const Entry& entry, const Gather& payload) {
  if (own_lane_.write(entry, payload) == LaneWriter::Result::tell_owner) deliver_event();
}

void CompletionQueue::arm(bool solicited_only) {
  deliver_event();  // of the arming before this one
  const std::lock_guard lock(lock_);
  if (watched_ && record_.arming.load() == Arming::idle) {
    settle_locked();
    backlog_.forget_news();
  }
  Arming seen = record_.arming.load();
  while (seen == Arming::idle || (seen == Arming::solicited && !solicited_only)) {
    if (!record_.arming.compare_exchange_weak(seen, solicited_only ? Arming::solicited : Arming::any)) continue;
    armed_for_solicited_only_ = solicited_only;
    break;
  }
  if (!watched_) return;
  settle_locked();  // again: what came just before the arming raises no event, so it must not stay hidden
  backlog_.reveal();
}

// Disarms the queue and returns true if its event is due.
bool CompletionQueue::take_event() {
  Arming seen = Arming::fired;
  if (!watched_) return record_.arming.compare_exchange_strong(seen, Arming::idle);

  // What a writer fired for may be held back, and what is released has no writer. So the backlog decides.
  const std::lock_guard lock(lock_);
  record_.arming.compare_exchange_strong(seen, armed_for_solicited_only_ ? Arming::solicited : Arming::any);
  if (seen == Arming::idle) return false;
  settle_locked();
  if (!backlog_.has_news(armed_for_solicited_only_)) return false;
  record_.arming.store(Arming::idle);
  backlog_.reveal();
  return true;
}

void CompletionQueue::deliver_event() {
  if (take_event() && channel_ != nullptr) context_.deliver(*channel_, {subject_});
  if (record_.overrun.load() && !overrun_reported_.load()) node_.agent().wake_at(*this, Clock::now());
}

void CompletionQueue::attend() {
  deliver_event();
  if (!record_.overrun.load()) return;
  const bool was_reported = overrun_reported_.exchange(true);
  if (was_reported) return;
  node_.fabric().instruments().report_misuse(
      name_of(Verb::create_cq, context_.dialect()) + " made " + name_ + " too small: more than its " +
      std::to_string(capacity_) +
      " completions waited at once, which overruns it; make room for every request that can complete or flush");
  context_.raise(IBV_EVENT_CQ_ERR, subject_);
  queues_.for_each_queue_pair([this](const QpEntry& entry) {
    if (&entry.send_completions == this || &entry.receive_completions == this) entry.control.break_down();
  });
}

void CompletionQueue::mourn() {
  {
    const std::lock_guard lock(lock_);
    for (OpenLane& lane : lanes_) {
      const bool is_dead = node_.fabric().slot(lane.slot).life.load() != lane.life;
      if (is_dead && (lane.reader.front() != nullptr || follow_writer(lane) != nullptr)) record_.fire(false);
    }
  }
  attend();
}

std::vector<CompletionQueue::OpenLane>::iterator CompletionQueue::find_lane(Offset lane) {
  return std::find_if(lanes_.begin(), lanes_.end(), [=](const OpenLane& open) { return open.record.offset() == lane; });
}

CellRing CompletionQueue::add_ring(OpenLane& lane, std::uint32_t cell_count) {
  const Offset cells = lane.blocks.emplace_back(node_.heap().allocate(cell_count * sizeof(Cell))).offset();
  const CellRing ring{static_cast<std::uint32_t>(cells), cell_count};
  node_.arena().at<LaneRecord>(lane.record.offset())->newest_ring.store(ring);
  return ring;
}

void CompletionQueue::resize(std::uint32_t capacity) {
  const std::lock_guard lock(lock_);
  settle_locked();
  if (backlog_.size() > capacity) refuse(EINVAL, "more completions wait in it than the new size holds");
  for (OpenLane& lane : lanes_) {
    const std::uint32_t has = lane.rings_ahead.empty() ? lane.reader.cell_count() : lane.rings_ahead.back().count;
    if (has < cells_for(capacity)) lane.rings_ahead.push_back(add_ring(lane, std::bit_ceil(cells_for(capacity))));
  }
  capacity_ = capacity;
  publish_room();
}

Offset CompletionQueue::open_lane(std::uint32_t slot, std::uint32_t life) {
  const std::lock_guard lock(lock_);
  for (OpenLane& lane : lanes_) {
    if (lane.slot != slot || lane.life != life) continue;
    ++lane.users;
    return lane.record.offset();
  }

  // Larger than a core's own cache where it can be: writing is slowest to lines that the reader still has.
  const std::uint32_t spill_bytes = std::bit_ceil(std::clamp(capacity_ * 2048, 64U << 10, 4U << 20));
  OpenLane lane{.slot = slot, .life = life, .users = 1, .record = node_.heap().allocate(sizeof(LaneRecord))};
  const Offset offset = lane.record.offset();
  const Offset spill = lane.blocks.emplace_back(node_.heap().allocate(spill_bytes)).offset();
  auto& record = *node_.arena().at<LaneRecord>(offset);
  record.shape = {record_block_.offset(), spill, spill_bytes};
  record.ring = add_ring(lane, cells_for(capacity_));
  lane.reader = LaneReader(node_.arena(), offset);
  lane.reader.move_to(record.ring);
  lanes_.push_back(std::move(lane));
  return offset;
}

void CompletionQueue::close_lane(Offset lane) {
  const std::lock_guard lock(lock_);
  settle_locked();
  const auto open = find_lane(lane);
  --open->users;
  if (open->users == 0) lanes_.erase(open);
}

void CompletionQueue::abandon_lane(Offset lane) {
  const std::lock_guard lock(lock_);
  const auto open = find_lane(lane);
  record_block_.abandon();
  open->record.abandon();
  for (Heap::Block& block : open->blocks) block.abandon();
}

}  // namespace cqpoll::mock
