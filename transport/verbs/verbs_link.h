#pragma once

#include <bit>

#include "transport/ring.h"
#include "transport/verbs/verbs_queue.h"

namespace cqpoll::detail {

// A reliable connected queue pair on its poller's queues.
class VerbsLink final : public Link {
 public:
  explicit VerbsLink(std::shared_ptr<VerbsQueue> queue);

  std::string local_address() const override;
  void connect(std::string_view peer_address, std::uint32_t peer_buffer_size) override;
  LinkLimits limits() const override { return limits_; }
  std::shared_ptr<Queue> queue() const override { return queue_; }

  void attach(Endpoint& owner) override;
  void detach() noexcept override;
  std::uint32_t widen_window(std::uint32_t packets) noexcept override;
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_transfer(const Transfer& transfer) noexcept override;
  void shut_down() noexcept override;
  bool is_settled() const noexcept override { return is_flushed_ || is_hopeless_; }
  Error failure() const override { return failure_; }

  // For the queue, on the poller.
  std::uint32_t number() const { return qp_->qp_num; }
  // The queue pair's context: never the same for two links, unlike its number or address.
  const void* identity() const { return qp_->qp_context; }
  std::uint16_t serial() const { return serial_; }
  const ibv_cq* cq() const { return qp_->send_cq; }
  Endpoint* owner() const { return owner_; }

  void on_own_receive(LinkEvent& event);
  LinkEvent::Kind on_error(ibv_wc_status status, bool is_own_receive);
  LinkEvent::Kind on_marker();
  void on_last_receive();
  void fail(const Error& error);
  // No completion of this link will be seen again.
  void give_up(const Error& error);

 private:
  struct ReleaseRoom {
    VerbsQueue* queue;
    void operator()(VerbsQueue::Completions* completions) const { queue->release_room(*completions); }
  };

  bool has_own_receives() const { return queue_->srq() == nullptr; }
  std::uint64_t work_id(WorkId::Kind kind, std::uint32_t value = 0) const {
    return std::bit_cast<std::uint64_t>(WorkId{value, kind, serial_});
  }
  void create_queue_pair();
  void modify(ibv_qp_attr attributes, int mask);
  bool post_requests(ibv_send_wr* requests) noexcept;
  bool post_receive(BlockRef buffer);
  void post_marker();

  const std::shared_ptr<VerbsQueue> queue_;
  const std::unique_ptr<VerbsQueue::Completions, ReleaseRoom> room_;
  const std::uint32_t first_psn_;
  std::uint16_t serial_ = 0;
  std::vector<BlockRef> first_buffers_;  // until it is attached
  Ring<BlockRef> posted_;  // its own receives; declared before the queue pair, which must be destroyed first
  QpHandle qp_;
  LinkLimits limits_;

  Endpoint* owner_ = nullptr;
  Error failure_;
  std::uint32_t widened_by_ = 0;
  bool is_shut_down_ = false;
  bool receives_ended_ = false;
  bool marker_in_flight_ = false;
  bool marker_is_final_ = false;
  bool is_flushed_ = false;
  bool is_hopeless_ = false;
};

}  // namespace cqpoll::detail
