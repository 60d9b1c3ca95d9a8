#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "cqpoll/poller.h"
#include "transport/backend.h"
#include "transport/sender.h"

namespace cqpoll::detail {

// A transport's presence on one poller: it drains the queue, hands each event to its endpoint, and then posts all
// that the handlers sent, in batches. The poller's alone, but for poller() and queue().
class Shard final : public Source {
 public:
  Shard(PollerHandle poller, std::shared_ptr<Queue> queue) : poller_(std::move(poller)), queue_(std::move(queue)) {}

  const PollerHandle& poller() const { return poller_; }
  Queue& queue() const { return *queue_; }

  void add(std::shared_ptr<Endpoint> endpoint);
  // The endpoint lives to the end of the turn.
  void remove(Endpoint& endpoint);
  void flush_later(Endpoint& endpoint) { to_flush_.push_back(&endpoint); }
  // True once a turn. The first message need not wait for the turn's end; the rest are packed and posted together.
  bool take_head_start() { return std::exchange(head_start_, false); }
  void close_abandoned_endpoints();

  std::size_t drain(std::size_t budget) noexcept override;
  int descriptor() const noexcept override { return queue_->descriptor(); }
  bool arm() noexcept override { return queue_->arm(); }
  void consume_events() noexcept override { queue_->consume_events(); }
  void on_stop() noexcept override;

 private:
  static void dispatch(const LinkEvent& event);
  std::size_t flush();
  std::vector<std::shared_ptr<Endpoint>> all_endpoints() const;

  const PollerHandle poller_;
  const std::shared_ptr<Queue> queue_;
  std::array<LinkEvent, Queue::kMaxEvents> events_{};
  std::vector<Endpoint*> to_flush_;
  bool head_start_ = true;
  Workbench bench_;
  std::unordered_map<Endpoint*, std::shared_ptr<Endpoint>> endpoints_;
  std::vector<std::shared_ptr<Endpoint>> removed_;
};

}  // namespace cqpoll::detail
