#pragma once

#include <mutex>

#include "transport/backends/rdma/rdma_poller.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// A queue pair or jetty on its poller's queues.
class RdmaLink final : public Link {
 public:
  explicit RdmaLink(std::shared_ptr<RdmaQueue> queue);
  ~RdmaLink() override;

  std::string local_address() const override { return pair_->address(); }
  void connect(std::string_view peer_address, std::uint32_t peer_buffer_size) override;
  LinkLimits limits() const override { return limits_; }
  std::shared_ptr<Queue> queue() const override { return queue_; }
  void attach(Endpoint& owner) override;
  void detach() noexcept override;
  std::uint32_t widen_window(std::uint32_t packets) noexcept override;
  bool post(std::span<const Packet> packets) noexcept override { return pair_->post(packets); }
  bool post_inline(const InlinePacket& packet) noexcept override { return pair_->post_inline(packet); }
  bool post_rma(const RmaRequest& transfer) noexcept override { return pair_->post_rma(transfer); }
  void begin_drain() noexcept override;
  bool is_settled() const noexcept override { return flush_ != DrainState::draining; }
  bool may_use_memory() const noexcept override { return flush_ == DrainState::draining || flush_ == DrainState::lost; }
  void abandon() noexcept override;
  Error failure() const override { return failure_ ? failure_ : pair_->post_error(); }

  // For the queue, on the poller.
  std::uint32_t number() const { return pair_->number(); }
  const void* identity() const { return reinterpret_cast<const void*>(identity_); }
  nic::CompletionQueue* cq() const { return room_->cq.get(); }
  Endpoint* owner() const { return owner_; }
  // Any completion but a shared receive that succeeded. Returns false if the owner need not hear of it.
  [[gnu::noinline]] bool translate(const nic::Completion& completion, LinkEvent& event);
  void hear(nic::AsyncEvent::Kind kind, const Error& error);
  void fail(const Error& error);
  // No completion of this link will be seen again.
  void give_up(const Error& error);

 private:
  using DrainState = nic::QueuePair::DrainState;

  struct ReleaseRoom {
    RdmaQueue* queue;
    void operator()(RdmaQueue::Completions* completions) const { queue->release_room(*completions); }
  };

  // Shared with the tasks of a shut-down that is done off the poller.
  struct Errand {
    std::mutex mutex;
    RdmaLink* link = nullptr;  // under the mutex; null once it is destroyed
  };

  bool shut_down_elsewhere();
  bool has_own_receives() const { return queue_->depths().own_receive != 0; }
  std::uint16_t serial() const { return static_cast<std::uint16_t>(identity_); }
  bool post_receive(BlockRef buffer);
  void on_own_receive(LinkEvent& event);
  void note_failure(const Error& error);
  void advance(DrainState flush);
  bool is_drained() const;

  const std::shared_ptr<RdmaQueue> queue_;
  const std::unique_ptr<RdmaQueue::Completions, ReleaseRoom> room_;
  const std::uintptr_t identity_;
  std::vector<BlockRef> first_buffers_;  // until it is attached
  Ring<BlockRef> posted_;                // its own receives; declared before the pair, which must be destroyed first
  std::unique_ptr<nic::QueuePair> pair_;
  std::shared_ptr<Errand> errand_;
  LinkLimits limits_;
  Endpoint* owner_ = nullptr;
  Error failure_;
  std::uint32_t widened_by_ = 0;
  bool is_shut_down_ = false;
  DrainState flush_ = DrainState::draining;
};

}  // namespace cqpoll::detail
