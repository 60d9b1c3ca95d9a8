#include "transport/backends/rdma/rdma_poller.h"

#include <algorithm>
#include <utility>

#include "runtime/out_of_memory.h"
#include "runtime/poller_access.h"

namespace cqpoll::detail {

using nic::AsyncEvent;
using nic::CompletionQueue;
using nic::WorkId;

static_assert(LinkPoller::kMaxEvents <= CompletionQueue::kMaxBatch);

namespace {

constexpr const char* kReported = "the device reports: ";

Error device_failure(const char* why, const char* prefix = "") noexcept {
  return make_error([&] { return Error(Errc::device_failure, std::string(prefix) + why); });
}

}  // namespace

// A shared receive queue has room for the whole windows of four peers. If more peers send at once, their devices retry.
RdmaPoller::Depths::Depths(const ProtectionDomain& domain, Links links) {
  const TransportOptions& options = domain.options();
  const nic::PortLimits limits = domain.port().limits();
  const auto least = [](std::initializer_list<std::size_t> all) { return static_cast<std::uint32_t>(std::min(all)); };
  const std::size_t send_cqes = limits.completions / 4;
  send =
      least({options.sq_size, limits.sends, send_cqes - std::min<std::size_t>(send_cqes, nic::QueuePair::kMaxMarkers)});
  constexpr std::uint32_t kIdleSendDepth = 18;
  static_assert(kIdleSendDepth > RmaChain::kMaxOutstanding);
  idle_send = std::min(send, kIdleSendDepth);
  if (links == Links::framed && options.shared_receives && limits.shared_receives != 0) {
    shared_receive = least({4 * options.rq_size + kMaxEvents, limits.shared_receives, limits.completions / 2});
  } else {
    const std::size_t window = std::max<std::size_t>(options.rq_size, Link::kFirstWindow);
    own_receive = least({window + Link::kSparePackets, limits.own_receives, limits.completions / 2});
  }
  if (send == 0 || (shared_receive == 0 && own_receive < Link::kFirstWindow + Link::kSparePackets)) {
    throw Error(Errc::no_device, "its queues are too short");
  }
}

RdmaPoller::RdmaPoller(std::shared_ptr<ProtectionDomain> domain, PollerHandle data_poller, Links links)
    : domain_(std::move(domain)),
      data_poller_(std::move(data_poller)),
      link_kind_(links),
      depths_(*domain_, links),
      keys_(*domain_),
      channel_(domain_->port().make_channel()),
      buffers_(*domain_, keys_, depths_.shared_receive) {
  add_cq();
  // A block serves further packets only while it has room for a whole packet, so it is larger than one.
  const std::size_t scratch_bytes =
      std::clamp<std::size_t>(2 * domain_->options().buffer_size, 64 * 1024, kLargestBlock);
  for (BlockRef& block : reserved_scratch_) block = domain_->reserve_block(scratch_bytes);
}

// Not every device can resize a CQ. So when the CQs are full another is added, twice as large as the last.
std::list<RdmaPoller::CqSlot>::iterator RdmaPoller::add_cq() {
  constexpr std::size_t kFirstSize = 2047;  // drivers add one entry, then round up to a power of two
  constexpr std::size_t kLargestSize = 131'071;
  const std::size_t grown = cq_slots_.empty() ? kFirstSize : 2 * cq_slots_.back().size + 1;
  const std::size_t least = depths_.shared_receive + depths_.cqes_of_idle_link() + depths_.further_cqes_of_busy_link();
  const std::size_t size = std::clamp(std::min(grown, kLargestSize), least, domain_->port().limits().completions);
  std::unique_ptr<CompletionQueue> cq = domain_->port().make_completion_queue(*channel_, size);
  CqSlot& slot = cq_slots_.emplace_back();
  slot.cq = std::move(cq);
  slot.size = size;
  slot.free_cqes.store(size - depths_.shared_receive);
  return std::prev(cq_slots_.end());
}

// A CQ takes a further link only while it keeps room for several of its links to become busy.
RdmaPoller::CqSlot& RdmaPoller::reserve_cqes() {
  const std::lock_guard lock(cq_slots_mutex_);
  for (auto slot = cq_slots_.begin();; ++slot) {
    if (slot == cq_slots_.end()) slot = add_cq();
    const std::size_t for_busy_links = std::max(slot->size / 8, 4 * depths_.further_cqes_of_busy_link());
    if (!slot->take(depths_.cqes_of_idle_link(), slot->links == 0 ? 0 : for_busy_links)) continue;
    ++slot->links;
    return *slot;
  }
}

void RdmaPoller::release_cqes(CqSlot& slot) noexcept {
  const std::lock_guard lock(cq_slots_mutex_);
  slot.free_cqes += depths_.cqes_of_idle_link();
  --slot.links;
}

Scratch RdmaPoller::take_scratch() {
  const auto unused = std::ranges::find_if(reserved_scratch_, &Block::has_one_holder);
  BlockRef block = unused != reserved_scratch_.end() ? share(unused->get()) : keys_.allocate(scratch_size());
  const MemoryKey key = block ? keys_.of(*block) : 0;
  return {std::move(block), key};
}

void RdmaPoller::attach(Member& link) {
  polled_cqs_.reserve(polled_cqs_.size() + 1);
  lost_cqs_.reserve(lost_cqs_.size() + polled_cqs_.size() + 1);
  links_[link.qp_number()] = &link;
  recent_link(link.qp_number()) = {};
  sole_cq_ = nullptr;
  if (has_lost_all_cqs_ || std::ranges::count(lost_cqs_, link.cq()) != 0) {
    link.on_cq_lost(device_failure("its queue has failed"));
  } else if (std::ranges::count(polled_cqs_, link.cq()) == 0) {
    polled_cqs_.push_back(link.cq());
  }
}

void RdmaPoller::detach(Member& link) noexcept {
  links_.erase(link.qp_number());
  recent_link(link.qp_number()) = {};
  link.unlink();
}

void RdmaPoller::report(LinkEvent::Kind kind, Member& link) noexcept {
  (kind == LinkEvent::Kind::failed ? link.has_unreported_failure_ : link.has_unreported_drain_) = true;
  if (!link.is_linked()) reports_.push_back(link);
  sole_cq_ = nullptr;
}

RdmaPoller::Member* RdmaPoller::find_link(std::uint32_t qp_number, const void* identity) {
  Member* link = find_link(qp_number);
  return link != nullptr && link->identity() == identity ? link : nullptr;
}

RdmaPoller::Member* RdmaPoller::find_link(std::uint32_t qp_number) {
  RecentLink& recent = recent_link(qp_number);
  if (recent.qp_number != qp_number) [[unlikely]] {
    const auto found = links_.find(qp_number);
    if (found == links_.end()) return nullptr;
    recent = {qp_number, found->second->context(), found->second};
  }
  return recent.link;
}

std::size_t RdmaPoller::poll(std::span<LinkEvent> events) noexcept {
  return sole_cq_ != nullptr ? poll_one(*sole_cq_, events) : poll_several(events);
}

// Returns 0 only if the CQ was found empty. One short packet is what a poller that keeps up finds most often.
[[gnu::always_inline]] inline std::size_t RdmaPoller::poll_one(CompletionQueue& cq, std::span<LinkEvent> events) {
  const int polled = cq.poll({batch_.data(), events.size()});
  if (polled == 0) return 0;
  if (polled == 1 && make_plain_event(batch_[0], events[0])) return 1;
  return take_batch(cq, polled, events);
}

// It polls again after a batch of completions that made no event.
std::size_t RdmaPoller::take_batch(CompletionQueue& cq, int polled, std::span<LinkEvent> events) {
  for (; polled > 0; polled = cq.poll({batch_.data(), events.size()})) {
    LinkEvent* next = events.data();
    for (const nic::Completion& completion : std::span(batch_.data(), static_cast<std::size_t>(polled))) {
      if (make_plain_event(completion, *next) || make_event(completion, *next)) ++next;
    }
    if (next != events.data()) return static_cast<std::size_t>(next - events.data());
    replenish();
  }
  if (polled == 0) return 0;
  lose_cq(&cq, "its completion queue cannot be polled");
  return take_reports(events);
}

// Thousands of idle connections fill many CQs. The CQ that last had work is polled every time, and every fourth time
// one other CQ is polled too. Before and after a sleep, all the CQs are polled.
std::size_t RdmaPoller::poll_several(std::span<LinkEvent> events) {
  if (!reports_.empty()) return take_reports(events);
  if (polled_cqs_.size() == 1) sole_cq_ = polled_cqs_[0];

  std::size_t left = polled_cqs_.size();
  if (!must_poll_all_) left = ++polls_ % 4 == 0 ? 1 : 0;
  for (; left > 0 && !polled_cqs_.empty(); --left) {
    round_robin_cq_ = (round_robin_cq_ + 1) % polled_cqs_.size();
    if (const std::size_t count = poll_one(*polled_cqs_[round_robin_cq_], events)) {
      busiest_cq_ = round_robin_cq_;
      return count;
    }
  }
  if (must_poll_all_) {
    must_poll_all_ = false;
    return 0;
  }
  return busiest_cq_ < polled_cqs_.size() ? poll_one(*polled_cqs_[busiest_cq_], events) : 0;
}

// Returns false, and does nothing, unless the completion is a short packet in the shared queue for a recent link.
[[gnu::always_inline]] inline bool RdmaPoller::make_plain_event(const nic::Completion& completion, LinkEvent& event) {
  const RecentLink& link = recent_link(completion.qp_number);
  if (completion.status != 0 || completion.id.kind != WorkId::Kind::shared_receive ||
      completion.length >= buffers_.zero_copy_from() || link.qp_number != completion.qp_number) {
    return false;
  }
  event = {LinkEvent::Kind::received, completion.length, link.context, buffers_.take_shared(completion.id.value)};
  return true;
}

// Returns false for a completion that makes no event. A shared receive's buffer is posted again even then.
bool RdmaPoller::make_event(const nic::Completion& completion, LinkEvent& event) {
  const bool is_shared_receive = completion.id.kind == WorkId::Kind::shared_receive;
  Member* link = find_link(completion.qp_number);
  event.kind = LinkEvent::Kind::received;
  event.value = completion.status == 0 ? completion.length : 0;
  if (is_shared_receive) {
    const std::uint32_t slot = completion.id.value;
    event.data = buffers_.take_shared(slot);
    event.block = event.value >= buffers_.zero_copy_from() ? buffers_.replace_in_slot(slot) : nullptr;
  }
  if (link == nullptr) return false;
  event.context = link->context();
  return (is_shared_receive && completion.status == 0) || link->on_completion(completion, event);
}

std::size_t RdmaPoller::take_reports(std::span<LinkEvent> events) {
  std::size_t count = 0;
  while (count < events.size() && !reports_.empty()) {
    Member& link = reports_.front();
    const bool is_failure = std::exchange(link.has_unreported_failure_, false);
    if (!is_failure) link.has_unreported_drain_ = false;
    events[count++] = {is_failure ? LinkEvent::Kind::failed : LinkEvent::Kind::drained, 0, link.context()};
    if (!link.has_unreported_drain_) reports_.pop_front();
  }
  return count;
}

void RdmaPoller::repost() noexcept {
  try {
    buffers_.replenish();
  } catch (const Error& error) {
    refuse_new_links();
    for (const auto& [number, link] : links_) link->fail(error);
  }
}

bool RdmaPoller::arm() noexcept {
  replenish();
  must_poll_all_ = true;
  for (CompletionQueue* cq : polled_cqs_) {
    const CompletionQueue::Arming arming = cq->arm();
    if (arming == CompletionQueue::Arming::armed) continue;
    if (arming == CompletionQueue::Arming::broken) lose_cq(cq, "its completion queue cannot be armed");
    return false;
  }
  return true;
}

void RdmaPoller::consume_events() noexcept {
  must_poll_all_ = true;
  if (!channel_->consume_events()) lose_cq(nullptr, "its completion events cannot be read");
}

void RdmaPoller::post_event(AsyncEvent event) {
  post_until_stopped(data_poller_, [weak = weak_from_this(), event] {
    if (const auto self = weak.lock()) self->on_event(event);
  });
}

void RdmaPoller::on_event(const AsyncEvent& event) {
  const nic::ReceiveQueue* shared = buffers_.shared_queue();
  if (event.kind == AsyncEvent::Kind::device_fatal || (shared != nullptr && event.subject == shared->identity())) {
    lose_cq(nullptr, event.description, kReported);
  } else if (event.kind == AsyncEvent::Kind::cq_failed) {
    const auto found = std::ranges::find(polled_cqs_, event.subject, &CompletionQueue::identity);
    if (found != polled_cqs_.end()) lose_cq(*found, event.description, kReported);
  } else if (event.kind == AsyncEvent::Kind::srq_failed) {
    for (const auto& [number, link] : links_) {
      if (link->receive_queue_identity() == event.subject) link->fail(device_failure(event.description, kReported));
    }
  } else if (Member* link = find_link(event.qp_number, event.subject)) {
    link->on_async_event(event.kind, device_failure(event.description, kReported));
  }
}

void RdmaPoller::lose_cq(const CompletionQueue* cq, const char* why, const char* prefix) noexcept {
  if (has_lost_all_cqs_ || std::ranges::count(lost_cqs_, cq) != 0) return;
  has_lost_all_cqs_ = cq == nullptr;
  if (cq != nullptr) lost_cqs_.push_back(cq);
  refuse_new_links();
  sole_cq_ = nullptr;
  const auto is_lost = [cq](const CompletionQueue* each) { return cq == nullptr || each == cq; };
  std::erase_if(polled_cqs_, is_lost);
  const Error error = device_failure(why, prefix);
  for (const auto& [number, link] : links_) {
    if (is_lost(link->cq())) link->on_cq_lost(error);
  }
}

}  // namespace cqpoll::detail
