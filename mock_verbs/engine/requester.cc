#include "mock_verbs/engine/requester.h"

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/opcodes.h"
#include "mock_verbs/fabric/reach.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

using Kind = Outcome::Kind;
using Range = RemoteMemory::Range;

Outcome failure(ibv_wc_status status) { return {Kind::finished, static_cast<std::uint8_t>(status)}; }

}  // namespace

void Requester::connect(std::uint32_t own_qpn, const ibv_qp_attr& attributes) {
  own_qpn_ = own_qpn;
  peer_qpn_ = attributes.dest_qp_num;
  port_ = attributes.port_num;
  mtu_bytes_ = bytes_of(attributes.path_mtu);
  first_psn_ = attributes.sq_psn;
  max_message_ = type_ == IBV_QPT_UD ? bytes_of(context_.spec().port(port_)->mtu) : context_.limits().max_message;
  pkey_ = context_.spec().port(port_)->pkeys[attributes.pkey_index];
  may_fetch_ = attributes.max_rd_atomic != 0;
  address_ = attributes.ah_attr;
  route_ = {};
  pacer_.reset();
  arena_ = slot_of(peer_qpn_) != 0 ? &node_.arena_of(slot_of(peer_qpn_)) : nullptr;
  if (arena_ == nullptr) return;
  mapping_ = &node_.mapping_of(slot_of(peer_qpn_));
  process_ = &node_.fabric().slot(slot_of(peer_qpn_));
  record_ = &arena_->queue_pairs[index_of(peer_qpn_)];
  memory_.connect(node_, *mapping_, peer_qpn_);
}

Outcome Requester::execute(const ibv_send_wr& request, std::uint8_t receive_status) {
  if (is_among(request.opcode, kWindowChanges)) [[unlikely]] {
    return {Kind::finished, static_cast<std::uint8_t>(node_.windows().execute(request, pd_, own_qpn_))};
  }
  SgList local;
  if (const ibv_wc_status status = gather(request, local); status != IBV_WC_SUCCESS) return failure(status);
  if (type_ == IBV_QPT_UD) [[unlikely]] {
    return send_datagram(request, local, receive_status);
  }
  const Outcome outcome = execute_connected(request, local, receive_status);
  // UC has no acknowledgements, so a UC sender never learns whether a request failed at the responder.
  return type_ == IBV_QPT_RC || outcome.kind == Kind::pending || outcome.kind == Kind::paced ? outcome : Outcome{};
}

Outcome Requester::send_datagram(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status) {
  if (request.wr.ud.ah->handle != pd_) return failure(IBV_WC_LOC_QP_OP_ERR);
  const bool is_sent = node_.datagrams().send({&context_, own_qpn_, port_, qkey_}, request, local, receive_status);
  if (!is_sent) return {Kind::pending};
  node_.fabric()
      .port_counters()
      .traffic(counter_stripe_, port_index(), PortCounters::kNoPort)
      .add(local.size(), max_message_);
  return {};
}

Outcome Requester::execute_connected(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status) {
  for (;;) {
    if (!enter()) return {Kind::no_response};
    Outcome outcome = pacer_ ? execute_when_due(request, local, receive_status)
                             : execute_at_responder(request, local, receive_status);
    if (!record_->gate.leave()) return {Kind::no_response};
    outcome.length = static_cast<std::uint32_t>(local.size());
    if (outcome.kind == Kind::finished && outcome.status == IBV_WC_SUCCESS) {
      (is_among(request.opcode, kFetches) ? route_.inbound : route_.outbound)->add(local.size(), mtu_bytes_);
    }
    if (outcome.kind != Kind::evicted) return outcome;
  }
}

