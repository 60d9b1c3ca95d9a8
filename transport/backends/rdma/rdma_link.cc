#include "transport/backends/rdma/rdma_link.h"

#include <algorithm>

namespace cqpoll::detail {
namespace {

using nic::AsyncEvent;
using nic::WorkId;

std::atomic<std::uintptr_t> links_made{0};

}  // namespace

RdmaLink::RdmaLink(std::shared_ptr<RdmaQueue> queue)
    : queue_(std::move(queue)), room_(&queue_->reserve_room(), {queue_.get()}), identity_(++links_made) {
  Device& device = queue_->device();
  const TransportOptions& options = device.options();
  while (has_own_receives() && first_buffers_.size() < kFirstWindow + kSparePackets) {
    first_buffers_.push_back(device.reserve_block(options.buffer_size));
  }
  const std::size_t segments = options.max_sge != 0 ? std::min(options.max_sge, Packet::kMaxSges) : Packet::kMaxSges;
  pair_ = device.port().make_queue_pair({*cq(), queue_->buffers().shared_queue(), queue_->depths().own_receive,
                                         queue_->depths().send, static_cast<std::uint32_t>(segments), identity_,
                                         options.peer_timeout});
}

RdmaLink::~RdmaLink() {
  if (!errand_) return;
  const std::lock_guard lock(errand_->mutex);
  errand_->link = nullptr;
}

void RdmaLink::connect(std::string_view peer_address, std::uint32_t peer_buffer_size) {
  limits_ = pair_->connect(peer_address);
  limits_.packet_bytes =
      std::min({limits_.packet_bytes, peer_buffer_size, static_cast<std::uint32_t>(queue_->scratch_size())});
}

void RdmaLink::attach(Endpoint& owner) {
  owner_ = &owner;
  queue_->attach(*this);
  for (BlockRef& buffer : std::exchange(first_buffers_, {})) post_receive(std::move(buffer));
}

void RdmaLink::detach() noexcept {
  if (!has_own_receives()) queue_->buffers().change_demand(-static_cast<std::ptrdiff_t>(std::exchange(widened_by_, 0)));
  queue_->detach(*this);
}

std::uint32_t RdmaLink::widen_window(std::uint32_t packets) noexcept try {
  if (!has_own_receives()) {
    widened_by_ += packets;
    queue_->buffers().change_demand(packets);
    return packets;
  }
  std::uint32_t added = 0;
  for (; added < packets && kFirstWindow + kSparePackets + widened_by_ < queue_->depths().own_receive;
       ++added, ++widened_by_) {
    BlockRef buffer = queue_->keys().allocate(queue_->buffers().buffer_size());
    if (!buffer || !post_receive(std::move(buffer))) break;
  }
  return added;
} catch (const std::bad_alloc&) {
  return 0;
}

bool RdmaLink::post_receive(BlockRef buffer) {
  if (is_shut_down_) return false;
  const bool posted =
      pair_->post_receive(queue_->buffers().receive_into(*buffer, {0, WorkId::Kind::own_receive, serial()}));
  posted ? posted_.push(std::move(buffer)) : fail(pair_->post_error());
  return posted;
}

void RdmaLink::on_own_receive(LinkEvent& event) {
  BlockRef filled = std::move(posted_.front());
  posted_.pop();
  post_receive(queue_->buffers().take_own(std::move(filled), event));
  if (is_drained()) queue_->report(LinkEvent::Kind::drained, owner_);
}

bool RdmaLink::translate(const nic::Completion& completion, LinkEvent& event) {
  using Kind = WorkId::Kind;
  const Kind kind = completion.id.kind;
  if (kind != Kind::shared_receive && kind != Kind::device_marker && completion.id.link != serial()) return false;

  if (kind == Kind::marker || kind == Kind::device_marker) {
    const DrainState flush = pair_->on_marker();
    if (is_shut_down_) flush_ = std::max(flush_, flush);
    event.kind = !is_shut_down_ ? LinkEvent::Kind::failed
                 : is_drained() ? LinkEvent::Kind::drained
                                : LinkEvent::Kind::flushed;
  } else if (completion.status != 0) {
    note_failure(queue_->device().port().failure_of(completion.status));
    if (kind == Kind::own_receive) posted_.pop();
    event.kind = kind == Kind::own_receive && is_drained() ? LinkEvent::Kind::drained : LinkEvent::Kind::failed;
  } else if (kind == Kind::send) {
    event.kind = LinkEvent::Kind::sent;
    event.value = completion.id.value;
  } else {
    on_own_receive(event);
  }
  return true;
}

void RdmaLink::begin_drain() noexcept {
  if (!std::exchange(is_shut_down_, true) && !shut_down_elsewhere()) advance(pair_->begin_drain());
}

// A stopping poller has nothing better to do, and cannot count on the background one.
bool RdmaLink::shut_down_elsewhere() {
  const Device& device = queue_->device();
  if (!device.port().limits().begin_drain_may_block || queue_->poller().state() != RunState::running) return false;
  errand_ = std::make_shared<Errand>();
  errand_->link = this;
  return !device.background().post([errand = errand_] {
    const std::lock_guard lock(errand->mutex);
    const RdmaLink* link = errand->link;
    if (link == nullptr) return;
    const DrainState flush = link->pair_->begin_drain();
    if (flush == DrainState::draining) return;
    const auto kind = flush == DrainState::lost ? AsyncEvent::Kind::qp_lost : AsyncEvent::Kind::qp_drained;
    link->queue_->tell({kind, "a pair cannot be shut down", link->identity(), link->number()});
  });
}

void RdmaLink::abandon() noexcept {
  queue_->spend();
  flush_ = DrainState::lost;
}

void RdmaLink::hear(AsyncEvent::Kind kind, const Error& error) {
  if (kind == AsyncEvent::Kind::qp_drained) return advance(DrainState::drained);
  if (kind == AsyncEvent::Kind::qp_lost) return advance(DrainState::lost);
  if (kind != AsyncEvent::Kind::last_wqe_reached) return fail(error);
  const DrainState flush = pair_->on_last_wqe_reached();
  is_shut_down_ ? advance(flush) : queue_->report(LinkEvent::Kind::failed, owner_);
}

void RdmaLink::advance(DrainState flush) {
  flush_ = std::max(flush_, flush);
  if (is_shut_down_ && is_drained()) queue_->report(LinkEvent::Kind::drained, owner_);
}

bool RdmaLink::is_drained() const {
  if (flush_ != DrainState::drained) return flush_ == DrainState::lost;
  return posted_.empty() || !queue_->device().port().limits().flushes_receives;
}

void RdmaLink::note_failure(const Error& error) {
  if (!failure()) failure_ = error;
}

void RdmaLink::fail(const Error& error) {
  note_failure(error);
  if (!is_shut_down_) queue_->report(LinkEvent::Kind::failed, owner_);
}

void RdmaLink::give_up(const Error& error) {
  fail(error);
  advance(DrainState::lost);
}

}  // namespace cqpoll::detail
