#include "transport/backends/rdma/receive_buffers.h"

#include <algorithm>

namespace cqpoll::detail {

ReceiveBuffers::ReceiveBuffers(ProtectionDomain& domain, LocalKeys& keys, std::size_t shared_depth)
    : keys_(keys),
      buffer_size_(static_cast<std::uint32_t>(domain.options().buffer_size)),
      zero_copy_from_(zero_copy_threshold(domain.options())),
      max_slots_(shared_depth) {
  spares_in_use_.reserve(LinkPoller::kMaxEvents);
  replaced_.reserve(LinkPoller::kMaxEvents);
  if (shared_depth == 0) {
    while (spares_.size() < LinkPoller::kMaxEvents) spares_.push_back(domain.reserve_block(buffer_size_));
    return;
  }
  shared_queue_ = domain.port().make_shared_receive_queue(shared_depth);
  // The data poller must not need memory in order to grow the queue.
  slots_.reserve(shared_depth);
  unposted_.resize(shared_depth);
  demand_ = std::min(shared_depth, std::clamp<std::size_t>(512 * 1024 / buffer_size_, 4, 64));
  repost_batch_ = std::clamp<std::size_t>(demand_ / 2, 1, kLargestRepost);
  while (slots_.size() < demand_) add_slot(domain.reserve_block(buffer_size_));
  post_whole_batches();
}

void ReceiveBuffers::add_slot(BlockRef buffer) {
  const auto slot = static_cast<std::uint32_t>(slots_.size());
  slots_.push_back(std::move(buffer));
  prepare(slot);
  unposted_[unposted_count_++] = slot;
}

void ReceiveBuffers::prepare(std::uint32_t slot) {
  shared_queue_->prepare(receive_into(*slots_[slot], {slot, nic::WorkId::Kind::shared_receive, 0}));
}

// Returns the block that `buffer` held. Returns null, and changes nothing, if there is no replacement.
Block* ReceiveBuffers::replace(BlockRef& buffer) {
  BlockRef fresh = keys_.allocate(buffer_size_);
  if (!fresh) return nullptr;
  replaced_.push_back(std::exchange(buffer, std::move(fresh)));
  replenish_at_ = 0;
  return replaced_.back().get();
}

Block* ReceiveBuffers::replace_in_slot(std::uint32_t slot) {
  Block* filled = replace(slots_[slot]);
  if (filled != nullptr) prepare(slot);
  // The pool may have had no blocks when the demand rose, so the queue tries again to grow.
  if (slots_.size() < std::min(demand_, max_slots_)) change_demand(0);
  return filled;
}

BlockRef ReceiveBuffers::take_own(BlockRef filled, LinkEvent& event) {
  event.data = filled->data;
  event.block = event.value >= zero_copy_from_ ? replace(filled) : nullptr;
  if (event.block != nullptr) return filled;  // which is the replacement by now
  spares_in_use_.push_back(std::move(filled));
  replenish_at_ = 0;
  BlockRef spare = std::move(spares_.back());
  spares_.pop_back();
  return spare;
}

void ReceiveBuffers::change_demand(std::ptrdiff_t packets) {
  demand_ += static_cast<std::size_t>(packets);
  while (slots_.size() < std::min(demand_, max_slots_)) {
    BlockRef buffer = keys_.allocate(buffer_size_);
    if (!buffer) return;
    add_slot(std::move(buffer));
  }
}

void ReceiveBuffers::replenish() {
  std::move(spares_in_use_.begin(), spares_in_use_.end(), std::back_inserter(spares_));
  spares_in_use_.clear();
  replaced_.clear();
  replenish_at_ = repost_batch_;
  post_whole_batches();
}

// If the device refuses a receive, the next replenish() tries again.
void ReceiveBuffers::post_whole_batches() {
  while (unposted_count_ >= repost_batch_) {
    const std::span batch(&unposted_[unposted_count_ - repost_batch_], repost_batch_);
    const std::size_t posted = shared_queue_->post(batch, post_error_);
    unposted_count_ -= posted;
    if (posted == repost_batch_) continue;
    std::shift_left(batch.begin(), batch.end(), static_cast<std::ptrdiff_t>(posted));
    if (unposted_count_ == slots_.size()) throw Error(post_error_);
    return;
  }
}

}  // namespace cqpoll::detail
