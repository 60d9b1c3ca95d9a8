#pragma once

#include <array>

#include "transport/backends/rdma/verbs/port_choice.h"
#include "transport/backends/rdma/verbs/verbs_address.h"

namespace cqpoll::detail {

// Returns the QP's `timeout` attribute, which stands for 4.096 us * 2^code.
std::uint8_t ack_timeout_code(const TransportOptions& options);

// A reliable connected queue pair.
class VerbsQueuePair final : public nic::QueuePair {
 public:
  // `options` must outlive this object.
  VerbsQueuePair(std::shared_ptr<const ChosenPort> chosen_port, ibv_pd* pd, const TransportOptions& options,
                 const Config& config);

  std::uint32_t number() const noexcept override { return qp_->qp_num; }
  std::string address() const override;
  LinkLimits connect(std::string_view peer_address) override;
  DrainState enter_error_state() noexcept override;
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_inline(const InlinePacket& packet) noexcept override;
  bool post_rma(const RmaChain& chain) noexcept override;
  bool post_receive(const nic::Receive& receive) noexcept override;
  Error post_error() const override { return post_error_; }
  DrainState on_error_state() noexcept override;
  DrainState on_marker() noexcept override;
  DrainState on_last_wqe_reached() noexcept override;

 private:
  std::uint64_t work_id(nic::WorkId::Kind kind, std::uint32_t value = 0) const;
  void create(ibv_pd* pd, const Config& config);
  void modify(ibv_qp_attr attributes, int mask);
  void fill_send(ibv_send_wr& request, std::uint32_t number, unsigned flags, std::span<ibv_sge> sges) const;
  bool post_requests(ibv_send_wr* requests) noexcept;
  bool note_post_error(const char* call, int error) noexcept;
  DrainState post_marker(DrainState meanwhile) noexcept;

  std::shared_ptr<const ChosenPort> port_;  // null once the QP is connected
  VerbsAddress address_;
  const TransportOptions& options_;
  const std::uint8_t gid_index_;
  const std::uint32_t first_psn_;
  const std::uint16_t serial_;
  QpHandle qp_;
  LinkLimits limits_;
  Error post_error_;
  const bool has_own_receives_;
  const bool is_unframed_;
  const bool loses_markers_;
  bool is_in_error_state_ = false;
  bool receives_ended_;  // the QP has no SRQ, or will take no more receives from its SRQ
  bool marker_in_flight_ = false;
  bool marker_is_final_ = false;  // the latest marker was posted after the receives had ended
};

}  // namespace cqpoll::detail
