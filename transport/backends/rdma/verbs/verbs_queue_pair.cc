#include "transport/backends/rdma/verbs/verbs_queue_pair.h"

#include <algorithm>
#include <bit>

#include "runtime/out_of_memory.h"
#include "runtime/random.h"
#include "transport/backends/rdma/verbs/driver_faults.h"
#include "transport/backends/rdma/verbs/verbs_queues.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {
namespace {

using nic::WorkId;

constexpr std::uint8_t kRetries = nic::kTries - 1;  // Soft-RoCE takes 7 to mean for ever
constexpr std::uint8_t kRetryRnrForEver = 7;
constexpr std::uint8_t kMinRnrTimer = 6;  // 0.08 ms; 0 would mean 655 ms
constexpr int kMaxOutstandingReads = 16;

std::uint8_t reads_served(const ChosenPort& port) {
  return static_cast<std::uint8_t>(std::min(port.device.max_qp_rd_atom, kMaxOutstandingReads));
}

// The peer takes the smaller of the two MTUs, so a limit on one side is enough.
ibv_mtu mtu_of(const ChosenPort& port, const FabricSettings& fabric) {
  return std::min(port.attributes.active_mtu, static_cast<ibv_mtu>(std::countr_zero(fabric.mtu.value_or(4096) / 128)));
}

}  // namespace

// A timeout that follows the peer timeout is at least 4 ms, so that a busy network does not fail a request.
std::uint8_t ack_timeout_code(const TransportOptions& options) {
  const auto units = static_cast<std::uint64_t>(nic::ack_timeout_of(options).count()) / 4096;
  const int least = options.fabric.ack_timeout ? 1 : 10;
  return static_cast<std::uint8_t>(std::clamp(static_cast<int>(std::bit_width(units)) - 1, least, 31));
}

