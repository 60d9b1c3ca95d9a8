#include "transport/verbs/verbs_queue.h"

#include <algorithm>
#include <bit>

#include "runtime/verbs_channel.h"
#include "transport/verbs/verbs_link.h"

namespace cqpoll::detail {

// A shared queue has room for a few peers' whole windows. More can together send more; their devices then retry.
VerbsQueue::Depths::Depths(const VerbsDevice& device) {
  const TransportOptions& options = device.options();
  const ibv_device_attr& limits = device.port().device;
  const auto at_most = [](std::size_t wanted, int one, int other) {
    return static_cast<std::uint32_t>(std::min(wanted, static_cast<std::size_t>(std::max(std::min(one, other), 0))));
  };
  send = at_most(options.sq_size, limits.max_qp_wr - 1, limits.max_cqe / 4 - 1);
  if (options.shared_receives && limits.max_srq != 0) {
    shared_receive = at_most(4 * options.rq_size + kMaxEvents, limits.max_srq_wr, limits.max_cqe / 2);
  } else {
    const std::size_t window = std::max<std::size_t>(options.rq_size, Link::kFirstWindow);
    own_receive = at_most(window + Link::kSparePackets, limits.max_qp_wr, limits.max_cqe / 2);
  }
  if (send == 0 || (shared_receive == 0 && own_receive < Link::kFirstWindow + Link::kSparePackets)) {
    throw Error(Errc::no_device, "its queues are too short");
  }
}

VerbsQueue::VerbsQueue(std::shared_ptr<VerbsDevice> device, PollerHandle poller)
    : device_(std::move(device)),
      poller_(std::move(poller)),
      depths_(*device_),
      keys_(*device_),
      channel_(made_by("ibv_create_comp_channel", ibv_create_comp_channel(device_->context()))),
      buffers_(*device_, keys_, depths_.shared_receive) {
  make_nonblocking(channel_->fd);
  const std::size_t scratch_bytes = std::max<std::size_t>(device_->options().buffer_size, 64 * 1024);
  for (BlockRef& block : reserved_scratch_) block = device_->reserve_block(scratch_bytes);
  add_completions();
}

// Not every device can resize a queue, so a full one is joined by another, twice as large.
VerbsQueue::Completions& VerbsQueue::add_completions() {
  constexpr std::size_t kFirstSize = 2047;  // drivers add one entry, then round up to a power of two
  constexpr std::size_t kLargestSize = 131'071;
  const std::size_t grown =
      completions_.empty() ? kFirstSize : 2 * static_cast<std::size_t>(completions_.back().cq->cqe) + 1;
  const std::size_t size = std::clamp(std::min(grown, kLargestSize), depths_.shared_receive + depths_.of_link(),
                                      static_cast<std::size_t>(device_->port().device.max_cqe));
  ibv_cq* cq = ibv_create_cq(device_->context(), static_cast<int>(size), nullptr, channel_.get(), 0);
  return completions_.emplace_back(
      Completions{CqHandle(made_by("ibv_create_cq", cq, size * 64)), size - depths_.shared_receive});
}

VerbsQueue::Completions& VerbsQueue::reserve_room() {
  const std::lock_guard lock(completions_mutex_);
  const auto found =
      std::ranges::find_if(completions_, [this](const Completions& each) { return each.room >= depths_.of_link(); });
  Completions& chosen = found != completions_.end() ? *found : add_completions();
  chosen.room -= depths_.of_link();
  return chosen;
}

void VerbsQueue::release_room(Completions& completions) noexcept {
  const std::lock_guard lock(completions_mutex_);
  completions.room += depths_.of_link();
}

BlockRef VerbsQueue::take_scratch() {
  for (const BlockRef& block : reserved_scratch_) {
    if (block->has_one_holder()) return share(block.get());
  }
  return keys_.allocate(scratch_size());
}

void VerbsQueue::attach(VerbsLink& link, ibv_cq* cq) {
  links_[link.number()] = &link;
  last_qpn_ = 0;
  sole_cq_ = nullptr;
  if (std::ranges::any_of(broken_, [cq](const ibv_cq* each) { return each == nullptr || each == cq; })) {
    return link.give_up(Error(Errc::device_failure, "its queue has failed"));
  }
  if (std::ranges::count(polled_, cq) == 0) polled_.push_back(cq);
}

void VerbsQueue::detach(VerbsLink& link) noexcept {
  links_.erase(link.number());
  last_qpn_ = 0;
  std::erase_if(reports_, [&](const LinkEvent& event) { return event.owner == link.owner(); });
}

void VerbsQueue::report(LinkEvent::Kind kind, Endpoint* owner) {
  reports_.push_back({kind, 0, owner, nullptr, nullptr});
  sole_cq_ = nullptr;
}

VerbsLink* VerbsQueue::find_link(std::uint32_t qpn) {
  if (qpn != last_qpn_) [[unlikely]] {
    const auto found = links_.find(qpn);
    last_link_ = found != links_.end() ? found->second : nullptr;
    last_qpn_ = qpn;
  }
  return qpn != 0 ? last_link_ : nullptr;
}

std::size_t VerbsQueue::poll(std::span<LinkEvent> events) noexcept {
  return sole_cq_ != nullptr ? poll_one(sole_cq_, events) : poll_several(events);
}

// Returns nothing only if it has found the queue empty.
std::size_t VerbsQueue::poll_one(ibv_cq* cq, std::span<LinkEvent> events) {
  for (;; replenish()) {
    const int polled = ibv_poll_cq(cq, static_cast<int>(events.size()), batch_.data());
    if (polled == 0) return 0;
    if (polled < 0) [[unlikely]] {
      hear({IBV_EVENT_CQ_ERR, 0, cq});
      return take_reports(events);
    }
    LinkEvent* next = events.data();
    for (const ibv_wc& completion : std::span(batch_.data(), static_cast<std::size_t>(polled))) {
      if (translate(completion, *next)) ++next;
    }
    if (next != events.data()) return static_cast<std::size_t>(next - events.data());
  }
}

// Thousands of idle connections fill many queues. The one that last had work is polled every time, and the others in
// turn every fourth time; around a sleep, all are.
std::size_t VerbsQueue::poll_several(std::span<LinkEvent> events) {
  if (!reports_.empty()) return take_reports(events);
  if (polled_.size() == 1) sole_cq_ = polled_[0];
  for (std::size_t left = must_sweep_         ? polled_.size()
                          : ++polls_ % 4 == 0 ? 1
                                              : 0;
       left > 0 && !polled_.empty(); --left) {
    next_in_turn_ = (next_in_turn_ + 1) % polled_.size();
    if (const std::size_t count = poll_one(polled_[next_in_turn_], events)) {
      busiest_ = next_in_turn_;
      return count;
    }
  }
  return std::exchange(must_sweep_, false) || busiest_ >= polled_.size() ? 0 : poll_one(polled_[busiest_], events);
}

// Returns false for a completion that nobody needs to hear of.
bool VerbsQueue::translate(const ibv_wc& completion, LinkEvent& event) {
  const auto id = std::bit_cast<WorkId>(completion.wr_id);
  const bool succeeded = completion.status == IBV_WC_SUCCESS;
  VerbsLink* link = find_link(completion.qp_num);
  event.kind = LinkEvent::Kind::received;
  event.value = succeeded ? completion.byte_len : 0;
  if (id.kind == WorkId::Kind::shared_receive) buffers_.take_shared(id.value, event);
  if (link == nullptr) return false;
  event.owner = link->owner();
  return (id.kind == WorkId::Kind::shared_receive && succeeded) || translate_rare(completion, *link, event);
}

bool VerbsQueue::translate_rare(const ibv_wc& completion, VerbsLink& link, LinkEvent& event) {
  const auto id = std::bit_cast<WorkId>(completion.wr_id);
  if (id.kind != WorkId::Kind::shared_receive && id.link != link.serial()) return false;
  if (id.kind == WorkId::Kind::marker) {
    event.kind = link.on_marker();
  } else if (completion.status != IBV_WC_SUCCESS) {
    event.kind = link.on_error(completion.status, id.kind == WorkId::Kind::own_receive);
  } else if (id.kind == WorkId::Kind::send) {
    event.kind = LinkEvent::Kind::sent;
    event.value = id.value;
  } else {
    link.on_own_receive(event);
  }
  return true;
}

std::size_t VerbsQueue::take_reports(std::span<LinkEvent> events) {
  std::size_t count = 0;
  for (; count < events.size() && !reports_.empty(); reports_.pop_front()) events[count++] = reports_.front();
  return count;
}

void VerbsQueue::replenish() noexcept try { buffers_.replenish(); } catch (const Error& error) {
  is_spent_.store(true);
  for (const auto& [qpn, link] : links_) link->fail(error);
}

bool VerbsQueue::arm() noexcept {
  replenish();
  must_sweep_ = true;
  for (ibv_cq* cq : polled_) {
    if (ibv_req_notify_cq(cq, 0) == 0) continue;
    hear({IBV_EVENT_CQ_ERR, 0, cq});
    return false;
  }
  return true;
}

void VerbsQueue::consume_events() noexcept {
  must_sweep_ = true;
  if (!consume_channel_events(channel_.get())) hear({IBV_EVENT_DEVICE_FATAL});
}

void VerbsQueue::tell(News news) {
  poller_.post([self = weak_from_this(), news] {
    if (const auto queue = self.lock()) queue->hear(news);
  });
}

void VerbsQueue::hear(const News& news) {
  const auto error = [&] {
    return Error(Errc::device_failure, std::string("the device reports: ") + ibv_event_type_str(news.type));
  };
  if (news.type == IBV_EVENT_DEVICE_FATAL || (srq() != nullptr && news.subject == srq()))
    return give_up_on(nullptr, error());
  if (news.type == IBV_EVENT_CQ_ERR) {
    const auto* cq = static_cast<const ibv_cq*>(news.subject);
    if (std::ranges::count(polled_, cq) != 0) give_up_on(cq, error());
    return;
  }
  VerbsLink* link = find_link(news.qpn);
  if (link == nullptr || link->identity() != news.subject) return;
  news.type == IBV_EVENT_QP_LAST_WQE_REACHED ? link->on_last_receive() : link->fail(error());
}

void VerbsQueue::give_up_on(const ibv_cq* only, const Error& error) {
  if (std::ranges::count(broken_, only) != 0) return;
  broken_.push_back(only);
  is_spent_.store(true);
  sole_cq_ = nullptr;
  std::erase_if(polled_, [only](const ibv_cq* cq) { return only == nullptr || cq == only; });
  for (const auto& [qpn, link] : links_) {
    if (only == nullptr || link->cq() == only) link->give_up(error);
  }
}

}  // namespace cqpoll::detail
