#include "transport/verbs/verbs_link.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <random>

#include "runtime/system.h"
#include "transport/wire.h"

namespace cqpoll::detail {
namespace {

struct LinkAddress {
  std::uint32_t qpn;
  std::uint32_t psn;
  std::uint16_t lid;
  std::uint8_t mtu;
  std::uint8_t is_ethernet;
  std::array<std::uint8_t, 16> gid;
};
static_assert(sizeof(LinkAddress) == 28);

constexpr std::uint32_t k24Bits = 0xff'ffff;
constexpr std::uint8_t kRetries = 6;  // Soft-RoCE takes 7 to mean for ever
constexpr std::uint8_t kRetryRnrForEver = 7;
constexpr std::uint8_t kRnrPause = 6;  // 0.08 ms; 0 would mean 655 ms

// A request is tried 7 times, 4.096 us * 2^code apart. That is to fit in the peer timeout, but be neither so short
// that a busy network fails it (4 ms) nor so long that a lost packet stalls it (268 ms).
std::uint8_t ack_timeout_code(std::chrono::nanoseconds peer_timeout) {
  const auto units = static_cast<std::uint64_t>(peer_timeout.count()) / (kRetries + 1) / 4096;
  return static_cast<std::uint8_t>(std::clamp(static_cast<int>(std::bit_width(units)) - 1, 10, 16));
}

}  // namespace

// A random first sequence number keeps out packets that were meant for an earlier queue pair of the same number.
VerbsLink::VerbsLink(std::shared_ptr<VerbsQueue> queue)
    : queue_(std::move(queue)),
      room_(&queue_->reserve_room(), {queue_.get()}),
      first_psn_(std::random_device()() & k24Bits) {
  create_queue_pair();
  modify({.qp_state = IBV_QPS_INIT, .port_num = queue_->device().port().number},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

void VerbsLink::create_queue_pair() {
  static std::atomic<std::uintptr_t> links_made{0};
  const VerbsDevice& device = queue_->device();
  const std::size_t wanted_sge = device.options().max_sge != 0 ? device.options().max_sge : Packet::kMaxSegments;
  limits_.max_segments = static_cast<std::uint32_t>(
      std::min({wanted_sge, Packet::kMaxSegments, static_cast<std::size_t>(device.port().device.max_sge)}));

  // No verb tells the inline limit. More than 128 would widen every entry of the send queue for little gain.
  for (const std::uint32_t max_inline : {128U, 64U, 0U}) {
    ibv_qp_init_attr wanted{.qp_context = reinterpret_cast<void*>(++links_made),
                            .send_cq = room_->cq.get(),
                            .recv_cq = room_->cq.get(),
                            .srq = queue_->srq(),
                            .cap = {.max_send_wr = static_cast<std::uint32_t>(device.options().sq_size + 1),
                                    .max_send_sge = limits_.max_segments,
                                    .max_inline_data = max_inline},
                            .qp_type = IBV_QPT_RC};
    qp_.reset(ibv_create_qp(device.pd(), &wanted));
    limits_.max_inline = std::min(wanted.cap.max_inline_data, 256U);
    if (qp_ || errno != EINVAL) break;
  }
  made_by("ibv_create_qp", qp_.get());
}

void VerbsLink::modify(ibv_qp_attr attributes, int mask) {
  if (const int error = ibv_modify_qp(qp_.get(), &attributes, mask | IBV_QP_STATE)) {
    throw verbs_failure("ibv_modify_qp", error);
  }
}

std::string VerbsLink::local_address() const {
  const ChosenPort& port = queue_->device().port();
  const LinkAddress address{number(),
                            first_psn_,
                            port.attributes.lid,
                            static_cast<std::uint8_t>(port.attributes.active_mtu),
                            port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET,
                            load<decltype(LinkAddress::gid)>(port.gid.gid.raw)};
  return {reinterpret_cast<const char*>(&address), sizeof(address)};
}

void VerbsLink::connect(std::string_view peer_address) {
  const LinkAddress peer =
      peer_address.size() >= sizeof(LinkAddress) ? load<LinkAddress>(peer_address.data()) : LinkAddress{};
  if (peer.mtu < IBV_MTU_256 || peer.mtu > IBV_MTU_4096 || peer.qpn > k24Bits || peer.psn > k24Bits) {
    throw Error(Errc::protocol_error, "the peer's hello has an impossible verbs address");
  }
  const ChosenPort& port = queue_->device().port();
  const bool is_ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  if (is_ethernet != (peer.is_ethernet != 0))
    throw Error(Errc::refused, "one side is on RoCE, and the other on InfiniBand");

  ibv_ah_attr path{.dlid = peer.lid, .port_num = port.number};
  if (is_ethernet || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    path.is_global = 1;
    path.grh = {.dgid = load<ibv_gid>(peer.gid.data()),
                .sgid_index = static_cast<std::uint8_t>(port.gid.gid_index),
                .hop_limit = 64};
  }
  modify(
      {.qp_state = IBV_QPS_RTR,
       .path_mtu = std::min(port.attributes.active_mtu, static_cast<ibv_mtu>(peer.mtu)),
       .rq_psn = peer.psn,
       .dest_qp_num = peer.qpn,
       .ah_attr = path,
       .min_rnr_timer = kRnrPause},
      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = first_psn_,
          .timeout = ack_timeout_code(queue_->device().options().peer_timeout),
          .retry_cnt = kRetries,
          .rnr_retry = kRetryRnrForEver},
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void VerbsLink::attach(Endpoint& owner) {
  owner_ = &owner;
  queue_->attach(*this, room_->cq.get());
}

bool VerbsLink::post(std::span<const Packet> packets) noexcept try {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only what a SEND needs is filled in, as this is the hot path
  std::array<ibv_send_wr, Packet::kMaxBatch> requests;
  std::array<ibv_sge, Packet::kMaxBatch * Packet::kMaxSegments> sges;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  ibv_send_wr* request = requests.data();
  ibv_sge* sge = sges.data();
  for (const Packet& packet : packets) {
    request->wr_id = std::bit_cast<std::uint64_t>(WorkId{packet.number, WorkId::Kind::send});
    request->next = &packet != &packets.back() ? request + 1 : nullptr;
    request->sg_list = sge;
    request->num_sge = static_cast<int>(packet.segment_count);
    request->opcode = IBV_WR_SEND;
    request->send_flags = (packet.is_inline ? IBV_SEND_INLINE : 0) | (packet.signal ? IBV_SEND_SIGNALED : 0);
    ++request;
    for (const Segment& segment : std::span(packet.segments.data(), packet.segment_count)) {
      *sge++ = {reinterpret_cast<std::uintptr_t>(segment.data), segment.length,
                packet.is_inline ? 0 : queue_->key_of(segment.region)};
    }
  }
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(qp_.get(), requests.data(), &refused))
    throw verbs_failure("ibv_post_send", error);
  return true;
} catch (const Error& error) {
  if (!failure_) failure_ = error;
  return false;
}

// The error state flushes the sends, and a marker posted then completes behind all that had arrived. But the device
// may still take a buffer from the shared queue until it says otherwise; only a marker posted after that is final.
void VerbsLink::shut_down() noexcept {
  if (std::exchange(is_shut_down_, true)) return;
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE);
  post_marker();
}

void VerbsLink::on_last_receive() {
  receives_ended_ = true;
  if (!is_shut_down_) return queue_->report({LinkEvent::Kind::failed, 0, owner_, nullptr});
  if (!marker_in_flight_) post_marker();
}

LinkEvent::Kind VerbsLink::on_marker() {
  marker_in_flight_ = false;
  if (marker_is_final_) return LinkEvent::Kind::drained;
  if (receives_ended_) post_marker();
  return LinkEvent::Kind::flushed;
}

void VerbsLink::post_marker() {
  marker_in_flight_ = true;
  marker_is_final_ = receives_ended_;
  ibv_send_wr marker{.wr_id = std::bit_cast<std::uint64_t>(WorkId{0, WorkId::Kind::marker}),
                     .opcode = IBV_WR_SEND,
                     .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* refused = nullptr;
  ibv_post_send(qp_.get(), &marker, &refused);  // if this fails, the caller's deadline ends the wait
}

void VerbsLink::note_failure(ibv_wc_status status) {
  if (failure_ || status == IBV_WC_WR_FLUSH_ERR) return;
  const bool unreachable = status == IBV_WC_RETRY_EXC_ERR;
  failure_ = Error(unreachable ? Errc::peer_lost : Errc::device_failure,
                   std::string(ibv_wc_status_str(status)) + (unreachable ? "; the peer is dead or unreachable" : ""));
}

void VerbsLink::fail(const Error& error) {
  if (!failure_) failure_ = error;
  if (!is_shut_down_) queue_->report({LinkEvent::Kind::failed, 0, owner_, nullptr});
}

}  // namespace cqpoll::detail
