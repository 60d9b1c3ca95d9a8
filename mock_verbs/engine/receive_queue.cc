#include "mock_verbs/engine/receive_queue.h"

#include <bit>

namespace cqpoll::mock {

ReceiveQueue::ReceiveQueue(Context& context, Registry& registry, std::uint32_t pd, std::uint32_t max_wr,
                           std::uint32_t max_sge, void* subject)
    : context_(context),
      registry_(registry),
      regions_(context.node().arena().regions),
      subject_(subject),
      posted_(max_wr) {
  NodeCore& node = context.node();
  const ReceiveRing::Shape shape{std::bit_ceil(std::max(max_wr, 8U)), max_wr, max_sge, pd};
  block_ = node.heap().allocate(ReceiveRing::bytes_for(shape));
  auto* header = node.mapping().at<ReceiveRing::Header>(block_.offset());
  header->shape = shape;
  ring_ = ReceiveRing(header);
  registry_.insert(this);
  if (SendAudit* audit = node.send_audit()) audit->add(ring_);
  if (subject_ != nullptr) node.agent().subscribe(Topic::shared_receive_queues, *this);
}

ReceiveQueue::~ReceiveQueue() {
  context_.node().agent().unsubscribe(Topic::shared_receive_queues, *this);
  registry_.erase(this);
  if (SendAudit* audit = context_.node().send_audit()) audit->remove(ring_);
  if (subject_ != nullptr) context_.forget(subject_);
}

int ReceiveQueue::post(ibv_recv_wr* request, ibv_recv_wr** bad_wr) {
  const std::lock_guard lock(post_lock_);
  for (; request != nullptr; request = request->next) {
    if (const int error = post_one(*request); error != 0) [[unlikely]] {
      *bad_wr = request;
      return error;
    }
  }
  return 0;
}

int ReceiveQueue::post_one(const ibv_recv_wr& request) {
  const auto sge_count = static_cast<std::uint32_t>(request.num_sge);
  if (sge_count > max_sge()) return EINVAL;
  // Receives usually finish in order, so the next slot is usually free.
  std::uint32_t index = 0;
  for (std::uint32_t tried = 0;; ++tried) {
    if (tried == max_wr()) return ENOMEM;
    index = next_index_;
    next_index_ = index + 1 < max_wr() ? index + 1 : 0;
    if (posted_[index].tag.load() == 0) break;
  }

  const std::uint32_t tag = static_cast<std::uint32_t>(next_position_) | 1U << 31;
  Posted& posted = posted_[index];
  posted.wr_id = request.wr_id;
  posted.key = sge_count != 0 ? request.sg_list[0].lkey : 0;
  posted.iova = sge_count != 0 ? request.sg_list[0].addr : 0;
  // Release order: finish() reads the other fields after it has read the tag.
  posted.tag.store(tag, std::memory_order_release);
  ReceiveSlot& slot = ring_.slot(index);
  slot.tag = tag;
  slot.sge_count = sge_count;
  for (std::uint32_t i = 0; i < sge_count; ++i) slot.sges()[i] = request.sg_list[i];
  ring_.publish(next_position_++, index);
  return 0;
}

bool ReceiveQueue::finish(const Cqe& entry, const std::byte* payload, ibv_wc& wc) {
  if (entry.slot >= max_wr()) return false;
  Posted& posted = posted_[entry.slot];
  if (entry.tag == 0 || posted.tag.load() != entry.tag) return false;
  wc.wr_id = posted.wr_id;
  if ((entry.flags & Cqe::staged) != 0 && entry.length != 0) {
    const RegionRecord& region = regions_.place_of(posted.key);
    if (region.placing_key.load() == posted.key) {
      std::memcpy(region.translate(posted.iova), payload, entry.length);
    } else {
      wc.status = IBV_WC_LOC_PROT_ERR;  // The region was deregistered while the sender was stopped.
    }
  }
  // Release order: the fields above must have been read before a post may overwrite them.
  posted.tag.store(0, std::memory_order_release);
  return entry.status != IBV_WC_WR_FLUSH_ERR || subject_ == nullptr ||
         !context_.spec().quirks.hides_flushed_shared_receives;
}

std::optional<std::uint64_t> ReceiveQueue::find_user_of(std::uint32_t key) {
  const std::lock_guard lock(post_lock_);
  for (std::uint32_t index = 0; index < max_wr() && !context_.is_removed(); ++index) {
    if (posted_[index].tag.load() == 0) continue;
    ReceiveSlot& slot = ring_.slot(index);
    for (const ibv_sge& sge : std::span(slot.sges(), slot.sge_count)) {
      if (sge.lkey == key && sge.length != 0) return posted_[index].wr_id;
    }
  }
  return std::nullopt;
}

Cqe ReceiveQueue::flush_entry(std::uint32_t qpn, std::uint32_t index) const {
  return {.qpn = qpn,
          .slot = index,
          .tag = posted_[index].tag.load(),
          .status = IBV_WC_WR_FLUSH_ERR,
          .opcode = IBV_WC_RECV};
}

std::optional<Cqe> ReceiveQueue::flush_next(std::uint32_t qpn) {
  const std::uint32_t index = ring_.claim(qpn, [](std::uint32_t) { return true; });
  if (index == ReceiveRing::kNone) return std::nullopt;
  return flush_entry(qpn, index);
}

std::optional<Cqe> ReceiveQueue::fill_next(std::uint32_t qpn, std::span<const std::byte> bytes) {
  std::optional<Cqe> entry = flush_next(qpn);
  if (!entry) return entry;
  if (ring_.check_limit()) context_.node().agent().wake_at(*this, Clock::now());
  entry->length = static_cast<std::uint32_t>(bytes.size());
  ReceiveSlot& slot = ring_.slot(entry->slot);
  for (const ibv_sge& sge : std::span(slot.sges(), slot.sge_count)) {
    const std::size_t length = std::min<std::size_t>(bytes.size(), sge.length);
    if (length == 0) continue;
    const RegionRecord* region = regions_.find(sge.lkey, sge.addr, length);
    if (region == nullptr || !region->allows(ring_.shape().pd, IBV_ACCESS_LOCAL_WRITE)) {
      entry->status = IBV_WC_LOC_PROT_ERR;
      return entry;
    }
    std::memcpy(region->translate(sge.addr), bytes.data(), length);
    bytes = bytes.subspan(length);
  }
  entry->status = bytes.empty() ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
  return entry;
}

// The peer may have been just about to claim the slot. Claiming the slot here makes the peer's attempt fail. The peer
// may also have written its completion already. In that case the flush entry comes second, and finish() drops it.
std::optional<Cqe> ReceiveQueue::flush_claimed(std::uint32_t qpn, std::uint32_t index) {
  const std::lock_guard lock(post_lock_);
  std::atomic<std::uint64_t>& state = ring_.slot(index).state;
  std::uint64_t seen = state.load();
  if (ReceiveSlot::is_posted(seen)) state.compare_exchange_strong(seen, ReceiveSlot::claimed_by(qpn));
  const Cqe entry = flush_entry(qpn, index);
  if (state.load() != ReceiveSlot::claimed_by(qpn) || entry.tag == 0) return std::nullopt;
  return entry;
}

void ReceiveQueue::service() {
  if (ring_.header().limit_reached.exchange(false)) context_.raise(IBV_EVENT_SRQ_LIMIT_REACHED, subject_);
}

}  // namespace cqpoll::mock