ibv_wc_status Requester::gather(const ibv_send_wr& request, SgList& local) const {
  const std::uint32_t rights = is_among(request.opcode, kFetches) ? std::uint32_t{IBV_ACCESS_LOCAL_WRITE} : kLocalRead;
  for (const ibv_sge& sge : std::span(request.sg_list, static_cast<std::size_t>(request.num_sge))) {
    if (sge.length == 0) continue;
    if ((request.send_flags & IBV_SEND_INLINE) != 0) {
      local.add(reinterpret_cast<void*>(sge.addr), sge.length);
      continue;
    }
    const RegionRecord* region = node_.arena().regions.find(sge.lkey, sge.addr, sge.length);
    if (region == nullptr || !region->allows(pd_, rights)) {
      report_bad_key(request, sge);
      return IBV_WC_LOC_PROT_ERR;
    }
    local.add(region->translate(sge.addr), sge.length);
  }
  return local.size() <= max_message_ ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
}

void Requester::report_bad_key(const ibv_send_wr& request, const ibv_sge& sge) const {
  const Api api = context_.api();
  node_.fabric().launch_state().report_misuse(
      name_of(Verb::post_send, api) + " on " + name_of(Object::qp, api) + " " + hex(own_qpn_) + ": " +
      name_of_request(request.wr_id, api) + " names " + std::to_string(sge.length) + " bytes at " + hex(sge.addr) +
      (api == Api::verbs ? " with lkey " + hex(sge.lkey) +
                               ", which is not a live region of this PD that holds them with the rights needed"
                         : ", but not a live segment, registered on this context, that holds them"));
}

bool Requester::enter() {
  if (arena_ == nullptr) return false;
  for (;;) {
    const std::uint32_t incarnation = process_->incarnation.load();
    const ResponderGate::State gate = record_->gate.state();
    if (!ProcessSlot::is_alive(incarnation) || !gate.is_open() || gate.is_occupied() || gate.peer() != own_qpn_) {
      return false;
    }
    if (!record_->gate.enter(gate)) continue;
    if (gate.identity() == route_.identity && incarnation == route_.incarnation &&
        link_state_.epoch.load() == route_.link_epoch) {
      return true;
    }
    if (refresh_route(gate, incarnation)) return true;
    record_->gate.leave();
    return false;
  }
}

// Checks the path to the responder and caches it in `route_`. Returns false if a real packet would be dropped without a
// response.
bool Requester::refresh_route(ResponderGate::State gate, std::uint32_t incarnation) {
  const std::uint32_t link_epoch = link_state_.epoch.load();
  const ResponderInfo& responder = record_->responder;
  const PortSpec* near = context_.spec().port(port_);
  const PortSpec* far = node_.fabric().machine().devices[responder.device].port(responder.port);
  if (far == nullptr || !near->active || !far->active) return false;
  if (context_.api() != node_.fabric().machine().devices[responder.device].api) return false;
  if (!link_state_.carries_packets(context_.device(), port_) ||
      !link_state_.carries_packets(responder.device, responder.port)) {
    return false;
  }
  if (responder.type != type_ || !answers_to(*far, address_)) return false;
  // URMA's front end has its own rules, and has applied them at the import.
  if (context_.api() == Api::verbs) {
    if (!reaches(*near, address_, *far) || !do_pkeys_match(pkey_, responder.pkey)) return false;
    if (type_ == IBV_QPT_RC && !reaches(*far, responder.address, *near)) return false;
  }
  // A UC responder accepts any starting PSN.
  if (type_ == IBV_QPT_RC && responder.first_psn != first_psn_) return false;
  if (record_->peer_incarnation.load() != node_.fabric().slot(node_.slot()).incarnation.load()) return false;

  // If the two path MTUs differ, a message gets through only if it fits in one packet at both ends.
  const std::uint32_t largest = responder.mtu_bytes == mtu_bytes_ ? ~0U : std::min(responder.mtu_bytes, mtu_bytes_);
  const std::uint32_t switch_mtu = bytes_of(std::min(near->switch_mtu, far->switch_mtu));
  const bool is_limited_by_switch = switch_mtu < std::min(mtu_bytes_, largest);
  const ReceiveRing receives(mapping_->at<ReceiveRing::Header>(responder.receive_ring));
  if (gate.identity() != route_.identity || incarnation != route_.incarnation) memory_.reset_progress();
  PortCounters& counters = node_.fabric().port_counters();
  const std::uint32_t far_index = PortCounters::index_of(responder.device, responder.port);
  route_ = {gate.identity(),
            incarnation,
            link_epoch,
            responder.pd,
            is_limited_by_switch ? switch_mtu : largest,
            is_limited_by_switch,
            responder.serves_fetches,
            receives,
            SubCqWriter(*mapping_, responder.sub_cq),
            &counters.traffic(counter_stripe_, port_index(), far_index),
            &counters.traffic(counter_stripe_, far_index, port_index())};
  if (pacer_ || (near->bandwidth == 0 && far->bandwidth == 0)) return true;
  pacer_ = std::make_unique<Pacer>(
      Pacer::End{&link_state_.devices[context_.device()].ports[port_ - 1], near->bandwidth},
      Pacer::End{&link_state_.devices[responder.device].ports[responder.port - 1], far->bandwidth});
  return true;
}

