#include "transport/shard.h"

#include <algorithm>
#include <thread>

#include "transport/endpoint.h"

namespace cqpoll::detail {

std::size_t Shard::drain(std::size_t budget) noexcept {
  const std::size_t count = queue_->poll(std::span(events_).first(std::min(budget, events_.size())));
  head_start_ = true;
  if (count == 0 && to_flush_.empty() && removed_.empty()) return 0;
  for (const LinkEvent& event : std::span(events_).first(count)) dispatch(event);
  const std::size_t flushed = flush();
  queue_->replenish();
  if (!removed_.empty()) [[unlikely]] {
    std::exchange(removed_, {});
  }
  return std::max(count, std::min<std::size_t>(flushed, 1));
}

void Shard::dispatch(const LinkEvent& event) {
  switch (event.kind) {
    case LinkEvent::Kind::received: return event.owner->on_packet(*BlockRef(event.buffer), event.value);
    case LinkEvent::Kind::sent: return event.owner->on_sent(event.value);
    case LinkEvent::Kind::failed: return event.owner->on_link_failure();
    case LinkEvent::Kind::flushed: return event.owner->on_flushed();
    case LinkEvent::Kind::drained: return event.owner->on_drained();
  }
}

// By index, as on_writable may send, and so add to the list. Credits and send slots put an end to that.
std::size_t Shard::flush() {
  std::size_t count = 0;
  while (count < to_flush_.size()) to_flush_[count++]->flush(bench_);
  to_flush_.clear();
  return count;
}

void Shard::add(std::shared_ptr<Endpoint> endpoint) {
  Endpoint* key = endpoint.get();
  endpoints_.emplace(key, std::move(endpoint));
}

void Shard::remove(Endpoint& endpoint) { removed_.push_back(std::move(endpoints_.extract(&endpoint).mapped())); }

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
  to_flush_.clear();
  std::exchange(removed_, {});
}

}  // namespace cqpoll::detail
