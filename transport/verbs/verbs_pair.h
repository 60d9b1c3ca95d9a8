#pragma once

#include <array>

#include "transport/verbs/port_choice.h"

namespace cqpoll::detail {

// What a peer needs in order to connect, as it travels in the hello.
struct VerbsAddress {
  enum Flag : std::uint8_t { ethernet = 1, own_receives = 2 };

  std::uint32_t qpn = 0;
  std::uint32_t psn = 0;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::uint8_t flags = 0;
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t reads_served = 0;  // at once

  // Throws Error.
  static VerbsAddress parse(std::string_view bytes);
  int affinity_with(const ChosenPort& port) const;
};
static_assert(sizeof(VerbsAddress) == 32);

// A reliable connected queue pair.
class VerbsPair final : public driver::Pair {
 public:
  VerbsPair(const ChosenPort& port, ibv_pd* pd, const Parts& parts);

  std::uint32_t number() const noexcept override { return qp_->qp_num; }
  std::string address() const override;
  LinkLimits connect(std::string_view peer_address) override;
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_small(const SmallPacket& packet) noexcept override;
  bool post_transfer(const Transfer& transfer) noexcept override;
  bool post_receive(const driver::Receive& receive) noexcept override;
  Error refusal() const override { return refusal_; }
  Flush shut_down() noexcept override;
  Flush on_marker() noexcept override;
  Flush on_last_receive() noexcept override;

 private:
  std::uint64_t work_id(driver::WorkId::Kind kind, std::uint32_t value = 0) const;
  void modify(ibv_qp_attr attributes, int mask);
  void begin_send(ibv_send_wr& request, std::uint32_t number, unsigned flags, std::span<ibv_sge> sges) const;
  bool post_requests(ibv_send_wr* requests) noexcept;
  bool note_refusal(const char* call, int error) noexcept;
  bool post_marker() noexcept;

  const ChosenPort& port_;
  const std::chrono::nanoseconds peer_timeout_;
  const std::uint32_t first_psn_;
  const std::uint16_t serial_;
  QpHandle qp_;
  LinkLimits limits_;
  Error refusal_;
  bool is_shut_down_ = false;
  bool receives_ended_;
  bool marker_in_flight_ = false;
  bool marker_is_final_ = false;
};

}  // namespace cqpoll::detail
