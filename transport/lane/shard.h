#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <unordered_map>
#include <vector>

#include "cqpoll/poller.h"
#include "runtime/system.h"
#include "transport/backend_api/link.h"

namespace cqpoll::detail {

// A transport's presence on one poller: it drains the queues that have links, hands each event to its endpoint, and
// then posts all that the handlers sent, in batches. The poller's alone, unless noted.
class Shard final : public Source {
 public:
  Shard(std::size_t index, PollerHandle poller, const TransportOptions& options);

  // Any thread.
  std::size_t index() const { return index_; }
  const PollerHandle& poller() const { return poller_; }
  // Odd while handlers may be running, and different in each such stretch.
  std::uint32_t busy_mark() const { return busy_mark_.load(); }
  // Has every endpoint look at its peer's silence. Ticks do not pile up, so a late poller does not blame its peers.
  static void post_tick(const std::shared_ptr<Shard>& shard);

  void add(std::shared_ptr<Endpoint> endpoint);
  // The endpoint lives to the end of the turn.
  void remove(Endpoint& endpoint);
  // A queue is polled while it has links. Not from inside drain().
  void add_link_on(const std::shared_ptr<Queue>& queue);
  void remove_link_on(const Queue& queue);

  void flush_later(Endpoint& endpoint) { to_flush_.push_back(&endpoint); }
  // Until its queue has a scratch block again, it is flushed in each turn, ahead of the others.
  void flush_when_fed(Endpoint& endpoint);
  // True once a turn. The first message need not wait for the turn's end; the rest are packed and posted together.
  bool has_head_start() const { return head_start_; }
  void take_head_start() { head_start_ = false; }
  std::size_t& reassembly_room() { return reassembly_room_; }
  void close_abandoned_endpoints();
  // Before and after handlers may run. Relaxed: only a watchdog reads it.
  void step_busy_mark() { busy_mark_.store(busy_mark_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return epoll_.get(); }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  void on_stop() noexcept override;

 private:
  struct Served {
    std::shared_ptr<Queue> queue;
    std::size_t links = 0;
  };

  static void dispatch(const LinkEvent& event);
  void flush();
  std::size_t do_chores();
  std::vector<std::shared_ptr<Endpoint>> all_endpoints() const;

  const std::size_t index_;
  const PollerHandle poller_;
  const UniqueFd epoll_;
  std::atomic<std::uint32_t> busy_mark_{0};
  std::atomic<bool> tick_is_posted_{false};

  std::vector<Served> served_;
  std::vector<Endpoint*> to_flush_;
  bool head_start_ = true;
  bool has_chores_ = false;
  std::array<LinkEvent, Queue::kMaxEvents> events_{};
  std::vector<Endpoint*> starved_;
  std::size_t reassembly_room_;
  std::unordered_map<Endpoint*, std::shared_ptr<Endpoint>> endpoints_;
  std::vector<std::shared_ptr<Endpoint>> removed_;
};

}  // namespace cqpoll::detail
