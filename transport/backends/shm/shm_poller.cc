#include "transport/backends/shm/shm_poller.h"

#include <sys/epoll.h>

#include <algorithm>

namespace cqpoll::detail {
namespace {

// A link is busy once it has had this many events in a row, each within this many polls of the one before. A ping and
// its pong do not make a link busy.
constexpr std::uint32_t kEventsOfBusyLink = 4;
constexpr std::uint64_t kPollsUntilIdle = 4096;

}  // namespace

std::shared_ptr<Doorbell> ShmPoller::doorbell_for(const ucred& peer, std::uint64_t number,
                                                  const std::function<std::shared_ptr<Doorbell>()>& make) {
  const std::lock_guard lock(doorbells_mutex_);
  std::erase_if(doorbells_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Doorbell>& known = doorbells_[{peer.uid, peer.pid, number}];
  std::shared_ptr<Doorbell> doorbell = known.lock();
  if (!doorbell) known = doorbell = make();
  return doorbell;
}

// The watch is edge-triggered, because the socket of a peer that has died stays readable.
void ShmPoller::attach(Member& link, Doorbell& doorbell, std::uint32_t bit) {
  if (polled_.capacity() == links_) polled_.reserve(2 * links_ + 1);
  if (const auto peer = std::ranges::find(peers_, &doorbell, &Peer::doorbell); peer != peers_.end()) {
    peer->links.emplace(bit, &link);
  } else {
    peers_.push_back({&doorbell, {{bit, &link}}});
    epoll_event event{EPOLLIN | EPOLLET, {&doorbell}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, doorbell.descriptor(), &event) != 0) {
      const int error = errno;
      peers_.pop_back();
      throw system_failure("cannot wait on the peer's doorbell", error);
    }
  }
  ++links_;
  schedule(link);
}

void ShmPoller::detach(Member& link, Doorbell& doorbell, std::uint32_t bit) noexcept {
  if (link.is_polled_) std::erase(polled_, &link);
  --links_;
  const auto peer = std::ranges::find(peers_, &doorbell, &Peer::doorbell);
  const auto [first, last] = peer->links.equal_range(bit);
  peer->links.erase(std::find_if(first, last, [&](const auto& entry) { return entry.second == &link; }));
  if (!peer->links.empty()) return;
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, doorbell.descriptor(), nullptr);
  peers_.erase(peer);
}

// Polling a few idle rings costs less than the doorbell would add to their next packets.
bool ShmPoller::has_many_links() const {
  constexpr std::size_t kFewLinks = 8;
  return links_ > kFewLinks;
}

void ShmPoller::answer(const Peer& peer) noexcept {
  peer.doorbell->answer([&](std::uint32_t bit) {
    for (auto [entry, last] = peer.links.equal_range(bit); entry != last; ++entry) schedule(*entry->second);
  });
}

// One poll takes a bounded time, however many peers and links there are.
std::size_t ShmPoller::poll(std::span<LinkEvent> events) noexcept {
  ++polls_;
  if (must_poll_all_) [[unlikely]] {
    for (const Peer& peer : peers_) answer(peer);
    const std::size_t count = poll_links(events, polled_.size());
    must_poll_all_ = count != 0;
    return count;
  }
  if (polled_.size() != links_) {
    if (++next_peer_ >= peers_.size()) next_peer_ = 0;
    answer(peers_[next_peer_]);
  }
  return poll_links(events, std::min(polled_.size(), kMaxEvents));
}

std::size_t ShmPoller::poll_links(std::span<LinkEvent> events, std::size_t most_links) noexcept {
  std::size_t count = 0;
  for (; most_links != 0 && count != events.size(); --most_links) {
    if (next_link_ >= polled_.size()) next_link_ = 0;
    Member& link = *polled_[next_link_++];
    if (const std::size_t reported = link.report(events.subspan(count))) {
      count += reported;
      note_event(link);
    } else if (has_many_links() && is_idle(link) && link.park()) {
      link.is_polled_ = false;
      polled_.erase(polled_.begin() + static_cast<std::ptrdiff_t>(--next_link_));
    }
  }
  return count;
}

void ShmPoller::note_event(Member& link) noexcept {
  const bool was_recent = polls_ - std::exchange(link.last_event_at_, polls_) < kPollsUntilIdle;
  link.events_in_a_row_ = was_recent ? std::min(link.events_in_a_row_ + 1, kEventsOfBusyLink) : 1;
  if (!has_many_links() || !is_idle(link)) link.unpark();
}

bool ShmPoller::is_idle(const Member& link) const {
  return link.events_in_a_row_ < kEventsOfBusyLink || polls_ - link.last_event_at_ >= kPollsUntilIdle;
}

bool ShmPoller::arm() noexcept {
  for (; !polled_.empty(); polled_.pop_back()) {
    if (!polled_.back()->park()) return false;
    polled_.back()->is_polled_ = false;
  }
  for (const Peer& peer : peers_) peer.doorbell->arm();
  must_poll_all_ = true;
  return true;
}

void ShmPoller::consume_events() noexcept {
  std::array<epoll_event, 32> ready;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled by the call
  const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
  for (const epoll_event& event : std::span(ready).first(static_cast<std::size_t>(std::max(count, 0)))) {
    static_cast<Doorbell*>(event.data.ptr)->consume_events();
  }
  must_poll_all_ = true;
}

}  // namespace cqpoll::detail