Outcome Requester::execute_when_due(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status) {
  if (!pacer_->is_due(local.size(), is_among(request.opcode, kFetches))) return {Kind::paced};
  const Outcome outcome = execute_at_responder(request, local, receive_status);
  if (outcome.kind == Kind::finished) pacer_->on_executed();
  return outcome;
}

Outcome Requester::execute_at_responder(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status) {
  if (local.size() > route_.largest_message) [[unlikely]] {
    if (route_.is_limited_by_switch) return {Kind::no_response};
    return fail_responder(ResponderError::bad_request, IBV_WC_REM_INV_REQ_ERR);
  }
  switch (request.opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_SEND_WITH_IMM: return send(request, local, receive_status);
    case IBV_WR_RDMA_READ:
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return fetch(request, local);
    default: return transfer(request, local);
  }
}

// A requester whose limit is 0 stalls for ever on some devices. It gets an error here, which is easier to find.
Outcome Requester::fetch(const ibv_send_wr& request, const SgList& local) {
  if (may_fetch_ && route_.serves_fetches) {
    return request.opcode == IBV_WR_RDMA_READ ? transfer(request, local) : apply_atomic(request, local);
  }
  node_.fabric().launch_state().report_misuse(
      "ibv_post_send on QP " + hex(own_qpn_) + ": wr_id " + std::to_string(request.wr_id) +
      " is a READ or an atomic, but " + (may_fetch_ ? "the peer's max_dest_rd_atomic" : "max_rd_atomic") + " is 0");
  return may_fetch_ ? fail_responder(ResponderError::bad_request, IBV_WC_REM_INV_REQ_ERR)
                    : failure(IBV_WC_LOC_QP_OP_ERR);
}

Outcome Requester::send(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status) {
  Cqe entry;
  if (!claim_receive(request, local.size(), entry)) return no_receive();
  if (receive_status != IBV_WC_SUCCESS) {
    return fail_receive(entry, static_cast<ibv_wc_status>(receive_status), IBV_WC_REM_OP_ERR);
  }
  ReceiveSlot& slot = route_.receives.slot(entry.slot);
  if (request.opcode == IBV_WR_SEND_WITH_INV) [[unlikely]] {
    if (!may_invalidate(request.invalidate_rkey)) return fail_receive(entry, IBV_WC_MW_BIND_ERR, IBV_WC_REM_ACCESS_ERR);
    entry.flags = static_cast<std::uint8_t>((entry.flags & Cqe::solicited) | Cqe::invalidates);
    return send_directly(entry, slot, local);
  }
  if (const ibv_sge& first = slot.sges()[0]; may_stage_ && slot.sge_count != 0 && local.size() <= first.length) {
    // A message is never staged for memory that peers can also READ or WRITE, because they could see the late copy.
    const RegionRecord* region = arena_->regions.find(first.lkey, first.addr, local.size());
    if (region != nullptr && region->allows(route_.receives.shape().pd, IBV_ACCESS_LOCAL_WRITE) &&
        (region->access & (kRemoteRights | IBV_ACCESS_MW_BIND)) == 0 && memory_.is_idle()) {
      Cqe staged = entry;
      staged.flags |= Cqe::staged;
      if (complete_receive(staged, local)) return {};
    }
  }
  return send_directly(entry, slot, local);
}

