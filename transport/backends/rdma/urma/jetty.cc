#include "transport/backends/rdma/urma/jetty.h"

#include <bit>

#include "transport/backends/rdma/urma/urma_address.h"

namespace cqpoll::detail {
namespace {

constexpr std::uint8_t kRetryRnrForEver = 7;
// udma has four timeouts, and takes this for 1 s. It is also how long begin_drain() may wait for a dead peer.
constexpr std::uint8_t kAckTimeout = 15;

std::uint32_t kind_of(const UrmaContext& context) {
  return (context.mode() == URMA_TM_RM ? unsigned{UrmaAddress::rm} : 0U) |
         (context.path() == URMA_CTP ? unsigned{UrmaAddress::ctp} : 0U);
}

UrmaAddress parse(const UrmaContext& context, std::string_view bytes) {
  if (const std::optional<UrmaAddress> address = UrmaAddress::parse(bytes)) return *address;
  throw context.errors().make(Errc::protocol_error, "the peer's hello has an impossible URMA address");
}

// 0 means that the device does not say.
std::uint32_t at_most(std::uint32_t wanted, std::uint64_t limit) {
  return limit != 0 && limit < wanted ? static_cast<std::uint32_t>(limit) : wanted;
}

}  // namespace

int Jetty::affinity(const UrmaContext& context, std::string_view peer_address) {
  const UrmaAddress peer = parse(context, peer_address);
  if ((peer.flags & (UrmaAddress::rm | UrmaAddress::ctp)) != kind_of(context)) return -1;
  return context.path() == URMA_CTP && std::ranges::equal(peer.eid, context.get()->eid.raw) ? 0 : 1;
}

Jetty::Jetty(const UrmaContext& context, const Config& parts)
    : context_(context),
      serial_(parts.serial()),
      own_receives_(parts.shared_receives == nullptr ? std::make_unique<Jfr>(context, parts.own_receives) : nullptr),
      receives_(own_receives_ ? *own_receives_ : static_cast<Jfr&>(*parts.shared_receives)) {
  const urma_device_cap_t& caps = context.caps();
  limits_.max_inline = std::min(128U, caps.max_jfs_inline_len);
  limits_.max_sges = at_most(parts.max_sges, caps.max_jfs_sge);
  limits_.send_depth = parts.send_depth;
  limits_.packet_bytes = at_most(context.path() == URMA_CTP ? 4 * 1024 : 64 * 1024, caps.max_msg_size);
  limits_.rma_bytes =
      caps.max_jfs_rsge != 0
          ? at_most(at_most(at_most(1U << 20, caps.max_msg_size), caps.max_read_size), caps.max_write_size)
          : 0;

  urma_jfc_t* jfc = static_cast<Jfc&>(parts.completions).get();
  urma_jetty_cfg_t wanted{.jfs_cfg = {.depth = parts.send_depth,
                                      .trans_mode = context.mode(),
                                      .priority = context.priority(),
                                      .max_sge = static_cast<std::uint8_t>(limits_.max_sges),
                                      .max_rsge = caps.max_jfs_rsge != 0,
                                      .max_inline_data = limits_.max_inline,
                                      .rnr_retry = kRetryRnrForEver,
                                      .err_timeout = kAckTimeout,
                                      .jfc = jfc},
                          .user_ctx = parts.identity};
  wanted.flag.bs.share_jfr = 1;
  wanted.shared = {receives_.get(), jfc};
  wanted.jfs_cfg.flag.bs.error_suspend = 1;  // or a message would go on past a write that has failed
  jetty_.reset(
      context.errors().made_by("urma_create_jetty", [&] { return urma_create_jetty(context.get(), &wanted); }));
}

Jetty::~Jetty() {
  if (is_bound_) urma_unbind_jetty(jetty_.get());
}

std::string Jetty::address() const {
  const urma_jetty_id_t& id = jetty_->jetty_id;
  return bytes_of(UrmaAddress{std::to_array(id.eid.raw), id.uasid, id.id, receives_.token(),
                              kind_of(context_) | (own_receives_ ? unsigned{UrmaAddress::own_receives} : 0U)});
}

LinkLimits Jetty::connect(std::string_view peer_address) {
  const UrmaErrors& errors = context_.errors();
  if (affinity(context_, peer_address) < 0)
    throw errors.make(Errc::refused, "the two URMA devices differ in mode (RC or RM) or in path (RTP or CTP)");
  const UrmaAddress peer = parse(context_, peer_address);
  peer_id_ = {load<urma_eid_t>(peer.eid.data()), peer.uasid, peer.jetty};
  limits_.peer_has_own_receives = (peer.flags & UrmaAddress::own_receives) != 0;

  urma_rjetty_t wanted{
      .jetty_id = peer_id_, .trans_mode = context_.mode(), .type = URMA_JETTY, .tp_type = context_.path()};
  wanted.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
  urma_token_t token{peer.token};
  peer_.reset(errors.made_by("urma_import_jetty", [&] { return urma_import_jetty(context_.get(), &wanted, &token); }));
  if (context_.mode() != URMA_TM_RC) return limits_;
  if (const urma_status_t status = urma_bind_jetty(jetty_.get(), peer_.get()); status != URMA_SUCCESS)
    throw errors.of_call("urma_bind_jetty", status);
  is_bound_ = true;
  return limits_;
}

// URMA keeps only the order that is asked for. The packets' sequence numbers check that it does.
void Jetty::begin_request(urma_jfs_wr_t& request, urma_opcode_t opcode, std::uint32_t number) const {
  request.opcode = opcode;
  request.flag.value = 0;
  request.flag.bs.place_order = URMA_STRONG_ORDER;
  request.flag.bs.comp_order = 1;
  request.tjetty = peer_.get();
  request.user_ctx = std::bit_cast<std::uint64_t>(nic::WorkId{number, nic::WorkId::Kind::send, serial_});
}

bool Jetty::post(std::span<const Packet> packets) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): filled as far as they are used
  std::array<urma_jfs_wr_t, Packet::kMaxBatch> requests;
  std::array<urma_sge_t, Packet::kMaxBatch * Packet::kMaxSges> pieces;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  urma_jfs_wr_t* request = requests.data();
  urma_sge_t* piece = pieces.data();
  for (const Packet& packet : packets) {
    begin_request(*request, URMA_OPC_SEND, packet.number);
    request->flag.bs.complete_enable = packet.signal;
    request->flag.bs.inline_flag = packet.is_inline;
    request->send = {.src = {piece, packet.sge_count}};
    request->next = request + 1;
    ++request;
    for (const Sge& segment : std::span(packet.sges.data(), packet.sge_count))
      *piece++ = piece_of(segment.data, segment.length, segment.key);
  }
  requests[packets.size() - 1].next = nullptr;
  return post_requests(requests.data());
}

