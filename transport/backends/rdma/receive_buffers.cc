#include "transport/backends/rdma/receive_buffers.h"

#include <algorithm>

namespace cqpoll::detail {

ReceiveBuffers::ReceiveBuffers(Device& device, LocalKeys& keys, nic::CompletionQueue& completions,
                               std::size_t shared_depth)
    : keys_(keys),
      buffer_size_(static_cast<std::uint32_t>(device.options().buffer_size)),
      keep_from_(device.options().recv_zerocopy ? std::max<std::size_t>(device.options().zerocopy_min_size, 1)
                                                : SIZE_MAX),
      most_slots_(shared_depth) {
  lent_.reserve(Queue::kMaxEvents);
  given_.reserve(Queue::kMaxEvents);
  if (shared_depth == 0) {
    while (spares_.size() < Queue::kMaxEvents) spares_.push_back(device.reserve_block(buffer_size_));
    return;
  }
  shared_queue_ = device.port().make_receive_queue(completions, shared_depth);
  to_post_.reserve(shared_depth);
  demand_ = std::min(shared_depth, std::clamp<std::size_t>(512 * 1024 / buffer_size_, 4, 64));
  repost_batch_ = std::clamp<std::size_t>(demand_ / 2, 1, kRepostBatch);
  while (slots_.size() < demand_) add_slot(device.reserve_block(buffer_size_));
  while (to_post_.size() >= repost_batch_ && repost()) {
  }
}

void ReceiveBuffers::add_slot(BlockRef buffer) {
  const nic::WorkId id{static_cast<std::uint32_t>(slots_.size()), nic::WorkId::Kind::shared_receive, 0};
  to_post_.push_back(receives_.emplace_back(receive_into(*buffer, id)));
  slots_.push_back(std::move(buffer));
}

// Returns the block that was there; or null, having changed nothing.
Block* ReceiveBuffers::replace(BlockRef& buffer) {
  BlockRef fresh = keys_.allocate(buffer_size_);
  if (!fresh) return nullptr;
  return given_.emplace_back(std::exchange(buffer, std::move(fresh))).get();
}

Block* ReceiveBuffers::replace_in_slot(std::uint32_t slot) {
  Block* filled = replace(slots_[slot]);
  if (filled != nullptr) receives_[slot] = receive_into(*slots_[slot], receives_[slot].id);
  if (slots_.size() < std::min(demand_, most_slots_)) change_demand(0);  // the pool may have had nothing before
  return filled;
}

BlockRef ReceiveBuffers::take_own(BlockRef filled, LinkEvent& event) {
  event.data = filled->data;
  event.keepable = event.value >= keep_from_ ? replace(filled) : nullptr;
  if (event.keepable != nullptr) return filled;
  lent_.push_back(std::move(filled));
  BlockRef spare = std::move(spares_.back());
  spares_.pop_back();
  return spare;
}

void ReceiveBuffers::change_demand(std::ptrdiff_t packets) {
  demand_ += static_cast<std::size_t>(packets);
  while (slots_.size() < std::min(demand_, most_slots_)) {
    BlockRef buffer = keys_.allocate(buffer_size_);
    if (!buffer) return;
    add_slot(std::move(buffer));
  }
}

void ReceiveBuffers::take_back() {
  std::move(lent_.begin(), lent_.end(), std::back_inserter(spares_));
  lent_.clear();
  given_.clear();
}

// Returns false if the device refused, which the next turn tries again.
bool ReceiveBuffers::repost() {
  const auto batch = to_post_.end() - static_cast<std::ptrdiff_t>(repost_batch_);
  const std::size_t taken = shared_queue_->post({batch, to_post_.end()}, refusal_);
  to_post_.erase(batch, batch + static_cast<std::ptrdiff_t>(taken));
  if (taken != repost_batch_ && to_post_.size() == slots_.size()) throw Error(refusal_);
  return taken == repost_batch_;
}

}  // namespace cqpoll::detail
