#include "transport/verbs/verbs_link.h"

#include <algorithm>
#include <bit>

#include "transport/random.h"
#include "transport/wire.h"

namespace cqpoll::detail {
namespace {

constexpr std::uint8_t kRetries = 6;  // Soft-RoCE takes 7 to mean for ever
constexpr std::uint8_t kRetryRnrForEver = 7;
constexpr std::uint8_t kRnrPause = 6;  // 0.08 ms; 0 would mean 655 ms
constexpr int kReadsAtOnce = 16;

// A request is tried 7 times, 4.096 us * 2^code apart. That is to fit in the peer timeout, but be neither so short
// that a busy network fails it (4 ms) nor so long that a lost packet stalls it (268 ms).
std::uint8_t ack_timeout_code(std::chrono::nanoseconds peer_timeout) {
  const auto units = static_cast<std::uint64_t>(peer_timeout.count()) / (kRetries + 1) / 4096;
  return static_cast<std::uint8_t>(std::clamp(static_cast<int>(std::bit_width(units)) - 1, 10, 16));
}

std::uint8_t reads_served(const ChosenPort& port) {
  return static_cast<std::uint8_t>(std::min(port.device.max_qp_rd_atom, kReadsAtOnce));
}

}  // namespace

// A random first sequence number keeps out packets that were meant for an earlier queue pair of the same number.
VerbsLink::VerbsLink(std::shared_ptr<VerbsQueue> queue)
    : queue_(std::move(queue)), room_(&queue_->reserve_room(), {queue_.get()}), first_psn_(random_bits() & 0xff'ffff) {
  VerbsDevice& device = queue_->device();
  while (has_own_receives() && first_buffers_.size() < kFirstWindow + kSparePackets) {
    first_buffers_.push_back(device.reserve_block(device.options().buffer_size));
  }
  create_queue_pair();
  // These rights open nothing by themselves: only exposed memory has a remote key.
  modify({.qp_state = IBV_QPS_INIT,
          .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
          .port_num = device.port().number},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

void VerbsLink::create_queue_pair() {
  static std::atomic<std::uintptr_t> links_made{0};
  const std::uintptr_t identity = ++links_made;
  serial_ = static_cast<std::uint16_t>(identity);
  const VerbsDevice& device = queue_->device();
  const VerbsQueue::Depths& depths = queue_->depths();
  const std::size_t wanted_sge = device.options().max_sge != 0 ? device.options().max_sge : Packet::kMaxSegments;
  limits_.max_segments = static_cast<std::uint32_t>(
      std::min({wanted_sge, Packet::kMaxSegments, static_cast<std::size_t>(device.port().device.max_sge)}));
  limits_.send_depth = depths.send;

  // No verb tells the inline limit. More than 128 would widen every entry of the send queue for little gain.
  for (const std::uint32_t max_inline : {128U, 64U, 0U}) {
    ibv_qp_init_attr wanted{
        .qp_context = reinterpret_cast<void*>(identity),
        .send_cq = room_->cq.get(),
        .recv_cq = room_->cq.get(),
        .srq = queue_->srq(),
        .cap = {depths.send + 1, depths.own_receive, limits_.max_segments, has_own_receives() ? 1U : 0U, max_inline},
        .qp_type = IBV_QPT_RC};
    qp_.reset(ibv_create_qp(device.pd(), &wanted));
    limits_.max_inline = std::min(wanted.cap.max_inline_data, 256U);
    if (qp_ || errno != EINVAL) break;
  }
  made_by("ibv_create_qp", qp_.get());
}

void VerbsLink::modify(ibv_qp_attr attributes, int mask) {
  if (const int error = ibv_modify_qp(qp_.get(), &attributes, mask | IBV_QP_STATE))
    throw verbs_failure("ibv_modify_qp", error);
}

std::string VerbsLink::local_address() const {
  const ChosenPort& port = queue_->device().port();
  const int flags = (port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? VerbsAddress::ethernet : 0) |
                    (has_own_receives() ? VerbsAddress::own_receives : 0);
  return bytes_of(VerbsAddress{number(), first_psn_, port.attributes.lid,
                               static_cast<std::uint8_t>(port.attributes.active_mtu), static_cast<std::uint8_t>(flags),
                               load<decltype(VerbsAddress::gid)>(port.gid.gid.raw), reads_served(port)});
}

void VerbsLink::connect(std::string_view peer_address, std::uint32_t peer_buffer_size) {
  const VerbsAddress peer = VerbsAddress::parse(peer_address);
  const ChosenPort& port = queue_->device().port();
  if (queue_->device().affinity(peer_address) < 0)
    throw Error(Errc::refused, "one side is on RoCE, and the other on InfiniBand");
  const auto reads = static_cast<std::uint8_t>(
      std::min<std::int64_t>({peer.reads_served, port.device.max_qp_init_rd_atom, kReadsAtOnce}));
  limits_.packet_bytes =
      std::min({peer_buffer_size, port.attributes.max_msg_sz, static_cast<std::uint32_t>(queue_->scratch_size())});
  limits_.peer_has_only_spares = (peer.flags & VerbsAddress::own_receives) != 0;
  limits_.transfer_bytes = reads != 0 ? std::min(port.attributes.max_msg_sz, 1U << 20) : 0;

  ibv_ah_attr path{.dlid = peer.lid, .port_num = port.number};
  if (port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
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
       .max_dest_rd_atomic = reads_served(port),
       .min_rnr_timer = kRnrPause},
      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  // Credits cover every receive of a queue of the peer's own. A shared one may be oversubscribed.
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = first_psn_,
          .max_rd_atomic = reads,
          .timeout = ack_timeout_code(queue_->device().options().peer_timeout),
          .retry_cnt = kRetries,
          .rnr_retry = limits_.peer_has_only_spares ? std::uint8_t{0} : kRetryRnrForEver},
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void VerbsLink::attach(Endpoint& owner) {
  owner_ = &owner;
  queue_->attach(*this, room_->cq.get());
  for (BlockRef& buffer : std::exchange(first_buffers_, {})) post_receive(std::move(buffer));
}

void VerbsLink::detach() noexcept {
  if (!has_own_receives()) queue_->buffers().change_demand(-static_cast<std::ptrdiff_t>(std::exchange(widened_by_, 0)));
  queue_->detach(*this);
}

std::uint32_t VerbsLink::widen_window(std::uint32_t packets) noexcept try {
  if (!has_own_receives()) {
    widened_by_ += packets;
    queue_->buffers().change_demand(packets);
    return packets;
  }
  std::uint32_t added = 0;
  for (; added < packets && kFirstWindow + kSparePackets + widened_by_ < queue_->depths().own_receive;
       ++added, ++widened_by_) {
    BlockRef buffer = queue_->keys().allocate(queue_->buffers().buffer_size());
    if (!buffer || !post_receive(std::move(buffer))) break;
  }
  return added;
} catch (const std::bad_alloc&) {
  return 0;
}

bool VerbsLink::post_receive(BlockRef buffer) {
  if (is_shut_down_) return false;
  ibv_sge sge = queue_->buffers().sge_of(*buffer);
  ibv_recv_wr request{work_id(WorkId::Kind::own_receive), nullptr, &sge, 1};
  ibv_recv_wr* refused = nullptr;
  const int error = ibv_post_recv(qp_.get(), &request, &refused);
  error == 0 ? posted_.push(std::move(buffer)) : fail(verbs_failure("ibv_post_recv", error));
  return error == 0;
}

void VerbsLink::on_own_receive(LinkEvent& event) {
  BlockRef filled = std::move(posted_.front());
  posted_.pop();
  post_receive(queue_->buffers().take_own(std::move(filled), event));
  if (is_flushed_ && posted_.empty()) queue_->report(LinkEvent::Kind::drained, owner_);
}

bool VerbsLink::post(std::span<const Packet> packets) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only what a SEND needs is filled in, as this is the hot path
  std::array<ibv_send_wr, Packet::kMaxBatch> requests;
  std::array<ibv_sge, Packet::kMaxBatch * Packet::kMaxSegments> sges;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  ibv_send_wr* request = requests.data();
  ibv_sge* sge = sges.data();
  for (const Packet& packet : packets) {
    request->wr_id = work_id(WorkId::Kind::send, packet.number);
    request->next = request + 1;
    request->sg_list = sge;
    request->num_sge = static_cast<int>(packet.segment_count);
    request->opcode = IBV_WR_SEND;
    request->send_flags = (packet.is_inline ? IBV_SEND_INLINE : 0) | (packet.signal ? IBV_SEND_SIGNALED : 0);
    ++request;
    for (const Segment& segment : std::span(packet.segments.data(), packet.segment_count)) {
      *sge++ = {reinterpret_cast<std::uintptr_t>(segment.data), segment.length,
                packet.is_inline ? 0 : queue_->keys().of(*segment.block)};
    }
  }
  requests[packets.size() - 1].next = nullptr;
  return post_requests(requests.data());
}

bool VerbsLink::post_transfer(const Transfer& transfer) noexcept {
  ibv_sge sge{reinterpret_cast<std::uintptr_t>(transfer.local.data()),
              static_cast<std::uint32_t>(transfer.local.size()), transfer.local_key};
  ibv_send_wr request{.wr_id = work_id(WorkId::Kind::send, transfer.number),
                      .sg_list = &sge,
                      .num_sge = sge.length != 0 ? 1 : 0,
                      .opcode = transfer.is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
                      .send_flags = IBV_SEND_SIGNALED};
  request.wr.rdma = {transfer.remote_address, transfer.remote_key};
  return post_requests(&request);
}

bool VerbsLink::post_requests(ibv_send_wr* requests) noexcept {
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(qp_.get(), requests, &refused);
  if (error != 0 && !failure_) [[unlikely]] {
    failure_ = verbs_failure("ibv_post_send", error);
  }
  return error == 0;
}

// The error state flushes the sends, and a marker posted then completes behind all that had arrived. But the device
// may still take a buffer from a shared queue until it says otherwise; only a marker posted after that is final.
void VerbsLink::shut_down() noexcept {
  if (std::exchange(is_shut_down_, true)) return;
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  is_hopeless_ = ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE) != 0 || is_hopeless_;
  post_marker();
}

void VerbsLink::post_marker() {
  marker_in_flight_ = true;
  marker_is_final_ = receives_ended_;
  ibv_send_wr marker{.wr_id = work_id(WorkId::Kind::marker), .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  is_hopeless_ = is_hopeless_ || !post_requests(&marker);
  if (is_hopeless_) queue_->report(LinkEvent::Kind::drained, owner_);
}

void VerbsLink::on_last_receive() {
  receives_ended_ = true;
  if (!is_shut_down_) return queue_->report(LinkEvent::Kind::failed, owner_);
  if (!marker_in_flight_) post_marker();
}

LinkEvent::Kind VerbsLink::on_marker() {
  marker_in_flight_ = false;
  is_flushed_ = true;
  if (has_own_receives() ? posted_.empty() : marker_is_final_) return LinkEvent::Kind::drained;
  if (receives_ended_) post_marker();
  return LinkEvent::Kind::flushed;
}

LinkEvent::Kind VerbsLink::on_error(ibv_wc_status status, bool is_own_receive) {
  if (!failure_ && status != IBV_WC_WR_FLUSH_ERR) {
    const std::string cause = ibv_wc_status_str(status);
    failure_ = status == IBV_WC_RETRY_EXC_ERR ? Error(Errc::peer_lost, cause + "; the peer is dead or unreachable")
               : status == IBV_WC_REM_ACCESS_ERR
                   ? Error(Errc::access_denied, cause + "; has the peer revoked that memory?")
                   : Error(Errc::device_failure, cause);
  }
  if (is_own_receive) posted_.pop();
  return is_own_receive && is_flushed_ && posted_.empty() ? LinkEvent::Kind::drained : LinkEvent::Kind::failed;
}

void VerbsLink::fail(const Error& error) {
  if (!failure_) failure_ = error;
  if (!is_shut_down_) queue_->report(LinkEvent::Kind::failed, owner_);
}

void VerbsLink::give_up(const Error& error) {
  is_hopeless_ = true;
  fail(error);
  if (is_shut_down_) queue_->report(LinkEvent::Kind::drained, owner_);
}

}  // namespace cqpoll::detail
