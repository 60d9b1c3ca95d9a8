#include "transport/backends/rdma/urma/jetty.h"

#include <bit>
#include <thread>

#include "transport/backends/rdma/urma/urma_address.h"
#include "transport/backends/rdma/urma/urma_paths.h"

namespace cqpoll::detail {
namespace {

constexpr std::uint8_t kRetryRnrForEver = 7;

// udma has only four timeouts, one for each eight codes: 128 ms, 1 s, 8 s and 64 s. That is also how long
// enter_error_state() may wait for a dead peer. The shortest is used only if it is asked for.
std::uint8_t ack_timeout_code(const TransportOptions& options) {
  using std::chrono::seconds;
  const std::chrono::nanoseconds timeout = nic::ack_timeout_of(options);
  if (timeout >= seconds(8)) return timeout >= seconds(64) ? 31 : 23;
  return timeout < seconds(1) && options.fabric.ack_timeout ? 7 : 15;
}

// A `limit` of 0 means that the device reports no limit.
std::uint32_t at_most(std::uint32_t attributes, std::uint64_t limit) {
  return limit != 0 && limit < attributes ? static_cast<std::uint32_t>(limit) : attributes;
}

}  // namespace

urma_tp_type_t Jetty::path() const { return (kind_ & UrmaAddress::ctp) != 0 ? URMA_CTP : URMA_RTP; }
urma_transport_mode_t Jetty::mode() const { return (kind_ & UrmaAddress::rm) != 0 ? URMA_TM_RM : URMA_TM_RC; }

// A bonding device refuses while the data poller is converting one of the jetty's records.
void Jetty::delete_jetty(urma_jetty_t* jetty) noexcept {
  for (int tries = 1; urma_delete_jetty(jetty) == URMA_EAGAIN && tries < 1000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Jetty::Jetty(const UrmaContext& context, const Config& config)
    : context_(context), serial_(config.serial()), kind_(config.path), receives_(context, mode(), config.own_receives) {
  const urma_device_cap_t& caps = context.caps();
  limits_.max_inline = std::min(128U, caps.max_jfs_inline_len);
  limits_.max_sges = at_most(config.max_sges, caps.max_jfs_sge);
  limits_.send_depth = config.send_depth;
  limits_.packet_bytes = at_most(path() == URMA_CTP ? 4 * 1024 : 64 * 1024, caps.max_msg_size);
  // On a bonding device, importing a segment waits for the peer's kernel, which a data poller must not do.
  if (caps.max_jfs_rsge != 0 && !context.is_bonding()) {
    limits_.rma_bytes = at_most(at_most(at_most(1U << 20, caps.max_msg_size), caps.max_read_size), caps.max_write_size);
  }

  urma_jfc_t* jfc = static_cast<Jfc&>(config.completions).get();
  urma_jetty_cfg_t attributes{.jfs_cfg = {.depth = config.send_depth,
                                          .trans_mode = mode(),
                                          .priority = priority_for(context, kind_).value_or(0),
                                          .max_sge = static_cast<std::uint8_t>(limits_.max_sges),
                                          .max_rsge = caps.max_jfs_rsge != 0,
                                          .max_inline_data = limits_.max_inline,
                                          .rnr_retry = kRetryRnrForEver,
                                          .err_timeout = ack_timeout_code(context.options()),
                                          .jfc = jfc},
                              .user_ctx = config.identity};
  attributes.flag.bs.share_jfr = 1;
  attributes.shared = {receives_.get(), jfc};
  // Stop at the first error. Otherwise a later message would be delivered after a write that had failed.
  attributes.jfs_cfg.flag.bs.error_suspend = 1;
  jetty_.reset(
      context.errors().made_by("urma_create_jetty", [&] { return urma_create_jetty(context.get(), &attributes); }));
}

// A drain that was cut short, as by a stop, may have left the marker unread.
Jetty::~Jetty() {
  if (!is_drained_.load()) take_back_unbegun_requests();
  if (is_bound_) urma_unbind_jetty(jetty_.get());
}

std::string Jetty::address() const {
  const urma_jetty_id_t& id = jetty_->jetty_id;
  const unsigned flags =
      kind_ | UrmaAddress::own_receives | (context_.is_bonding() ? unsigned{UrmaAddress::bonding} : 0U);
  return bytes_of(UrmaAddress{std::to_array(id.eid.raw), id.uasid, id.id, receives_.token(),
                              static_cast<std::uint16_t>(flags),
                              static_cast<std::uint16_t>(context_.get()->eid_index + 1)});
}

LinkLimits Jetty::connect(std::string_view peer_address) {
  const UrmaErrors& errors = context_.errors();
  const UrmaAddress peer = UrmaAddress::parse(errors, peer_address);
  if (peer.kind() != kind_) {
    throw errors.make(Errc::refused, "the two URMA devices differ in mode (RC or RM) or in path (RTP or CTP)");
  }
  peer_id_ = {load<urma_eid_t>(peer.eid.data()), peer.uasid, peer.jetty};
  limits_.peer_has_own_receives = (peer.flags & UrmaAddress::own_receives) != 0;

  urma_rjetty_t attributes{.jetty_id = peer_id_, .trans_mode = mode(), .type = URMA_JETTY, .tp_type = path()};
  attributes.flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT;
  urma_token_t token{peer.token};
  peer_.reset(
      errors.made_by("urma_import_jetty", [&] { return urma_import_jetty(context_.get(), &attributes, &token); }));
  if (mode() != URMA_TM_RC) return limits_;
  if (const urma_status_t status = urma_bind_jetty(jetty_.get(), peer_.get()); status != URMA_SUCCESS) {
    throw errors.of_call("urma_bind_jetty", status);
  }
  is_bound_ = true;
  return limits_;
}

// URMA orders requests only as far as each request asks. The receiver checks the order by the packets' sequence
// numbers.
void Jetty::fill_request(urma_jfs_wr_t& request, urma_opcode_t opcode, std::uint32_t number) const {
  request.opcode = opcode;
  request.flag.value = 0;
  request.flag.bs.place_order = URMA_STRONG_ORDER;
  request.flag.bs.comp_order = 1;
  request.tjetty = peer_.get();
  request.user_ctx = std::bit_cast<std::uint64_t>(nic::WorkId{number, nic::WorkId::Kind::send, serial_});
}

bool Jetty::post(std::span<const Packet> packets) noexcept {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only the entries that are used are filled in
  std::array<urma_jfs_wr_t, Packet::kMaxBatch> requests;
  std::array<urma_sge_t, Packet::kMaxBatch * Packet::kMaxSges> sges;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  urma_jfs_wr_t* request = requests.data();
  urma_sge_t* sge = sges.data();
  for (const Packet& packet : packets) {
    fill_request(*request, URMA_OPC_SEND, packet.number);
    request->flag.bs.complete_enable = packet.signal;
    request->flag.bs.inline_flag = packet.is_inline;
    request->send = {.src = {sge, packet.sge_count}};
    request->next = request + 1;
    ++request;
    for (const Sge& source : std::span(packet.sges.data(), packet.sge_count)) {
      *sge++ = urma_sge_of(source.data, source.length, source.key);
    }
  }
  requests[packets.size() - 1].next = nullptr;
  return post_requests(requests.data());
}

bool Jetty::post_inline(const InlinePacket& packet) noexcept {
  std::array sges{urma_sge_of(packet.head.data(), packet.head.size(), 0),
                  urma_sge_of(packet.body.data(), packet.body.size(), 0)};
  urma_jfs_wr_t request;  // NOLINT(cppcoreguidelines-pro-type-member-init): as in post()
  fill_request(request, URMA_OPC_SEND, packet.number);
  request.flag.bs.complete_enable = packet.signal;
  request.flag.bs.inline_flag = 1;
  request.send = {.src = {sges.data(), sges.size()}};
  request.next = nullptr;
  return post_requests(&request);
}

bool Jetty::post_rma(const RmaChain& chain) noexcept try {
  // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): as in post()
  std::array<urma_jfs_wr_t, RmaChain::kMaxRequests> requests;
  std::array<urma_sge_t, RmaChain::kMaxRequests> locals;
  std::array<urma_sge_t, RmaChain::kMaxRequests> remotes;
  // NOLINTEND(cppcoreguidelines-pro-type-member-init)
  urma_target_seg_t* const segment = segments_.find(context_, peer_id_, chain.region);
  std::uint32_t count = 0;
  for (const RmaRequest& rma : chain.requests) {
    urma_sge_t* local = &(locals[count] = urma_sge_of(rma.local, rma.length, chain.local_key));
    urma_sge_t* remote =
        &(remotes[count] = {.addr = chain.region.address + rma.offset, .len = rma.length, .tseg = segment});
    urma_jfs_wr_t& request = requests[count];
    fill_request(request, chain.is_read ? URMA_OPC_READ : URMA_OPC_WRITE, chain.first_number + count++);
    request.rw = {.src = {chain.is_read ? remote : local, 1}, .dst = {chain.is_read ? local : remote, 1}};
    request.next = &request + 1;
  }
  requests[0].flag.bs.fence = chain.is_fenced;
  requests[count - 1].flag.bs.complete_enable = 1;
  requests[count - 1].next = nullptr;
  return post_requests(requests.data());
} catch (const Error& error) {
  post_error_ = error;
  return false;
} catch (const std::bad_alloc&) {
  post_error_ = out_of_memory();
  return false;
}

bool Jetty::post_requests(urma_jfs_wr_t* requests) noexcept {
  urma_jfs_wr_t* bad_request = nullptr;
  const urma_status_t status = urma_post_jetty_send_wr(jetty_.get(), requests, &bad_request);
  if (status != URMA_SUCCESS && !post_error_) [[unlikely]] {
    post_error_ = make_error([&] { return context_.errors().of_call("urma_post_jetty_send_wr", status); });
  }
  return status == URMA_SUCCESS;
}

// The device may have put the jetty into the error state by itself. Its marker may then have come already, and does not
// come a second time.
Jetty::DrainState Jetty::enter_error_state() noexcept {
  if (is_drained_.load()) return DrainState::drained;
  urma_jetty_attr_t change{.mask = JETTY_STATE, .state = URMA_JETTY_STATE_ERROR};
  return urma_modify_jetty(jetty_.get(), &change) == URMA_SUCCESS ? DrainState::not_drained : DrainState::lost;
}

// The device has flushed the requests that it had begun. urma_flush_jetty() takes back the requests that it never
// began.
void Jetty::take_back_unbegun_requests() noexcept {
  std::array<urma_cr_t, JfcReader::kMaxBatch> unhandled{};
  const auto batch = static_cast<int>(std::min<std::size_t>(unhandled.size(), limits_.send_depth));
  for (;;) {
    if (urma_flush_jetty(jetty_.get(), batch, unhandled.data()) <= 0) break;
  }
}

Jetty::DrainState Jetty::on_marker() noexcept {
  take_back_unbegun_requests();
  is_drained_.store(true);
  return DrainState::drained;
}

}  // namespace cqpoll::detail
