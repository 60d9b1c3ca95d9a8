#include "transport/backends/rdma/rdma_link.h"

#include <algorithm>

#include "runtime/out_of_memory.h"
#include "runtime/poller_access.h"

namespace cqpoll::detail {
namespace {

using nic::AsyncEvent;
using nic::WorkId;

std::atomic<std::uintptr_t> links_made{0};

}  // namespace

RdmaLink::RdmaLink(std::shared_ptr<RdmaPoller> poller, const Path& path)
    : poller_(std::move(poller)),
      cq_slot_(&poller_->reserve_cqes(), {poller_.get()}),
      identity_(++links_made),
      pool_share_(poller_->is_for_unframed_links()
                      ? poller_->depths().own_receive * poller_->domain().options().buffer_size
                      : 0) {
  ProtectionDomain& domain = poller_->domain();
  const TransportOptions& options = domain.options();
  const bool is_unframed = poller_->is_for_unframed_links();
  limits_ = {.send_depth = poller_->depths().send, .receive_depth = is_unframed ? poller_->depths().own_receive : 0};
  while (has_own_receives() && first_buffers_.size() < std::max(kFirstWindow + kSparePackets, limits_.receive_depth)) {
    first_buffers_.push_back(domain.reserve_block(options.buffer_size));
  }
  posted_buffers_.reserve(first_buffers_.size());
  const std::size_t sges = options.max_sge != 0 ? std::min(options.max_sge, Packet::kMaxSges) : Packet::kMaxSges;
  qp_ = domain.port().make_queue_pair({.completions = *cq_slot_->cq,
                                       .shared_receives = poller_->buffers().shared_queue(),
                                       .own_receives = poller_->depths().own_receive,
                                       .send_depth = poller_->depths().send,
                                       .max_sges = static_cast<std::uint32_t>(sges),
                                       .identity = identity_,
                                       .path = path.number,
                                       .is_unframed = is_unframed});
}

RdmaLink::~RdmaLink() {
  const std::lock_guard lock(drain_job_->mutex);
  drain_job_->link = nullptr;
}

void RdmaLink::connect(const LinkPeer& peer) {
  const std::uint32_t receive_depth = limits_.receive_depth;
  limits_ = qp_->connect(peer.address);
  limits_.receive_depth = receive_depth;
  const auto half_of_scratch = static_cast<std::uint32_t>(poller_->scratch_size() / 2);
  limits_.packet_bytes = std::min({limits_.packet_bytes, peer.buffer_size, half_of_scratch});
  limits_.may_retry_for_ever = true;
  limits_.idle_send_depth = poller_->depths().idle_send;
  limits_.short_turn_bytes = 16 * 1024;
}

void RdmaLink::attach(void* context) {
  context_ = context;
  poller_->attach(*this);
  std::vector<BlockRef> buffers = std::move(first_buffers_);
  for (BlockRef& buffer : buffers) post_receive(std::move(buffer));
}

void RdmaLink::detach() noexcept {
  if (!has_own_receives()) poller_->buffers().change_demand(-static_cast<std::ptrdiff_t>(added_receives_));
  poller_->detach(*this);
}

std::uint32_t RdmaLink::add_receives(std::uint32_t packets) noexcept try {
  if (!has_own_receives()) {
    added_receives_ += packets;
    poller_->buffers().change_demand(packets);
    return packets;
  }
  const std::uint32_t room = poller_->depths().own_receive - kFirstWindow - kSparePackets - added_receives_;
  std::uint32_t added = 0;
  while (added < std::min(packets, room)) {
    BlockRef buffer = poller_->keys().allocate(poller_->buffers().buffer_size());
    if (!buffer || !post_receive(std::move(buffer))) break;
    ++added;
    ++added_receives_;
  }
  return added;
} catch (const std::bad_alloc&) {
  return 0;
}

std::uint32_t RdmaLink::reserve_send_depth(std::uint32_t wanted) noexcept {
  std::uint32_t& reserved = cq_slot_.get_deleter().further_cqes;
  const std::uint32_t needed = wanted - limits_.idle_send_depth;
  if (needed <= reserved) {
    cq_slot_->free_cqes += std::exchange(reserved, needed) - needed;
  } else if (cq_slot_->take(needed - reserved)) {
    reserved = needed;
  }
  return limits_.idle_send_depth + reserved;
}

bool RdmaLink::post_receive(BlockRef buffer) {
  if (has_begun_drain_) return false;
  posted_buffers_.reserve(posted_buffers_.size() + 1);  // first, because a posted buffer must not be dropped
  if (!qp_->post_receive(poller_->buffers().receive_into(*buffer, {0, WorkId::Kind::own_receive, serial()}))) {
    fail(qp_->post_error());
    return false;
  }
  posted_buffers_.push(std::move(buffer));
  return true;
}

bool RdmaLink::post_rma(const RmaChain& chain) noexcept {
  if (!qp_->post_rma(chain)) return false;
  last_unfinished_rma_ = chain.last_number();
  return true;
}

void RdmaLink::note_send_completion(std::uint32_t number) {
  if (!last_unfinished_rma_ || !is_at_or_before(*last_unfinished_rma_, number)) return;
  last_unfinished_rma_.reset();
  if (is_drained()) poller_->report(LinkEvent::Kind::drained, *this);
}

void RdmaLink::on_own_receive(LinkEvent& event) {
  BlockRef filled = std::move(posted_buffers_.front());
  posted_buffers_.pop();
  post_receive(poller_->buffers().take_own(std::move(filled), event));
  if (is_drained()) poller_->report(LinkEvent::Kind::drained, *this);
}

// A marker that comes before begin_drain() means that the device has put the QP into the error state by itself.
LinkEvent::Kind RdmaLink::on_marker() {
  const DrainState state = qp_->on_marker();
  if (!has_begun_drain_) return LinkEvent::Kind::failed;
  drain_ = std::max(drain_, state);
  last_unfinished_rma_.reset();  // the marker is behind every request
  return is_drained() ? LinkEvent::Kind::drained : LinkEvent::Kind::flushed;
}

bool RdmaLink::on_completion(const nic::Completion& completion, LinkEvent& event) {
  using Kind = WorkId::Kind;
  const Kind kind = completion.id.kind;
  const bool has_serial = kind != Kind::shared_receive && kind != Kind::device_marker;
  if (has_serial && completion.id.link != serial()) return false;  // it is for an earlier QP with the same number

  if (kind == Kind::send) note_send_completion(completion.id.value);
  if (kind == Kind::marker || kind == Kind::device_marker) {
    event.kind = on_marker();
  } else if (completion.status != 0) {
    const Error error = make_error([&] { return poller_->domain().port().failure_of(completion.status); });
    note_failure(error);
    if (kind == Kind::send && error.code() == Errc::access_denied && !denied_request_)
      denied_request_ = completion.id.value;
    if (kind == Kind::own_receive) posted_buffers_.pop();
    event.kind = kind == Kind::own_receive && is_drained() ? LinkEvent::Kind::drained : LinkEvent::Kind::failed;
  } else if (kind == Kind::send) {
    event.kind = LinkEvent::Kind::sent;
    event.value = completion.id.value;
  } else {
    if (limits_.receive_depth != 0 && (completion.flags & nic::Completion::kHasImmediate) != 0) {
      credits_ += ntohl(completion.immediate);
    }
    on_own_receive(event);
  }
  return true;
}

// The data poller makes the slow call itself only if nobody else can.
void RdmaLink::begin_drain() noexcept {
  if (has_begun_drain_) return;
  has_begun_drain_ = true;
  drain_job_->link = this;
  const bool is_posted = try_post(poller_->domain().blocking(), [job = drain_job_] {
    const std::lock_guard lock(job->mutex);
    if (job->link != nullptr) job->link->enter_error_state_and_tell_poller();
  });
  if (!is_posted) on_error_state(qp_->enter_error_state());
}

// Runs on a blocking thread. If the poller cannot be told, the drain times out.
void RdmaLink::enter_error_state_and_tell_poller() const {
  const DrainState state = qp_->enter_error_state();
  post_until_stopped(poller_->data_poller(),
                     [weak = std::weak_ptr(poller_), number = qp_number(), id = identity(), state] {
                       const std::shared_ptr<RdmaPoller> poller = weak.lock();
                       RdmaPoller::Member* link = poller ? poller->find_link(number, id) : nullptr;
                       if (link != nullptr) static_cast<RdmaLink*>(link)->on_error_state(state);
                     });
}

void RdmaLink::on_error_state(DrainState state) {
  is_in_error_state_ = true;
  advance_drain(state == DrainState::not_drained ? qp_->on_error_state() : state);
}

Error RdmaLink::outage() const {
  const ProtectionDomain& domain = poller_->domain();
  if (!domain.is_port_down()) return {};
  return {Errc::device_failure, "port " + std::to_string(domain.port().number()) + " of " + domain.device_name() +
                                    " on this host is down; check its cable and its switch"};
}

// The marker is not the only proof, because a driver may lose it. Once the link's own receives have all been flushed,
// only sends can still complete, and their work ids tell them from those of a later link.
bool RdmaLink::may_be_destroyed() const noexcept {
  const bool has_flushed_own_receives = is_in_error_state_ && has_own_receives() && posted_buffers_.empty();
  return drain_ == DrainState::flushed || is_drained() || has_flushed_own_receives;
}

bool RdmaLink::may_use_memory() const noexcept {
  if (drain_ == DrainState::not_drained || drain_ == DrainState::lost) return true;
  return last_unfinished_rma_ && poller_->domain().port().limits().flushes_receives;
}

void RdmaLink::stop_waiting_for_drain() noexcept {
  poller_->refuse_new_links();
  drain_ = DrainState::lost;
}

void RdmaLink::on_async_event(AsyncEvent::Kind kind, const Error& error) {
  if (kind != AsyncEvent::Kind::last_wqe_reached) {
    fail(error);
  } else if (const DrainState state = qp_->on_last_wqe_reached(); has_begun_drain_) {
    advance_drain(state);
  } else {
    poller_->report(LinkEvent::Kind::failed, *this);
  }
}

void RdmaLink::advance_drain(DrainState state) {
  drain_ = std::max(drain_, state);
  if (has_begun_drain_ && is_drained()) poller_->report(LinkEvent::Kind::drained, *this);
}

// Where the device flushes a QP's own receives, the drain also waits for those completions, and for those of the reads
// and writes, which use the user's memory.
bool RdmaLink::is_drained() const {
  if (drain_ != DrainState::drained) return drain_ == DrainState::lost;
  return (posted_buffers_.empty() && !last_unfinished_rma_) || !poller_->domain().port().limits().flushes_receives;
}

void RdmaLink::note_failure(const Error& error) {
  if (!failure()) failure_ = error;
}

void RdmaLink::fail(const Error& error) {
  note_failure(error);
  if (!has_begun_drain_) poller_->report(LinkEvent::Kind::failed, *this);
}

void RdmaLink::on_cq_lost(const Error& error) {
  fail(error);
  advance_drain(DrainState::lost);
}

}  // namespace cqpoll::detail
