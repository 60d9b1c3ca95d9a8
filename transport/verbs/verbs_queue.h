#pragma once

#include <deque>
#include <list>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "transport/verbs/receive_buffers.h"

namespace cqpoll::detail {

class VerbsLink;

// One poller's completion queues, their channel, and its receive buffers.
class VerbsQueue final : public Queue, public std::enable_shared_from_this<VerbsQueue> {
 public:
  // A completion queue, and how much of it no link has reserved.
  struct Completions {
    CqHandle cq;
    std::size_t room = 0;
  };

  // An asynchronous event. `subject` is only compared, as the object may be gone.
  struct News {
    ibv_event_type type{};
    std::uint32_t qpn = 0;
    const void* subject = nullptr;
  };

  // What the options ask for, cut down to what the device can do.
  struct Depths {
    explicit Depths(const VerbsDevice& device);
    std::size_t of_link() const { return send + 1 + own_receive; }  // and the marker

    std::uint32_t send = 0;
    std::uint32_t shared_receive = 0;
    std::uint32_t own_receive = 0;
  };

  VerbsQueue(std::shared_ptr<VerbsDevice> device, PollerHandle poller);

  std::size_t poll(std::span<LinkEvent> events) noexcept override;
  void replenish() noexcept override;
  int descriptor() const noexcept override { return channel_->fd; }
  bool arm() noexcept override;
  void consume_events() noexcept override;
  bool can_send_from(const Block& block) noexcept override { return keys_.find(block).has_value(); }
  BlockRef take_scratch() override;

  // Any thread.
  VerbsDevice& device() const { return *device_; }
  const Depths& depths() const { return depths_; }
  std::size_t scratch_size() const { return reserved_scratch_[0]->capacity; }
  ibv_srq* srq() const { return buffers_.srq(); }
  // After a failure, which may have cost it buffers, it takes no new link.
  bool is_spent() const { return is_spent_.load(); }
  void tell(News news);
  // Room for every request of one link to flush at once, as an overrun would fail all links on the queue.
  Completions& reserve_room();
  void release_room(Completions& completions) noexcept;

  // The poller.
  void attach(VerbsLink& link, ibv_cq* cq);
  void detach(VerbsLink& link) noexcept;
  void report(LinkEvent::Kind kind, Endpoint* owner);
  LocalKeys& keys() { return keys_; }
  ReceiveBuffers& buffers() { return buffers_; }

 private:
  Completions& add_completions();
  VerbsLink* find_link(std::uint32_t qpn);
  std::size_t poll_one(ibv_cq* cq, std::span<LinkEvent> events);
  std::size_t poll_several(std::span<LinkEvent> events);
  bool translate(const ibv_wc& completion, LinkEvent& event);
  bool translate_rare(const ibv_wc& completion, VerbsLink& link, LinkEvent& event);
  std::size_t take_reports(std::span<LinkEvent> events);
  void hear(const News& news);
  void give_up_on(const ibv_cq* only, const Error& error);

  const std::shared_ptr<VerbsDevice> device_;
  const PollerHandle poller_;
  const Depths depths_;
  LocalKeys keys_;
  std::array<BlockRef, 4> reserved_scratch_;
  const ChannelHandle channel_;
  ReceiveBuffers buffers_;
  std::atomic<bool> is_spent_{false};

  std::mutex completions_mutex_;
  std::list<Completions> completions_;

  // The poller's.
  ibv_cq* sole_cq_ = nullptr;  // set while it is all that there is to poll
  std::vector<ibv_cq*> polled_;
  std::vector<const ibv_cq*> broken_;  // null stands for all
  std::size_t busiest_ = 0;
  std::size_t next_in_turn_ = 0;
  std::uint32_t polls_ = 0;
  bool must_sweep_ = false;
  std::unordered_map<std::uint32_t, VerbsLink*> links_;
  std::uint32_t last_qpn_ = 0;
  VerbsLink* last_link_ = nullptr;
  std::deque<LinkEvent> reports_;  // events that came from no completion
  std::array<ibv_wc, kMaxEvents> batch_{};
};

}  // namespace cqpoll::detail