bool Jetty::post_inline(const InlinePacket& packet) noexcept {
  std::array pieces{piece_of(packet.head.data(), packet.head.size(), 0),
                    piece_of(packet.body.data(), packet.body.size(), 0)};
  urma_jfs_wr_t request;  // NOLINT(cppcoreguidelines-pro-type-member-init): as above
  begin_request(request, URMA_OPC_SEND, packet.number);
  request.flag.bs.complete_enable = packet.signal;
  request.flag.bs.inline_flag = 1;
  request.send = {.src = {pieces.data(), pieces.size()}};
  request.next = nullptr;
  return post_requests(&request);
}

bool Jetty::post_rma(const RmaRequest& transfer) noexcept try {
  urma_sge_t near = piece_of(transfer.local.data(), transfer.local.size(), transfer.local_key);
  urma_sge_t far{.addr = transfer.region.address + transfer.offset,
                 .len = near.len,
                 .tseg = segments_.find(context_, peer_id_, transfer.region)};
  urma_jfs_wr_t request{};
  begin_request(request, transfer.is_read ? URMA_OPC_READ : URMA_OPC_WRITE, transfer.number);
  request.flag.bs.complete_enable = 1;
  request.flag.bs.fence = !transfer.is_read;  // or it might change what an earlier read has yet to fetch
  request.rw = {.src = {transfer.is_read ? &far : &near, 1}, .dst = {transfer.is_read ? &near : &far, 1}};
  return post_requests(&request);
} catch (const Error& error) {
  post_error_ = error;
  return false;
}

bool Jetty::post_requests(urma_jfs_wr_t* requests) noexcept {
  urma_jfs_wr_t* refused = nullptr;
  const urma_status_t status = urma_post_jetty_send_wr(jetty_.get(), requests, &refused);
  if (status != URMA_SUCCESS && !post_error_) [[unlikely]] {
    post_error_ = context_.errors().of_call("urma_post_jetty_send_wr", status);
  }
  return status == URMA_SUCCESS;
}

// The device may have put the jetty into the error state by itself, and then its marker does not come again.
Jetty::DrainState Jetty::begin_drain() noexcept {
  if (is_flushed_.load()) return DrainState::drained;
  urma_jetty_attr_t change{.mask = JETTY_STATE, .state = URMA_JETTY_STATE_ERROR};
  return urma_modify_jetty(jetty_.get(), &change) == URMA_SUCCESS ? DrainState::draining : DrainState::lost;
}

// The second step of the flush takes back the requests that the device never began.
Jetty::DrainState Jetty::on_marker() noexcept {
  std::array<urma_cr_t, JfcReader::kMaxBatch> unhandled{};
  const auto most = static_cast<int>(std::min<std::size_t>(unhandled.size(), limits_.send_depth));
  while (urma_flush_jetty(jetty_.get(), most, unhandled.data()) > 0) {
  }
  is_flushed_.store(true);
  return DrainState::drained;
}

}  // namespace cqpoll::detail