// The first PSN is random, so that the QP rejects packets that were meant for an earlier QP with the same number.
VerbsQueuePair::VerbsQueuePair(std::shared_ptr<const ChosenPort> chosen_port, ibv_pd* pd,
                               const TransportOptions& options, const Config& config)
    : port_(std::move(chosen_port)),
      options_(options),
      gid_index_(static_cast<std::uint8_t>(config.path)),
      first_psn_(config.is_unframed ? 0 : random_bits() & 0xff'ffff),
      serial_(config.serial()),
      has_own_receives_(config.shared_receives == nullptr),
      is_unframed_(config.is_unframed),
      loses_markers_(DriverFaults::of(port_->device).loses_markers),
      receives_ended_(has_own_receives_) {
  const ChosenPort& port = *port_;
  const auto gid = std::ranges::find(port.gids, config.path, &Gid::index);
  if (gid == port.gids.end()) throw Error(Errc::no_device, "its GID " + std::to_string(config.path) + " has gone");
  create(pd, config);

  // These rights give a peer no access by themselves, because only exposed memory has a remote key.
  modify({.qp_state = IBV_QPS_INIT,
          .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
          .pkey_index = port.pkey_index,
          .port_num = port.number},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);

  const int version = gid->type == IBV_GID_TYPE_ROCE_V2 ? VerbsAddress::roce_v2 : VerbsAddress::roce_v1;
  const int flags = (port.is_ethernet() ? VerbsAddress::ethernet | version : 0) |
                    (has_own_receives_ ? VerbsAddress::own_receives : 0);
  address_ = {qp_->qp_num,
              first_psn_,
              port.attributes.lid,
              static_cast<std::uint8_t>(mtu_of(port, options.fabric)),
              static_cast<std::uint8_t>(flags),
              gid->address,
              reads_served(port)};
}

// No verb reports the inline limit, so smaller sizes are tried in turn. More than 128 bytes would widen every entry of
// the send queue for little gain.
void VerbsQueuePair::create(ibv_pd* pd, const Config& config) {
  const auto most_sges = static_cast<std::uint32_t>(port_->device.max_sge);
  limits_.max_sges = std::min(config.max_sges, most_sges);
  limits_.send_depth = config.send_depth;
  ibv_cq* cq = static_cast<VerbsCompletionQueue&>(config.completions).get();
  ibv_srq* srq = has_own_receives_ ? nullptr : static_cast<VerbsReceiveQueue*>(config.shared_receives)->get();

  // Such a driver has 16 bytes for each SGE but two, and at least 32.
  const bool needs_sges = DriverFaults::of(port_->device).keeps_inline_bytes_in_sges;
  const std::uint32_t sges = needs_sges ? std::min(128U / 16 + 2, most_sges) : limits_.max_sges;
  const std::uint32_t most_inline = needs_sges ? 16 * (std::max(sges, 4U) - 2) : 256;

  for (const std::uint32_t max_inline : {128U, 96U, 64U, 32U, 0U}) {
    ibv_qp_init_attr attributes{
        .qp_context = reinterpret_cast<void*>(config.identity),
        .send_cq = cq,
        .recv_cq = cq,
        .srq = srq,
        .cap = {config.send_depth + 1, config.own_receives, sges, has_own_receives_ ? 1U : 0U, max_inline},
        .qp_type = IBV_QPT_RC};
    errno = 0;  // bnxt_re refuses a size without setting it
    qp_.reset(ibv_create_qp(pd, &attributes));
    limits_.max_inline = std::min(attributes.cap.max_inline_data, most_inline);
    if (qp_ || (errno != 0 && errno != EINVAL)) break;
  }
  made_by("ibv_create_qp", qp_.get());
}

void VerbsQueuePair::modify(ibv_qp_attr attributes, int mask) {
  if (const int error = ibv_modify_qp(qp_.get(), &attributes, mask | IBV_QP_STATE)) {
    const bool is_unreachable = error == ETIMEDOUT || error == ENETUNREACH || error == EHOSTUNREACH;
    throw Error(Errc::device_failure,
                nic::describe_failure("ibv_modify_qp", error, 0) +
                    (is_unreachable ? "; the kernel finds no way from this GID to the peer's" : ""));
  }
}

std::string VerbsQueuePair::address() const { return bytes_of(address_); }

LinkLimits VerbsQueuePair::connect(std::string_view peer_address) {
  const std::shared_ptr<const ChosenPort> port = std::move(port_);
  const VerbsAddress peer = VerbsAddress::parse(peer_address);
  if (peer.has(VerbsAddress::ethernet) != port->is_ethernet()) {
    throw Error(Errc::refused, "one side is on RoCE, and the other on InfiniBand");
  }
  const auto reads = static_cast<std::uint8_t>(
      std::min<std::int64_t>({peer.reads_served, port->device.max_qp_init_rd_atom, kMaxOutstandingReads}));
  limits_.packet_bytes = port->attributes.max_msg_sz;
  limits_.peer_has_own_receives = peer.has(VerbsAddress::own_receives);
  limits_.rma_bytes = reads != 0 ? std::min(port->attributes.max_msg_sz, 1U << 20) : 0;

  ibv_ah_attr path{.dlid = peer.lid,
                   .sl = static_cast<std::uint8_t>(options_.fabric.service_level.value_or(0)),
                   .port_num = port->number};
  if (port->is_ethernet() || is_unframed_ || (port->attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    path.is_global = 1;
    path.grh = {.dgid = load<ibv_gid>(peer.gid.data()),
                .sgid_index = gid_index_,
                .hop_limit = 64,
                .traffic_class = static_cast<std::uint8_t>(options_.fabric.traffic_class)};
  }
  modify(
      {.qp_state = IBV_QPS_RTR,
       .path_mtu = static_cast<ibv_mtu>(std::min(address_.mtu, peer.mtu)),
       .rq_psn = peer.psn,
       .dest_qp_num = peer.qpn,
       .ah_attr = path,
       .max_dest_rd_atomic = reads_served(*port),
       .min_rnr_timer = kMinRnrTimer},
      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  // If the peer's QP has its own receive queue, credits guarantee a receive for every packet, so an RNR NAK is an
  // error. An SRQ may be oversubscribed, so then the QP retries for ever.
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = first_psn_,
          .max_rd_atomic = reads,
          .timeout = ack_timeout_code(options_),
          .retry_cnt = kRetries,
          .rnr_retry = limits_.peer_has_own_receives ? std::uint8_t{0} : kRetryRnrForEver},
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
  return limits_;
}

std::uint64_t VerbsQueuePair::work_id(WorkId::Kind kind, std::uint32_t value) const {
  return std::bit_cast<std::uint64_t>(WorkId{value, kind, serial_});
}

void VerbsQueuePair::fill_send(ibv_send_wr& request, std::uint32_t number, unsigned flags,
                               std::span<ibv_sge> sges) const {
  request.wr_id = work_id(WorkId::Kind::send, number);
  request.sg_list = sges.data();
  request.num_sge = static_cast<int>(sges.size());
  request.opcode = IBV_WR_SEND;
  request.send_flags = flags;
}

bool VerbsQueuePair::post(std::span<const Packet> packets) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only what a SEND needs is filled in, as this is the hot path
  std::array<ibv_send_wr, Packet::kMaxBatch> requests;
  std::array<ibv_sge, Packet::kMaxBatch * Packet::kMaxSges> sges;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  ibv_send_wr* request = requests.data();
  ibv_sge* sge = sges.data();
  for (const Packet& packet : packets) {
    const unsigned flags = (packet.is_inline ? IBV_SEND_INLINE : 0) | (packet.signal ? IBV_SEND_SIGNALED : 0);
    fill_send(*request, packet.number, flags, {sge, packet.sge_count});
    if (is_unframed_) [[unlikely]] {
      request->opcode = IBV_WR_SEND_WITH_IMM;
      request->imm_data = htonl(packet.credits);
      if (packet.wakes_peer) request->send_flags |= IBV_SEND_SOLICITED;
    }
    request->next = request + 1;
    ++request;
    for (const Sge& source : std::span(packet.sges.data(), packet.sge_count)) {
      *sge++ = sge_of(source.data, source.length, source.key);
    }
  }
  requests[packets.size() - 1].next = nullptr;
  return post_requests(requests.data());
}

bool VerbsQueuePair::post_inline(const InlinePacket& packet) noexcept {
  std::array sges{sge_of(packet.head.data(), packet.head.size(), 0), sge_of(packet.body.data(), packet.body.size(), 0)};
  ibv_send_wr request;  // NOLINT(cppcoreguidelines-pro-type-member-init): as in post()
  fill_send(request, packet.number, IBV_SEND_INLINE | (packet.signal ? IBV_SEND_SIGNALED : 0), sges);
  request.next = nullptr;
  return post_requests(&request);
}

bool VerbsQueuePair::post_rma(const RmaChain& chain) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): as in post()
  std::array<ibv_send_wr, RmaChain::kMaxRequests> requests;
  std::array<ibv_sge, RmaChain::kMaxRequests> sges;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  const std::uint64_t id_without_number = work_id(WorkId::Kind::send);  // the number is its lower half
  const ibv_wr_opcode opcode = chain.is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
  std::uint32_t count = 0;
  for (const RmaRequest& rma : chain.requests) {
    ibv_send_wr& request = requests[count];
    sges[count] = sge_of(rma.local, rma.length, chain.local_key);
    request.wr_id = id_without_number | (chain.first_number + count);
    request.sg_list = &sges[count];
    request.num_sge = rma.length != 0 ? 1 : 0;
    request.opcode = opcode;
    request.send_flags = 0;
    request.wr.rdma.remote_addr = chain.region.address + rma.offset;
    request.wr.rdma.rkey = static_cast<std::uint32_t>(chain.region.key);
    request.next = &request + 1;
    ++count;
  }
  if (chain.is_fenced) requests[0].send_flags = IBV_SEND_FENCE;
  requests[count - 1].send_flags |= IBV_SEND_SIGNALED;
  requests[count - 1].next = nullptr;
  return post_requests(requests.data());
}

