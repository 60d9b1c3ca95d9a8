#include "transport/verbs/verbs_queue.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/verbs_channel.h"
#include "transport/verbs/verbs_link.h"

namespace cqpoll::detail {
namespace {

// Enough for one peer's whole window while a poll's worth of buffers is out and others wait to be reposted. Several
// busy peers can together send more; their devices then retry until there is room.
std::size_t receive_depth(const VerbsDevice& device) {
  const std::size_t wanted = device.options().rq_size + 2 * Queue::kMaxEvents;
  const ibv_device_attr& limits = device.port().device;
  return std::min({wanted, static_cast<std::size_t>(limits.max_srq_wr), static_cast<std::size_t>(limits.max_cqe) / 2});
}

}  // namespace

VerbsQueue::VerbsQueue(std::shared_ptr<VerbsDevice> device, PollerHandle poller)
    : device_(std::move(device)),
      poller_(std::move(poller)),
      buffers_(receive_depth(*device_)),
      channel_(made_by("ibv_create_comp_channel", ibv_create_comp_channel(device_->context()))),
      empty_slots_(buffers_.size()) {
  make_nonblocking(channel_->fd);
  ibv_srq_init_attr wanted{.attr = {.max_wr = static_cast<std::uint32_t>(buffers_.size()), .max_sge = 1}};
  srq_.reset(made_by("ibv_create_srq", ibv_create_srq(device_->pd(), &wanted)));
  add_completions();
  std::iota(empty_slots_.rbegin(), empty_slots_.rend(), 0);
  while (!empty_slots_.empty()) post_receives(std::min(empty_slots_.size(), kRepostBatch));
}

// Not every device can resize a queue, so a full one is joined by another, four times as large.
VerbsQueue::Completions& VerbsQueue::add_completions() {
  constexpr std::size_t kFirstSize = 2047;  // drivers add one entry, then round up to a power of two
  constexpr std::size_t kLargestSize = 131'071;
  const std::size_t least = buffers_.size() + link_reservation();
  const auto most = static_cast<std::size_t>(device_->port().device.max_cqe);
  if (least > most) throw Error(Errc::invalid_option, "the device's completion queues are too small; lower sq_size");
  const std::size_t grown =
      completions_.empty() ? kFirstSize : 4 * static_cast<std::size_t>(completions_.back().cq->cqe) + 3;
  const std::size_t size = std::clamp(std::min(grown, kLargestSize), least, most);
  CqHandle cq(
      made_by("ibv_create_cq", ibv_create_cq(device_->context(), static_cast<int>(size), nullptr, channel_.get(), 0)));
  return completions_.emplace_back(Completions{std::move(cq), size - buffers_.size()});
}

VerbsQueue::Completions& VerbsQueue::reserve_room() {
  const std::lock_guard lock(completions_mutex_);
  const auto has_room = [this](const Completions& each) { return !each.failed && each.room >= link_reservation(); };
  const auto found = std::find_if(completions_.begin(), completions_.end(), has_room);
  Completions& chosen = found != completions_.end() ? *found : add_completions();
  chosen.room -= link_reservation();
  return chosen;
}

void VerbsQueue::release_room(Completions& completions) noexcept {
  const std::lock_guard lock(completions_mutex_);
  completions.room += link_reservation();
}

std::unique_ptr<Link> VerbsQueue::make_link() { return std::make_unique<VerbsLink>(shared_from_this()); }

void VerbsQueue::attach(VerbsLink& link, ibv_cq* cq) {
  links_[link.number()] = &link;
  last_qpn_ = 0;
  if (std::find(polled_.begin(), polled_.end(), cq) == polled_.end()) polled_.push_back(cq);
}

void VerbsQueue::detach(VerbsLink& link) noexcept {
  links_.erase(link.number());
  last_qpn_ = 0;
  std::erase_if(reports_, [&](const LinkEvent& event) { return event.owner == link.owner(); });
}

VerbsLink* VerbsQueue::find_link(std::uint32_t qpn) {
  if (qpn != last_qpn_) {
    const auto found = links_.find(qpn);
    last_link_ = found != links_.end() ? found->second : nullptr;
    last_qpn_ = qpn;
  }
  return qpn != 0 ? last_link_ : nullptr;
}

std::size_t VerbsQueue::poll(std::span<LinkEvent> events) noexcept {
  if (!reports_.empty()) [[unlikely]] {
    return take_reports(events);
  }
  // Each call starts at another queue, and a call that returns nothing has found all of them empty.
  for (std::size_t found_empty = 0; found_empty < polled_.size();) {
    next_polled_ = next_polled_ + 1 < polled_.size() ? next_polled_ + 1 : 0;
    ibv_cq* cq = polled_[next_polled_];
    const int polled = ibv_poll_cq(cq, static_cast<int>(events.size()), batch_.data());
    if (polled < 0) [[unlikely]] {
      hear({IBV_EVENT_CQ_ERR, 0, cq});
      return take_reports(events);
    }
    std::size_t count = 0;
    for (const ibv_wc& completion : std::span(batch_.data(), static_cast<std::size_t>(polled))) {
      if (translate(completion, events[count])) ++count;
    }
    if (count != 0) return count;
    if (polled != 0) replenish();
    found_empty = polled == 0 ? found_empty + 1 : 0;
  }
  return 0;
}

// Returns false for a completion that nobody needs to hear of.
bool VerbsQueue::translate(const ibv_wc& completion, LinkEvent& event) {
  const auto id = std::bit_cast<WorkId>(completion.wr_id);
  BlockRef buffer;
  if (id.kind == WorkId::Kind::receive) {
    buffer = std::move(buffers_[id.value]);
    empty_slots_.push_back(id.value);
  }
  VerbsLink* link = find_link(completion.qp_num);
  if (link == nullptr) return false;

  if (id.kind == WorkId::Kind::marker) {
    event = {link->on_marker(), 0, link->owner(), nullptr};
  } else if (completion.status != IBV_WC_SUCCESS) {
    link->note_failure(completion.status);
    event = {LinkEvent::Kind::failed, 0, link->owner(), nullptr};
  } else if (id.kind == WorkId::Kind::send) {
    event = {LinkEvent::Kind::sent, id.value, link->owner(), nullptr};
  } else {
    event = {LinkEvent::Kind::received, completion.byte_len, link->owner(), buffer.release()};
  }
  return true;
}

std::size_t VerbsQueue::take_reports(std::span<LinkEvent> events) {
  std::size_t count = 0;
  for (; count < events.size() && !reports_.empty(); reports_.pop_front()) events[count++] = reports_.front();
  return count;
}

void VerbsQueue::replenish() noexcept try {
  const std::size_t batch = std::min(kRepostBatch, (buffers_.size() + 1) / 2);
  while (empty_slots_.size() >= batch) post_receives(batch);
} catch (const Error& error) {
  // Ending the links frees the buffers that they hold. Going on without any would leave their peers waiting for ever.
  if (empty_slots_.size() == buffers_.size()) fail_links(nullptr, error);
} catch (const std::bad_alloc&) {
  if (empty_slots_.size() == buffers_.size())
    fail_links(nullptr, system_failure("the buffer pool cannot grow", ENOMEM));
}

void VerbsQueue::post_receives(std::size_t count) {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): filled up to `count`
  std::array<ibv_recv_wr, kRepostBatch> requests;
  std::array<ibv_sge, kRepostBatch> sges;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  const auto size = static_cast<std::uint32_t>(device_->options().buffer_size);
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t slot = empty_slots_[empty_slots_.size() - 1 - i];
    BlockRef buffer(allocate_block(size));
    sges[i] = {reinterpret_cast<std::uintptr_t>(buffer->data), size, key_of(buffer->region)};
    requests[i] = {std::bit_cast<std::uint64_t>(WorkId{slot, WorkId::Kind::receive}),
                   i + 1 < count ? &requests[i + 1] : nullptr, &sges[i], 1};
    buffers_[slot] = std::move(buffer);
  }
  ibv_recv_wr* refused = requests.data();
  const int error = ibv_post_srq_recv(srq_.get(), requests.data(), &refused);
  empty_slots_.resize(empty_slots_.size() - (error == 0 ? count : static_cast<std::size_t>(refused - requests.data())));
  if (error != 0) throw verbs_failure("ibv_post_srq_recv", error);
}

