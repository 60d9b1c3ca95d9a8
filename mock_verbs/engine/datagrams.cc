#include "mock_verbs/engine/datagrams.h"

#include "mock_verbs/engine/route_header.h"
#include "mock_verbs/fabric/reach.h"

namespace cqpoll::mock {
namespace {

// A busy receiver makes the sender wait, as a lossless link does. If the receiver's mailbox stays full for this long,
// as when the receiver is stopped, datagrams to that receiver are dropped.
constexpr std::chrono::seconds kLongestBackPressure{1};
constexpr std::uint32_t kUseOwnQkey = 1U << 31;

// RoCE packets have no service level. ConnectX reports the packet's type in that field of the completion, and UCX needs
// the type to parse the header.
std::uint8_t kind_of_packet(const GidEntry& source) {
  constexpr std::uint8_t kInUdp = 8;
  if (source.type != IBV_GID_TYPE_ROCE_V2) return 0;
  return is_ipv4(source.gid) ? kInUdp | 2 : kInUdp | 1;
}

void write(Datagram& datagram, const Datagrams::UdQp& from, const ibv_send_wr& request, const SgList& payload) {
  const PortSpec& port = *from.context->spec().port(from.port);
  const ibv_ah_attr& address = static_cast<const AddressHandle*>(request.wr.ud.ah)->attributes;
  datagram.source = {from.qpn, port.lid, port.ethernet ? kind_of_packet(port.gids[address.grh.sgid_index]) : address.sl,
                     address.is_global != 0};
  datagram.address = address;
  datagram.is_ethernet = port.ethernet;
  datagram.has_immediate = request.opcode == IBV_WR_SEND_WITH_IMM;
  datagram.is_solicited = (request.send_flags & IBV_SEND_SOLICITED) != 0;
  datagram.qpn = request.wr.ud.remote_qpn & 0xff'ffff;
  datagram.qkey = (request.wr.ud.remote_qkey & kUseOwnQkey) != 0 ? from.qkey : request.wr.ud.remote_qkey;
  datagram.immediate = datagram.has_immediate ? request.imm_data : 0;
  datagram.length = static_cast<std::uint32_t>(sizeof(ibv_grh) + payload.size());
  ibv_grh header{};
  if (address.is_global != 0) header = route_header(port.gids[address.grh.sgid_index], address.grh, payload.size());
  std::memcpy(datagram.bytes.data(), &header, sizeof(header));
  payload.copy_to(datagram.bytes.data() + sizeof(header));
}

}  // namespace

Datagrams::Datagrams(NodeCore& node) : node_(node) {
  const std::lock_guard lock(node_.control_mutex());
  node_.agent().subscribe(Topic::mailboxes, *this);
}

bool Datagrams::is_up(const UdQp& qp) const {
  return qp.context->spec().port(qp.port)->active &&
         node_.fabric().link_state().carries_packets(qp.context->device(), qp.port);
}

bool Datagrams::send(const UdQp& from, const ibv_send_wr& request, const SgList& payload, std::uint8_t receive_status) {
  using Result = Mailboxes<Datagram>::Result;
  const std::uint32_t slot = slot_of(request.wr.ud.remote_qpn) % kProcessSlots;
  ProcessSlot& process = node_.fabric().slot(slot);
  const std::uint32_t incarnation = process.incarnation.load();
  if (!ProcessSlot::is_alive(incarnation) || !is_up(from)) return true;

  std::unique_lock lock(sending_);
  const Result result = node_.arena_of(slot).datagrams.post(node_.slot(), incarnation, [&](Datagram& datagram) {
    write(datagram, from, request, payload);
    datagram.receive_status = receive_status;
  });
  if (result == Result::full) {
    if (full_since_[slot] == Clock::time_point()) full_since_[slot] = Clock::now();
    return Clock::now() - full_since_[slot] > kLongestBackPressure;
  }
  full_since_[slot] = {};
  lock.unlock();
  if (slot == node_.slot()) {
    collect();
  } else if (result == Result::notify_reader) {
    process.notify(Topic::mailboxes);
  }
  return true;
}

void Datagrams::open(const UdQp& qp, const QpEntry& queue_pair) {
  collect();
  const std::lock_guard lock(receiving_);
  recipients_[qp.qpn] = {qp, &queue_pair};
}

void Datagrams::close(std::uint32_t qpn) {
  collect();
  const std::lock_guard lock(receiving_);
  recipients_.erase(qpn);
}

void Datagrams::collect() {
  const std::lock_guard lock(receiving_);
  ProcessSlot& own = node_.fabric().slot(node_.slot());
  const bool has_more = node_.arena().datagrams.collect(
      own.incarnation.load(), [this](Datagram& datagram) { deliver(datagram); },
      [this](std::uint32_t slot) { node_.fabric().slot(slot).notify(Topic::queue_pairs); });
  if (has_more) own.notify(Topic::mailboxes);
}

void Datagrams::deliver(Datagram& datagram) {
  const auto found = recipients_.find(datagram.qpn);
  if (found == recipients_.end()) return;
  const auto& [qp, queue_pair] = found->second;
  const PortSpec& port = *qp.context->spec().port(qp.port);
  ResponderGate& gate = node_.arena().queue_pairs[index_of(qp.qpn)].gate;
  if (!gate.state().is_open() || !is_up(qp) || datagram.qkey != qp.qkey) return;
  if (port.ethernet != datagram.is_ethernet || !answers_to(port, datagram.address)) return;
  node_.fabric()
      .port_counters()
      .traffic(queue_pair->receive_completions.counter_stripe(), PortCounters::kNoPort,
               PortCounters::index_of(qp.context->device(), qp.port))
      .add(datagram.length - sizeof(ibv_grh), bytes_of(IBV_MTU_4096));

  std::optional<Cqe> entry = queue_pair->receives.fill_next(qp.qpn, {datagram.bytes.data(), datagram.length});
  if (!entry) return;
  if (datagram.receive_status != IBV_WC_SUCCESS) entry->status = datagram.receive_status;
  entry->immediate = datagram.immediate;
  entry->flags = static_cast<std::uint8_t>(Cqe::datagram | (datagram.has_immediate ? Cqe::with_immediate : 0) |
                                           (datagram.is_solicited ? Cqe::solicited : 0));
  if (entry->status != IBV_WC_SUCCESS) {
    gate.close_with_error(ResponderError::bad_receive);
    node_.fabric().slot(node_.slot()).notify(Topic::queue_pairs);
  }
  SgList source;
  source.add(&datagram.source, sizeof(datagram.source));
  queue_pair->receive_completions.write(*entry, source);
}

}  // namespace cqpoll::mock