Outcome Requester::send_directly(Cqe entry, ReceiveSlot& slot, const SgList& local) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the first `count` ranges are read
  std::array<Range, kMaxSge> ranges;
  std::size_t count = 0;
  std::size_t left = local.size();
  for (const ibv_sge& sge : std::span(slot.sges(), std::min(slot.sge_count, kMaxSge))) {
    const std::size_t length = std::min<std::size_t>(left, sge.length);
    if (length == 0) continue;
    const RegionRecord* region = arena_->regions.find(sge.lkey, sge.addr, length);
    if (region == nullptr || !region->allows(route_.receives.shape().pd, IBV_ACCESS_LOCAL_WRITE)) {
      return fail_receive(entry, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
    }
    ranges[count++] = {sge.lkey, sge.addr, region->translate(sge.addr), length};
    left -= length;
  }
  if (left != 0) return fail_receive(entry, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);

  const RemoteMemory::Result result = memory_.copy(RemoteCopyRequest::Kind::write, {ranges.data(), count}, local);
  if (result != RemoteMemory::Result::done) return outcome_of(result);
  if ((entry.flags & Cqe::invalidates) != 0) {
    std::uint32_t key = entry.immediate;
    arena_->regions.place_of(key).key.compare_exchange_strong(key, 0);
  }
  complete_receive(entry, SgList());
  return {};
}

// Returns null unless both the peer's queue pair and the region or window grant `right` for the whole range.
const RegionRecord* Requester::find_remote(std::uint32_t key, std::uint64_t iova, std::uint64_t length,
                                           std::uint32_t right) const {
  const RegionRecord* region = arena_->regions.find(key, iova, length);
  const bool is_allowed = (record_->access.load() & right) != 0 && region != nullptr &&
                          region->allows(route_.pd, right) && region->is_reached_through(peer_qpn_);
  return is_allowed ? region : nullptr;
}

bool Requester::may_invalidate(std::uint32_t key) const {
  const RegionRecord& window = arena_->regions.place_of(key);
  return key != 0 && window.key.load() == key && window.qpn == peer_qpn_;
}

Outcome Requester::transfer(const ibv_send_wr& request, const SgList& local) {
  const bool reading = request.opcode == IBV_WR_RDMA_READ;
  const std::uint32_t right = reading ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if ((record_->access.load() & right) == 0) return fail_responder(ResponderError::bad_access, IBV_WC_REM_ACCESS_ERR);

  // A request of zero bytes names no memory, so its key is not checked.
  Range range{request.wr.rdma.rkey, request.wr.rdma.remote_addr, nullptr, local.size()};
  if (range.length != 0) {
    const RegionRecord* region = find_remote(range.key, range.iova, range.length, right);
    if (region == nullptr) return fail_responder(ResponderError::bad_access, IBV_WC_REM_ACCESS_ERR);
    range.address = region->translate(range.iova);
  }

  Cqe entry;
  const bool notifies = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (notifies && !claim_receive(request, local.size(), entry)) return no_receive();
  const auto result =
      memory_.copy(reading ? RemoteCopyRequest::Kind::read : RemoteCopyRequest::Kind::write, {&range, 1}, local);
  if (notifies && result == RemoteMemory::Result::done) complete_receive(entry, SgList());
  return outcome_of(result);
}

Outcome Requester::apply_atomic(const ibv_send_wr& request, const SgList& local) {
  const auto& atomic = request.wr.atomic;
  if (local.size() != sizeof(std::uint64_t)) return failure(IBV_WC_LOC_LEN_ERR);
  if (atomic.remote_addr % local.size() != 0) {
    return fail_responder(ResponderError::bad_request, IBV_WC_REM_INV_REQ_ERR);
  }
  const RegionRecord* region = find_remote(atomic.rkey, atomic.remote_addr, local.size(), IBV_ACCESS_REMOTE_ATOMIC);
  if (region == nullptr) return fail_responder(ResponderError::bad_access, IBV_WC_REM_ACCESS_ERR);
  const auto kind = request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? RemoteCopyRequest::Kind::compare_swap
                                                                : RemoteCopyRequest::Kind::fetch_add;
  const Range word{atomic.rkey, atomic.remote_addr, region->translate(atomic.remote_addr), local.size()};
  return outcome_of(memory_.apply(kind, word, atomic.compare_add, atomic.swap, local));
}