std::uint32_t VerbsQueue::learn_key(std::uint32_t region) {
  const std::uint32_t key = device_->local_key(region);
  if (region >= keys_.size()) keys_.resize(region + 1, kNoKey);
  keys_[region] = key;
  return key;
}

bool VerbsQueue::arm() noexcept {
  replenish();
  for (ibv_cq* cq : polled_) {
    if (ibv_req_notify_cq(cq, 0) == 0) continue;
    hear({IBV_EVENT_CQ_ERR, 0, cq});
    return false;
  }
  return true;
}

void VerbsQueue::consume_events() noexcept { consume_channel_events(channel_.get()); }

void VerbsQueue::tell(News news) {
  poller_.post([self = weak_from_this(), news] {
    if (const auto queue = self.lock()) queue->hear(news);
  });
}

void VerbsQueue::hear(const News& news) {
  const Error error(Errc::device_failure, std::string("the device reports: ") + ibv_event_type_str(news.type));
  if (news.type == IBV_EVENT_DEVICE_FATAL || news.subject == srq_.get()) return fail_links(nullptr, error);
  if (news.type == IBV_EVENT_CQ_ERR) {
    const auto* cq = static_cast<const ibv_cq*>(news.subject);
    std::erase(polled_, cq);
    fail_links(cq, error);
    const std::lock_guard lock(completions_mutex_);
    for (Completions& each : completions_) each.failed = each.failed || each.cq.get() == cq;
    return;
  }
  VerbsLink* link = find_link(news.qpn);
  if (link == nullptr || link->identity() != news.subject) return;
  news.type == IBV_EVENT_QP_LAST_WQE_REACHED ? link->on_last_receive() : link->fail(error);
}

void VerbsQueue::fail_links(const ibv_cq* only_on, const Error& error) {
  for (const auto& [qpn, link] : links_) {
    if (only_on == nullptr || link->cq() == only_on) link->fail(error);
  }
}

}  // namespace cqpoll::detail
