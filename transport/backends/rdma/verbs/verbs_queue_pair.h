#pragma once

#include <array>

#include "transport/backends/rdma/verbs/port_choice.h"

namespace cqpoll::detail {

// What a peer needs in order to connect to a QP. These bytes are sent in the hello.
struct VerbsAddress {
  enum Flag : std::uint8_t { ethernet = 1, own_receives = 2 };

  std::uint32_t qpn = 0;
  std::uint32_t psn = 0;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::uint8_t flags = 0;
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t reads_served = 0;  // how many RDMA READs this side can serve at once

  // Throws Error if the bytes cannot be an address.
  static VerbsAddress parse(std::string_view bytes);
  // See nic::Port::affinity().
  int affinity_with(const ChosenPort& port) const;
};
static_assert(sizeof(VerbsAddress) == 32);

// A reliable connected queue pair.
class VerbsQueuePair final : public nic::QueuePair {
 public:
  VerbsQueuePair(std::shared_ptr<const ChosenPort> chosen_port, ibv_pd* pd, const Config& config);

  std::uint32_t number() const noexcept override { return qp_->qp_num; }
  std::string address() const override;
  LinkLimits connect(std::string_view peer_address) override;
  DrainState enter_error_state() noexcept override;
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_inline(const InlinePacket& packet) noexcept override;
  bool post_rma(const RmaRequest& rma) noexcept override;
  bool post_receive(const nic::Receive& receive) noexcept override;
  Error post_error() const override { return post_error_; }
  DrainState on_error_state() noexcept override;
  DrainState on_marker() noexcept override;
  DrainState on_last_wqe_reached() noexcept override;

 private:
  std::uint64_t work_id(nic::WorkId::Kind kind, std::uint32_t value = 0) const;
  void modify(ibv_qp_attr attributes, int mask);
  void fill_send(ibv_send_wr& request, std::uint32_t number, unsigned flags, std::span<ibv_sge> sges) const;
  bool post_requests(ibv_send_wr* requests) noexcept;
  bool note_post_error(const char* call, int error) noexcept;
  bool post_marker() noexcept;

  std::shared_ptr<const ChosenPort> port_;  // null once the QP is connected
  VerbsAddress address_;
  const std::chrono::nanoseconds peer_timeout_;
  const std::uint32_t first_psn_;
  const std::uint16_t serial_;
  QpHandle qp_;
  LinkLimits limits_;
  Error post_error_;
  bool is_in_error_state_ = false;
  bool receives_ended_;  // the QP has no SRQ, or will take no more receives from its SRQ
  bool marker_in_flight_ = false;
  bool marker_is_final_ = false;  // the latest marker was posted after the receives had ended
};

}  // namespace cqpoll::detail
