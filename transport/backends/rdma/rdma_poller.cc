#include "transport/backends/rdma/rdma_poller.h"

#include <algorithm>

#include "transport/backends/rdma/rdma_link.h"

namespace cqpoll::detail {

using nic::AsyncEvent;
using nic::CompletionQueue;
using nic::WorkId;

static_assert(Queue::kMaxEvents <= CompletionQueue::kMaxBatch);

// A shared queue has room for a few peers' whole windows. More can together send more; their devices then retry.
RdmaQueue::Depths::Depths(const Device& device) {
  const TransportOptions& options = device.options();
  const nic::PortLimits limits = device.port().limits();
  const auto least = [](std::initializer_list<std::size_t> all) { return static_cast<std::uint32_t>(std::min(all)); };
  const std::size_t with_markers = limits.completions / 4;
  send = least(
      {options.sq_size, limits.sends, with_markers - std::min<std::size_t>(with_markers, nic::QueuePair::kMaxMarkers)});
  if (options.shared_receives && limits.shared_receives != 0) {
    shared_receive = least({4 * options.rq_size + kMaxEvents, limits.shared_receives, limits.completions / 2});
  } else {
    const std::size_t window = std::max<std::size_t>(options.rq_size, Link::kFirstWindow);
    own_receive = least({window + Link::kSparePackets, limits.own_receives, limits.completions / 2});
  }
  if (send == 0 || (shared_receive == 0 && own_receive < Link::kFirstWindow + Link::kSparePackets)) {
    throw Error(Errc::no_device, "its queues are too short");
  }
}

RdmaQueue::RdmaQueue(std::shared_ptr<Device> device, PollerHandle poller)
    : device_(std::move(device)),
      poller_(std::move(poller)),
      depths_(*device_),
      keys_(*device_),
      channel_(device_->port().make_channel()),
      buffers_(*device_, keys_, *add_completions().cq, depths_.shared_receive) {
  const std::size_t scratch_bytes = std::max<std::size_t>(device_->options().buffer_size, 64 * 1024);
  for (BlockRef& block : reserved_scratch_) block = device_->reserve_block(scratch_bytes);
}

// Not every device can resize a queue, so a full one is joined by another, twice as large.
RdmaQueue::Completions& RdmaQueue::add_completions() {
  constexpr std::size_t kFirstSize = 2047;  // drivers add one entry, then round up to a power of two
  constexpr std::size_t kLargestSize = 131'071;
  const std::size_t grown = completions_.empty() ? kFirstSize : 2 * completions_.back().size + 1;
  const std::size_t size = std::clamp(std::min(grown, kLargestSize), depths_.shared_receive + depths_.of_link(),
                                      device_->port().limits().completions);
  return completions_.emplace_back(
      Completions{device_->port().make_completion_queue(*channel_, size), size, size - depths_.shared_receive});
}

RdmaQueue::Completions& RdmaQueue::reserve_room() {
  const std::lock_guard lock(completions_mutex_);
  const auto found =
      std::ranges::find_if(completions_, [this](const Completions& each) { return each.room >= depths_.of_link(); });
  Completions& chosen = found != completions_.end() ? *found : add_completions();
  chosen.room -= depths_.of_link();
  return chosen;
}

void RdmaQueue::release_room(Completions& completions) noexcept {
  const std::lock_guard lock(completions_mutex_);
  completions.room += depths_.of_link();
}

void RdmaQueue::supply_scratch() {
  const auto unused = std::ranges::find_if(reserved_scratch_, &Block::has_one_holder);
  bench.scratch = unused != reserved_scratch_.end() ? share(unused->get()) : keys_.allocate(scratch_size());
  if (bench.scratch) bench.scratch_key = keys_.of(*bench.scratch);
}

void RdmaQueue::attach(RdmaLink& link) {
  links_[link.number()] = &link;
  last_link_ = nullptr;
  sole_cq_ = nullptr;
  if (std::ranges::any_of(broken_, [&](const CompletionQueue* each) { return each == nullptr || each == link.cq(); })) {
    return link.give_up(Error(Errc::device_failure, "its queue has failed"));
  }
  if (std::ranges::count(polled_, link.cq()) == 0) polled_.push_back(link.cq());
}

void RdmaQueue::detach(RdmaLink& link) noexcept {
  links_.erase(link.number());
  last_link_ = nullptr;
  std::erase_if(reports_, [&](const LinkEvent& event) { return event.owner == link.owner(); });
}

void RdmaQueue::report(LinkEvent::Kind kind, Endpoint* owner) {
  reports_.push_back({kind, 0, owner, nullptr, nullptr});
  sole_cq_ = nullptr;
}

RdmaLink* RdmaQueue::find_link(std::uint32_t number) {
  if (number != last_number_ || last_link_ == nullptr) [[unlikely]] {
    const auto found = links_.find(number);
    last_link_ = found != links_.end() ? found->second : nullptr;
    last_number_ = number;
  }
  return last_link_;
}

std::size_t RdmaQueue::poll(std::span<LinkEvent> events) noexcept {
  return sole_cq_ != nullptr ? poll_one(*sole_cq_, events) : poll_several(events);
}

// Returns nothing only if it has found the queue empty.
std::size_t RdmaQueue::poll_one(CompletionQueue& cq, std::span<LinkEvent> events) {
  for (;; replenish()) {
    const int polled = cq.poll({batch_.data(), events.size()});
    if (polled == 0) return 0;
    if (polled < 0) [[unlikely]] {
      give_up_on(&cq, "its completion queue cannot be polled");
      return take_reports(events);
    }
    LinkEvent* next = events.data();
    for (const nic::Completion& completion : std::span(batch_.data(), static_cast<std::size_t>(polled))) {
      if (translate(completion, *next)) ++next;
    }
    if (next != events.data()) return static_cast<std::size_t>(next - events.data());
  }
}

// Thousands of idle connections fill many queues. The one that last had work is polled every time, and the others in
// turn every fourth time; around a sleep, all are.
std::size_t RdmaQueue::poll_several(std::span<LinkEvent> events) {
  if (!reports_.empty()) return take_reports(events);
  if (polled_.size() == 1) sole_cq_ = polled_[0];
  const std::size_t in_turn = must_sweep_ ? polled_.size() : ++polls_ % 4 == 0 ? 1 : 0;
  for (std::size_t left = in_turn; left > 0 && !polled_.empty(); --left) {
    next_in_turn_ = (next_in_turn_ + 1) % polled_.size();
    if (const std::size_t count = poll_one(*polled_[next_in_turn_], events)) {
      busiest_ = next_in_turn_;
      return count;
    }
  }
  return std::exchange(must_sweep_, false) || busiest_ >= polled_.size() ? 0 : poll_one(*polled_[busiest_], events);
}

// Returns false for a completion that nobody needs to hear of.
bool RdmaQueue::translate(const nic::Completion& completion, LinkEvent& event) {
  const bool is_shared_receive = completion.id.kind == WorkId::Kind::shared_receive;
  RdmaLink* link = find_link(completion.qp_number);
  event.kind = LinkEvent::Kind::received;
  event.value = completion.status == 0 ? completion.length : 0;
  if (is_shared_receive) buffers_.take_shared(completion.id.value, event);
  if (link == nullptr) return false;
  event.owner = link->owner();
  return (is_shared_receive && completion.status == 0) || link->translate(completion, event);
}

std::size_t RdmaQueue::take_reports(std::span<LinkEvent> events) {
  std::size_t count = 0;
  for (; count < events.size() && !reports_.empty(); reports_.pop_front()) events[count++] = reports_.front();
  return count;
}

void RdmaQueue::repost() noexcept try { buffers_.replenish(); } catch (const Error& error) {
  spend();
  for (const auto& [number, link] : links_) link->fail(error);
}

bool RdmaQueue::arm() noexcept {
  replenish();
  must_sweep_ = true;
  for (CompletionQueue* cq : polled_) {
    const CompletionQueue::Arming arming = cq->arm();
    if (arming == CompletionQueue::Arming::armed) continue;
    if (arming == CompletionQueue::Arming::broken) give_up_on(cq, "its completion queue cannot be armed");
    return false;
  }
  return true;
}

void RdmaQueue::consume_events() noexcept {
  must_sweep_ = true;
  if (!channel_->consume_events()) give_up_on(nullptr, "its completion events cannot be read");
}

void RdmaQueue::tell(AsyncEvent news) {
  poller_.post([self = weak_from_this(), news] {
    if (const auto queue = self.lock()) queue->hear(news);
  });
}

void RdmaQueue::hear(const AsyncEvent& news) {
  const std::string why = std::string("the device reports: ") + news.description;
  const nic::ReceiveQueue* shared = buffers_.shared_queue();
  if (news.kind == AsyncEvent::Kind::device_fatal || (shared != nullptr && news.subject == shared->identity()))
    return give_up_on(nullptr, why);
  if (news.kind == AsyncEvent::Kind::cq_failed) {
    const auto found = std::ranges::find(polled_, news.subject, &CompletionQueue::identity);
    if (found != polled_.end()) give_up_on(*found, why);
    return;
  }
  RdmaLink* link = find_link(news.qp_number);
  if (link != nullptr && link->identity() == news.subject) link->hear(news.kind, Error(Errc::device_failure, why));
}

void RdmaQueue::give_up_on(const CompletionQueue* only, const std::string& why) {
  if (std::ranges::count(broken_, only) != 0) return;
  broken_.push_back(only);
  spend();
  sole_cq_ = nullptr;
  std::erase_if(polled_, [only](const CompletionQueue* cq) { return only == nullptr || cq == only; });
  for (const auto& [number, link] : links_) {
    if (only == nullptr || link->cq() == only) link->give_up(Error(Errc::device_failure, why));
  }
}

}  // namespace cqpoll::detail
