#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "transport/backends/rdma/receive_buffers.h"

namespace cqpoll::detail {

class RdmaLink;

// One poller's completion queues, their channel, and its receive buffers.
class RdmaQueue final : public Queue, public std::enable_shared_from_this<RdmaQueue> {
 public:
  // A completion queue, and how much of it no link has reserved.
  struct Completions {
    std::unique_ptr<nic::CompletionQueue> cq;
    std::size_t size = 0;
    std::size_t room = 0;
  };

  // What the options ask for, cut down to what the device can do.
  struct Depths {
    explicit Depths(const Device& device);
    std::size_t of_link() const { return send + nic::QueuePair::kMaxMarkers + own_receive; }

    std::uint32_t send = 0;
    std::uint32_t shared_receive = 0;
    std::uint32_t own_receive = 0;
  };

  RdmaQueue(std::shared_ptr<Device> device, PollerHandle poller);

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override {
    if (buffers_.needs_replenishing()) repost();
  }
  int descriptor() const noexcept override { return channel_->descriptor(); }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  std::optional<MemoryKey> key_of(const Block& block) noexcept override { return keys_.find(block); }
  void supply_scratch() override;

  // Any thread.
  Device& device() const { return *device_; }
  const PollerHandle& poller() const { return poller_; }
  const Depths& depths() const { return depths_; }
  std::size_t scratch_size() const { return reserved_scratch_[0]->capacity; }
  // After a failure, which may have cost it buffers, it takes no new link.
  bool is_spent() const { return is_spent_.load(); }
  void spend() { is_spent_.store(true); }
  void tell(nic::AsyncEvent news);
  // Room for every request of one link to flush at once, as an overrun would fail all links on the queue.
  Completions& reserve_room();
  void release_room(Completions& completions) noexcept;

  // The poller.
  void attach(RdmaLink& link);
  void detach(RdmaLink& link) noexcept;
  void report(LinkEvent::Kind kind, Endpoint* owner);
  LocalKeys& keys() { return keys_; }
  ReceiveBuffers& buffers() { return buffers_; }

 private:
  Completions& add_completions();
  RdmaLink* find_link(std::uint32_t number);
  std::size_t poll_one(nic::CompletionQueue& cq, std::span<LinkEvent> events);
  [[gnu::noinline]] std::size_t poll_several(std::span<LinkEvent> events);
  bool translate(const nic::Completion& completion, LinkEvent& event);
  std::size_t take_reports(std::span<LinkEvent> events);
  void hear(const nic::AsyncEvent& news);
  [[gnu::noinline]] void repost() noexcept;
  [[gnu::cold]] void give_up_on(const nic::CompletionQueue* only, const std::string& why);

  const std::shared_ptr<Device> device_;
  const PollerHandle poller_;
  const Depths depths_;
  LocalKeys keys_;
  std::array<BlockRef, 4> reserved_scratch_;
  const std::unique_ptr<nic::CompletionChannel> channel_;
  std::mutex completions_mutex_;
  std::list<Completions> completions_;
  ReceiveBuffers buffers_;
  std::atomic<bool> is_spent_{false};

  // The poller's.
  nic::CompletionQueue* sole_cq_ = nullptr;  // set while it is all that there is to poll
  std::vector<nic::CompletionQueue*> polled_;
  std::vector<const nic::CompletionQueue*> broken_;  // null stands for all
  std::size_t busiest_ = 0;
  std::size_t next_in_turn_ = 0;
  std::uint32_t polls_ = 0;
  bool must_sweep_ = false;
  std::unordered_map<std::uint32_t, RdmaLink*> links_;
  std::uint32_t last_number_ = 0;
  RdmaLink* last_link_ = nullptr;
  std::deque<LinkEvent> reports_;  // events that came from no completion
  std::array<nic::Completion, kMaxEvents> batch_{};
};

}  // namespace cqpoll::detail