// The claim is recorded in the peer's QpRecord before it is made, so that the peer can flush the receive if this
// process dies. The claim stays until its completion is written, even if the requester has to enter the gate several
// times.
bool Requester::claim_receive(const ibv_send_wr& request, std::size_t length, Cqe& entry) {
  entry.slot = record_->claim.load() - 1;
  if (entry.slot == ReceiveRing::kNone) {
    entry.slot = route_.receives.claim(peer_qpn_, [this](std::uint32_t index) {
      record_->claim.store(index + 1);
      return !record_->gate.is_evicted();
    });
  }
  if (entry.slot == ReceiveRing::kNone) {
    record_->claim.store(0);
    return false;
  }
  const bool with_immediate = request.opcode != IBV_WR_SEND;
  entry.qpn = peer_qpn_;
  entry.length = static_cast<std::uint32_t>(length);
  entry.tag = route_.receives.slot(entry.slot).tag;
  entry.opcode = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
  entry.immediate = with_immediate ? request.imm_data : 0;
  entry.flags = static_cast<std::uint8_t>((with_immediate ? Cqe::with_immediate : 0) |
                                          ((request.send_flags & IBV_SEND_SOLICITED) != 0 ? Cqe::solicited : 0));
  return !record_->gate.is_evicted();
}

Outcome Requester::no_receive() const {
  if (record_->gate.is_evicted()) return {Kind::evicted};
  return {Kind::receiver_not_ready, IBV_WC_SUCCESS, static_cast<std::uint8_t>(record_->min_rnr_timer.load())};
}

// Writes the receive's completion and notifies the peer. Returns false if the payload is too large to be staged with
// the completion.
bool Requester::complete_receive(const Cqe& entry, const SgList& payload) {
  const SubCqWriter::Result result = route_.sub_cq.write(entry, payload);
  if (result == SubCqWriter::Result::payload_does_not_fit) return false;
  // Release order: a thread that sees the claim cleared must also see the claim's completion.
  record_->claim.store(0, std::memory_order_release);
  if (route_.receives.check_limit()) process_->notify(Topic::shared_receive_queues);
  if (result == SubCqWriter::Result::written) return true;
  if (slot_of(peer_qpn_) == node_.slot()) {
    node_.queues().find_queue_pair(peer_qpn_)->receive_completions.deliver_event();
  } else {
    process_->notify(Topic::completion_queues);
  }
  return true;
}

// The gate is closed before the completion is written, so that a program that polls the error finds its queue pair in
// the error state.
Outcome Requester::fail_receive(Cqe entry, ibv_wc_status responder_status, ibv_wc_status requester_status) {
  const Outcome outcome = fail_responder(ResponderError::bad_receive, requester_status);
  entry.status = static_cast<std::uint8_t>(responder_status);
  complete_receive(entry, SgList());
  return outcome;
}

Outcome Requester::fail_responder(ResponderError error, ibv_wc_status status) {
  // A UC responder drops a bad request silently, and stays in its state.
  if (type_ == IBV_QPT_UC && error != ResponderError::bad_receive) return failure(status);
  record_->gate.close_with_error(error);
  process_->notify(Topic::queue_pairs);
  return failure(status);
}

Outcome Requester::outcome_of(RemoteMemory::Result result) {
  switch (result) {
    case RemoteMemory::Result::done: return {};
    case RemoteMemory::Result::pending: return {Kind::pending};
    case RemoteMemory::Result::evicted: return {Kind::evicted};
    case RemoteMemory::Result::gone: return {Kind::no_response};
    case RemoteMemory::Result::fault: break;
  }
  return fail_responder(ResponderError::bad_access, IBV_WC_REM_OP_ERR);
}

}  // namespace cqpoll::mock