bool VerbsQueuePair::post_receive(const nic::Receive& receive) noexcept {
  ibv_sge sge = sge_of(receive.data, receive.length, receive.key);
  ibv_recv_wr request{std::bit_cast<std::uint64_t>(receive.id), nullptr, &sge, 1};
  ibv_recv_wr* bad_request = nullptr;
  const int error = ibv_post_recv(qp_.get(), &request, &bad_request);
  if (error != 0) return note_post_error("ibv_post_recv", error);
  return true;
}

bool VerbsQueuePair::post_requests(ibv_send_wr* requests) noexcept {
  ibv_send_wr* bad_request = nullptr;
  const int error = ibv_post_send(qp_.get(), requests, &bad_request);
  if (error != 0) return note_post_error("ibv_post_send", error);
  return true;
}

// Keeps the first error. Always returns false, so that a failed post can end in a tail call.
[[gnu::cold, gnu::noinline]] bool VerbsQueuePair::note_post_error(const char* call, int error) noexcept {
  if (!post_error_) post_error_ = make_error([&] { return verbs_failure(call, error); });
  return false;
}

VerbsQueuePair::DrainState VerbsQueuePair::enter_error_state() noexcept {
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  return ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE) == 0 ? DrainState::not_drained : DrainState::lost;
}

// The error state flushes the sends. A marker that is posted in that state completes after every packet that had
// arrived. But the device may still take a receive from the SRQ until it raises IBV_EVENT_QP_LAST_WQE_REACHED, so only
// a marker that is posted after that event ends the drain.
VerbsQueuePair::DrainState VerbsQueuePair::on_error_state() noexcept {
  is_in_error_state_ = true;
  return post_marker(DrainState::not_drained);
}

// Not every driver flushes a marker, and erdma refuses it, which is no failure of the link. A QP with its own receive
// queue can do without: the flush of its last receive also comes after every packet, and the link waits for that.
VerbsQueuePair::DrainState VerbsQueuePair::post_marker(DrainState meanwhile) noexcept {
  ibv_send_wr marker{.wr_id = work_id(WorkId::Kind::marker), .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* bad_request = nullptr;
  marker_in_flight_ = !loses_markers_ && ibv_post_send(qp_.get(), &marker, &bad_request) == 0;
  marker_is_final_ = receives_ended_;
  if (marker_in_flight_) return meanwhile;
  return has_own_receives_ ? DrainState::drained : DrainState::lost;
}

VerbsQueuePair::DrainState VerbsQueuePair::on_marker() noexcept {
  marker_in_flight_ = false;
  if (marker_is_final_) return DrainState::drained;
  if (!receives_ended_) return DrainState::flushed;  // on_last_wqe_reached() will post the final marker
  return post_marker(DrainState::flushed);
}

VerbsQueuePair::DrainState VerbsQueuePair::on_last_wqe_reached() noexcept {
  receives_ended_ = true;
  // In these two cases, on_error_state() or on_marker() will post the final marker.
  if (!is_in_error_state_ || marker_in_flight_) return DrainState::not_drained;
  return post_marker(DrainState::not_drained);
}

}  // namespace cqpoll::detail
