#include "transport/lane/shard.h"

#include <sys/epoll.h>

#include <algorithm>
#include <thread>

#include "transport/connection/endpoint.h"

namespace cqpoll::detail {

Shard::Shard(std::size_t index, PollerHandle poller, const TransportOptions& options)
    : index_(index),
      poller_(std::move(poller)),
      epoll_(::epoll_create1(EPOLL_CLOEXEC), "epoll_create"),
      reassembly_room_(options.reassembly_bytes) {}

std::size_t Shard::drain(std::size_t budget) noexcept {
  std::size_t work = 0;
  head_start_ = true;
  for (const Served& served : served_) {
    const std::size_t count = served.queue->poll({events_.data(), std::min(budget, events_.size())});
    if (count == 0) continue;
    step_busy_mark();
    for (const LinkEvent& event : std::span(events_.data(), count)) dispatch(event);
    if (!to_flush_.empty()) flush();
    served.queue->replenish();
    step_busy_mark();
    work += count;
  }
  if (has_chores_ || !to_flush_.empty()) [[unlikely]] {
    work += do_chores();
  }
  return work;
}

void Shard::dispatch(const LinkEvent& event) {
  if (event.kind == LinkEvent::Kind::received) [[likely]] {
    return event.owner->on_packet(event);
  }
  switch (event.kind) {
    case LinkEvent::Kind::sent: return event.owner->on_sent(event.value);
    case LinkEvent::Kind::flushed: return event.owner->on_flushed();
    case LinkEvent::Kind::drained: return event.owner->on_drained();
    default: return event.owner->on_link_failure();
  }
}

// By index, as on_writable may send, and so add to the list. Credits and send slots put an end to that.
void Shard::flush() {
  if (!starved_.empty()) [[unlikely]] {
    std::rotate(starved_.begin(), starved_.begin() + 1, starved_.end());  // or the first would take all, every time
    to_flush_.insert(to_flush_.begin(), starved_.begin(), starved_.end());
    starved_.clear();
  }
  std::size_t index = 0;
  while (index < to_flush_.size()) to_flush_[index++]->flush();
  to_flush_.clear();
}

std::size_t Shard::do_chores() {
  const std::size_t asked = to_flush_.size();
  const std::size_t starved = starved_.size();
  step_busy_mark();
  flush();
  step_busy_mark();
  has_chores_ = !starved_.empty();
  std::erase_if(served_, [this](const Served& served) {
    if (served.links != 0) return false;
    served.queue->bench.scratch.reset();
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, served.queue->descriptor(), nullptr);
    return true;
  });
  std::exchange(removed_, {});
  return asked != 0 || starved_.size() < starved ? 1 : 0;
}

void Shard::flush_when_fed(Endpoint& endpoint) {
  starved_.push_back(&endpoint);
  has_chores_ = true;
}

bool Shard::arm() noexcept {
  return std::ranges::all_of(served_, [](const Served& served) { return served.queue->arm(); });
}

void Shard::consume_events() noexcept {
  for (const Served& served : served_) served.queue->consume_events();
}

void Shard::add_link_on(const std::shared_ptr<Queue>& queue) {
  if (const auto found = std::ranges::find(served_, queue, &Served::queue); found != served_.end()) {
    ++found->links;
    return;
  }
  epoll_event event{EPOLLIN, {}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, queue->descriptor(), &event) != 0)
    throw system_failure("cannot wait on the device");
  served_.push_back({queue, 1});
}

void Shard::remove_link_on(const Queue& queue) {
  for (Served& served : served_) served.links -= served.queue.get() == &queue ? 1 : 0;
  has_chores_ = true;
}

void Shard::add(std::shared_ptr<Endpoint> endpoint) {
  Endpoint* key = endpoint.get();
  endpoints_.emplace(key, std::move(endpoint));
}

void Shard::remove(Endpoint& endpoint) {
  removed_.push_back(std::move(endpoints_.extract(&endpoint).mapped()));
  std::erase(starved_, &endpoint);
  has_chores_ = true;
}

// A tick calls no handler, and removes no endpoint.
void Shard::post_tick(const std::shared_ptr<Shard>& shard) {
  if (shard->tick_is_posted_.exchange(true)) return;
  shard->poller_.post([shard] {
    shard->tick_is_posted_.store(false);
    for (const auto& entry : shard->endpoints_) entry.first->tick();
  });
}

std::vector<std::shared_ptr<Endpoint>> Shard::all_endpoints() const {
  std::vector<std::shared_ptr<Endpoint>> all;
  all.reserve(endpoints_.size());
  for (const auto& entry : endpoints_) all.push_back(entry.second);
  return all;
}

void Shard::close_abandoned_endpoints() {
  for (const auto& endpoint : all_endpoints()) endpoint->close_if_abandoned();
}

void Shard::on_stop() noexcept {
  constexpr std::chrono::milliseconds kLongestFlush{500};  // a healthy device takes microseconds
  flush();
  const std::vector<std::shared_ptr<Endpoint>> endpoints = all_endpoints();
  for (const auto& endpoint : endpoints) endpoint->begin_stop();
  const auto deadline = std::chrono::steady_clock::now() + kLongestFlush;
  for (const auto& endpoint : endpoints) {
    while (endpoint->is_flushing() && std::chrono::steady_clock::now() < deadline) {
      if (drain(events_.size()) == 0) std::this_thread::yield();
    }
  }
  for (const auto& endpoint : endpoints) endpoint->on_stop();
  do_chores();
}

}  // namespace cqpoll::detail
