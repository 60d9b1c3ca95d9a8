#pragma once

#include <cstdint>
#include <memory>

#include "transport/backend.h"
#include "transport/verbs/verbs_queue.h"

namespace cqpoll::detail {

// A reliable connected queue pair on its poller's shared queues.
class VerbsLink final : public Link {
 public:
  explicit VerbsLink(std::shared_ptr<VerbsQueue> queue);

  std::string local_address() const override;
  void connect(std::string_view peer_address) override;
  LinkLimits limits() const override { return limits_; }
  void attach(Endpoint& owner) override;
  void detach() noexcept override { queue_->detach(*this); }
  bool post(std::span<const Packet> packets) noexcept override;
  void shut_down() noexcept override;
  Error failure() const override { return failure_; }

  // For the queue, on the poller.
  std::uint32_t number() const { return qp_->qp_num; }
  // The queue pair's context: never the same for two links, unlike its number or address.
  const void* identity() const { return qp_->qp_context; }
  const ibv_cq* cq() const { return qp_->send_cq; }
  Endpoint* owner() const { return owner_; }
  void note_failure(ibv_wc_status status);
  void fail(const Error& error);
  void on_last_receive();
  LinkEvent::Kind on_marker();

 private:
  struct ReleaseRoom {
    VerbsQueue* queue;
    void operator()(VerbsQueue::Completions* completions) const { queue->release_room(*completions); }
  };

  void create_queue_pair();
  void modify(ibv_qp_attr attributes, int mask);
  void post_marker();

  const std::shared_ptr<VerbsQueue> queue_;
  const std::unique_ptr<VerbsQueue::Completions, ReleaseRoom> room_;
  const std::uint32_t first_psn_;
  QpHandle qp_;
  LinkLimits limits_;
  Endpoint* owner_ = nullptr;
  Error failure_;
  bool is_shut_down_ = false;
  bool receives_ended_ = false;
  bool marker_in_flight_ = false;
  bool marker_is_final_ = false;
};

}  // namespace cqpoll::detail
