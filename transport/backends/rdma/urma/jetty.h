#pragma once

#include <atomic>

#include "transport/backends/rdma/urma/urma_queues.h"
#include "transport/backends/rdma/urma/urma_segments.h"

namespace cqpoll::detail {

// A jetty that has one peer, and a JFR of its own. In RC mode the jetty is bound to that peer; in RM mode each request
// names the peer.
class Jetty final : public nic::QueuePair {
 public:
  Jetty(const UrmaContext& context, const Config& config);
  ~Jetty() override;

  std::uint32_t number() const noexcept override { return jetty_->jetty_id.id; }
  const void* receive_queue_identity() const noexcept override { return receives_.get(); }
  std::string address() const override;
  LinkLimits connect(std::string_view peer_address) override;
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_inline(const InlinePacket& packet) noexcept override;
  bool post_rma(const RmaChain& chain) noexcept override;
  bool post_receive(const nic::Receive& receive) noexcept override { return receives_.post(receive, post_error_); }
  Error post_error() const override { return post_error_; }
  DrainState enter_error_state() noexcept override;
  DrainState on_marker() noexcept override;

 private:
  static void delete_jetty(urma_jetty_t* jetty) noexcept;
  void take_back_unbegun_requests() noexcept;
  urma_tp_type_t path() const;
  urma_transport_mode_t mode() const;
  void fill_request(urma_jfs_wr_t& request, urma_opcode_t opcode, std::uint32_t number) const;
  bool post_requests(urma_jfs_wr_t* requests) noexcept;

  const UrmaContext& context_;
  const std::uint16_t serial_;
  const unsigned kind_;  // see UrmaAddress::kind()
  // The order matters. These are destroyed from the bottom up: the imported peer, the jetty, its JFR, the segments.
  ImportedSegments segments_;
  Jfr receives_;
  UrmaHandle<urma_jetty_t, delete_jetty> jetty_;
  UrmaHandle<urma_target_jetty_t, urma_unimport_jetty> peer_;
  bool is_bound_ = false;
  urma_jetty_id_t peer_id_{};
  LinkLimits limits_;
  Error post_error_;
  // Atomic, because on_marker() sets it on the data poller and enter_error_state() reads it on another thread.
  std::atomic<bool> is_drained_{false};
};

}  // namespace cqpoll::detail
