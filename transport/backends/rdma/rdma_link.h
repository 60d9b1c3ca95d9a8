#pragma once

#include <mutex>

#include "transport/backends/rdma/rdma_poller.h"
#include "transport/backends/rdma/unframed_pool_share.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// A QP or a jetty that completes on the CQs of an RdmaPoller.
class RdmaLink final : public Link, RdmaPoller::Member {
 public:
  // Throws Error.
  RdmaLink(std::shared_ptr<RdmaPoller> poller, const Path& path);
  ~RdmaLink() override;

  std::string local_address() const override { return qp_->address(); }
  void connect(const LinkPeer& peer) override;
  LinkLimits limits() const override { return limits_; }
  std::shared_ptr<LinkPoller> poller() const override { return poller_; }
  void attach(void* context) override;
  void detach() noexcept override;
  std::uint64_t take_credits() noexcept override { return std::exchange(credits_, 0); }
  std::uint32_t add_receives(std::uint32_t packets) noexcept override;
  std::uint32_t reserve_send_depth(std::uint32_t wanted) noexcept override;
  bool post(std::span<const Packet> packets) noexcept override { return qp_->post(packets); }
  bool post_inline(const InlinePacket& packet) noexcept override { return qp_->post_inline(packet); }
  bool post_rma(const RmaChain& chain) noexcept override;
  void begin_drain() noexcept override;
  bool may_be_destroyed() const noexcept override;
  bool may_use_memory() const noexcept override;
  void stop_waiting_for_drain() noexcept override;
  Error failure() const override { return failure_ ? failure_ : qp_->post_error(); }
  std::optional<std::uint32_t> denied_request() const noexcept override { return denied_request_; }
  Error outage() const override;

 private:
  using DrainState = nic::QueuePair::DrainState;

  struct ReleaseCqes {
    RdmaPoller* poller;
    std::uint32_t further_cqes = 0;  // beyond those of an idle link
    void operator()(RdmaPoller::CqSlot* slot) const {
      slot->free_cqes += further_cqes;
      poller->release_cqes(*slot);
    }
  };

  // Shared with the job that puts the QP into the error state.
  struct DrainJob {
    std::mutex mutex;
    RdmaLink* link = nullptr;  // guarded by the mutex; null once the link has been destroyed
  };

  std::uint32_t qp_number() const override { return qp_->number(); }
  const void* identity() const override { return reinterpret_cast<const void*>(identity_); }
  const void* receive_queue_identity() const override { return qp_->receive_queue_identity(); }
  nic::CompletionQueue* cq() const override { return cq_slot_->cq.get(); }
  bool on_completion(const nic::Completion& completion, LinkEvent& event) override;
  void on_async_event(nic::AsyncEvent::Kind kind, const Error& error) override;
  void fail(const Error& error) override;
  void on_cq_lost(const Error& error) override;

  bool has_own_receives() const { return poller_->depths().own_receive != 0; }
  std::uint16_t serial() const { return static_cast<std::uint16_t>(identity_); }
  bool post_receive(BlockRef buffer);
  void on_own_receive(LinkEvent& event);
  LinkEvent::Kind on_marker();
  void note_failure(const Error& error);
  void enter_error_state_and_tell_poller() const;
  void on_error_state(DrainState state);
  void advance_drain(DrainState state);
  void note_send_completion(std::uint32_t number);
  bool is_drained() const;

  const std::shared_ptr<RdmaPoller> poller_;
  std::unique_ptr<RdmaPoller::CqSlot, ReleaseCqes> cq_slot_;
  const std::uintptr_t identity_;
  const UnframedPoolShare pool_share_;
  std::vector<BlockRef> first_buffers_;  // for the link's own receive queue; attach() posts them
  Ring<BlockRef> posted_buffers_;        // declared before the QP, which must be destroyed first
  std::unique_ptr<nic::QueuePair> qp_;
  const std::shared_ptr<DrainJob> drain_job_ = std::make_shared<DrainJob>();
  LinkLimits limits_;
  Error failure_;
  std::uint32_t added_receives_ = 0;
  std::uint64_t credits_ = 0;                         // from the immediates of an unframed link
  std::optional<std::uint32_t> last_unfinished_rma_;  // the request's number
  std::optional<std::uint32_t> denied_request_;
  // How far the device has come. A device that fails may get ahead of begin_drain(), so that call is noted apart.
  DrainState drain_ = DrainState::not_drained;
  bool has_begun_drain_ = false;
  bool is_in_error_state_ = false;
};

}  // namespace cqpoll::detail
