#include "transport/verbs/receive_buffers.h"

#include <algorithm>
#include <bit>

namespace cqpoll::detail {

ReceiveBuffers::ReceiveBuffers(VerbsDevice& device, LocalKeys& keys, std::size_t shared_depth)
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
  ibv_srq_init_attr wanted{.attr = {.max_wr = static_cast<std::uint32_t>(shared_depth), .max_sge = 1}};
  srq_.reset(made_by("ibv_create_srq", ibv_create_srq(device.pd(), &wanted)));
  empty_slots_.reserve(shared_depth);
  demand_ = std::min(shared_depth, std::clamp<std::size_t>(512 * 1024 / buffer_size_, 4, 64));
  repost_batch_ = std::clamp<std::size_t>(demand_ / 2, 1, kRepostBatch);
  while (slots_.size() < demand_) add_slot(device.reserve_block(buffer_size_));
  while (empty_slots_.size() >= repost_batch_ && repost()) {
  }
}

void ReceiveBuffers::add_slot(BlockRef buffer) {
  empty_slots_.push_back(static_cast<std::uint32_t>(slots_.size()));
  sges_.push_back(sge_of(*buffer));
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
  if (filled != nullptr) sges_[slot] = sge_of(*slots_[slot]);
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
  std::array<ibv_recv_wr, kRepostBatch> requests;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled below
  const std::size_t count = repost_batch_;
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t slot = empty_slots_[empty_slots_.size() - 1 - i];
    requests[i] = {std::bit_cast<std::uint64_t>(WorkId{slot, WorkId::Kind::shared_receive, 0}), &requests[i] + 1,
                   &sges_[slot], 1};
  }
  requests[count - 1].next = nullptr;
  ibv_recv_wr* refused = requests.data();
  const int error = ibv_post_srq_recv(srq_.get(), requests.data(), &refused);
  empty_slots_.resize(empty_slots_.size() - (error == 0 ? count : static_cast<std::size_t>(refused - requests.data())));
  if (error != 0 && empty_slots_.size() == slots_.size()) throw verbs_failure("ibv_post_srq_recv", error);
  return error == 0;
}

}  // namespace cqpoll::detail
