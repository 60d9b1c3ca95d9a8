#include "transport/backends/shm/shm_link.h"

#include "runtime/out_of_memory.h"

namespace cqpoll::detail {
namespace {

// The start of a link's memory, which is all that an idle link touches. The two rings' buffers follow it, and then the
// two areas of in-place blocks. Each pair has the server's part first, which is the part that the server writes.
struct LinkHead {
  struct alignas(kFalseSharingBytes) Flag {
    std::atomic<std::uint32_t> value;
  };

  std::array<PacketRing::Slots, 2> slots;
  std::array<Flag, 2> is_parked;
};
constexpr std::size_t kHeadBytes = SharedMemory::kAlignment;
static_assert(sizeof(LinkHead) <= kHeadBytes);

std::size_t link_bytes(std::size_t in_place_blocks) {
  return kHeadBytes + 2 * (PacketRing::kAllBufferBytes + InPlaceBlocks::area_bytes(in_place_blocks));
}

}  // namespace

ShmLink::ShmLink(std::shared_ptr<ShmPoller> poller, Side side) : poller_(std::move(poller)), side_(side) {
  address_.process_id = static_cast<std::uint32_t>(::getpid());
  const ShmSettings& settings = poller_->settings();
  address_.in_place_blocks = static_cast<std::uint16_t>((settings.in_place_bytes + InPlaceBlocks::kBlockBytes - 1) /
                                                        InPlaceBlocks::kBlockBytes);
  if (side == Side::server) return;
  address_.socket_name = random_bits();
  address_.token = {random_bits(), random_bits()};
  address_.poller_id = poller_->id();
  address_.is_in_directory = settings.directory.empty() ? 0 : 1;
  listener_ = std::make_unique<RendezvousListener>(settings, address_);
}

void ShmLink::connect(const LinkPeer& peer) {
  const ShmAddress peer_address = ShmAddress::parse(peer.address);
  side_ == Side::server ? connect_as_server(peer_address) : connect_as_client();
}

void ShmLink::connect_as_server(const ShmAddress& client) {
  const RendezvousConnection connection(poller_->settings(), client);
  doorbell_ = poller_->doorbell_for(connection.client(), client.poller_id, [] { return std::make_shared<Doorbell>(); });
  doorbell_bit_ = doorbell_->next_bit();
  const std::uint32_t in_place_blocks = std::min(address_.in_place_blocks, client.in_place_blocks);
  const UninheritedFd file = make_shared_file("cqpoll-link", link_bytes(in_place_blocks));
  map(file, in_place_blocks);
  connection.send({client.token, doorbell_->id(), doorbell_bit_, in_place_blocks},
                  {file.get(), doorbell_->memory_file(), doorbell_->client_socket()});
}

void ShmLink::connect_as_client() {
  Handover handover = std::exchange(listener_, nullptr)->receive();
  const Handover::Terms& terms = handover.terms;
  if (terms.in_place_blocks > address_.in_place_blocks || terms.doorbell_bit >= Doorbell::kBits) {
    throw Error(Errc::protocol_error, "the server has sent shared memory on terms that were not offered");
  }
  doorbell_ = poller_->doorbell_for(handover.server, terms.doorbell_id, [&] {
    return std::make_shared<Doorbell>(terms.doorbell_id, handover.files[1], std::move(handover.files[2]));
  });
  doorbell_bit_ = terms.doorbell_bit;
  map(handover.files[0], terms.in_place_blocks);
}

void ShmLink::map(const UninheritedFd& file, std::size_t in_place_blocks) {
  memory_ = std::make_shared<SharedMemory>(file, link_bytes(in_place_blocks));
  const std::span<std::byte> bytes = memory_->bytes();
  if (!SharedMemory::allocate(bytes.first(sizeof(LinkHead)))) throw Error(out_of_memory());
  auto& head = *reinterpret_cast<LinkHead*>(bytes.data());
  const std::size_t own = side_ == Side::server ? 0 : 1;
  const std::size_t peer = 1 - own;

  const auto ring = [&](std::size_t writer) {
    return PacketRing{head.slots[writer].data(), &bytes[kHeadBytes + writer * PacketRing::kAllBufferBytes]};
  };
  writer_ = RingWriter(ring(own), poller_->buffer_bytes());
  reader_ = RingReader(ring(peer));
  own_parked_flag_ = &head.is_parked[own].value;
  peer_parked_flag_ = &head.is_parked[peer].value;

  if (in_place_blocks == 0) return;
  const std::size_t size = InPlaceBlocks::area_bytes(in_place_blocks);
  const auto area = [&](std::size_t writer) { return bytes.subspan(link_bytes(0) + writer * size, size); };
  in_place_ = std::make_shared<InPlaceBlocks>(memory_, area(own), area(peer));
}

LinkLimits ShmLink::limits() const {
  return {.max_inline = PacketRing::kSlotBytes,
          .max_sges = 2,
          .send_depth = 1 << 20,
          .packet_bytes = PacketRing::kBufferBytes,
          .peer_has_own_receives = true,
          .short_turn_bytes = PacketRing::kBufferBytes / 2,
          .has_own_buffers = true};
}

void ShmLink::attach(void* context) {
  context_ = context;
  poller_->attach(*this, *doorbell_, doorbell_bit_);
}

void ShmLink::detach() noexcept {
  writer_.leave_budget();
  poller_->detach(*this, *doorbell_, doorbell_bit_);
}

std::uint32_t ShmLink::add_receives(std::uint32_t packets) noexcept {
  const std::uint32_t added = std::min(packets, PacketRing::kWindow - window_);
  window_ += added;
  return added;
}

bool ShmLink::post(std::span<const Packet> packets) noexcept {
  const Packet& packet = packets.front();
  writer_.write({packet.sges[0].data, packet.sges[0].length});
  finish_post(packet.number, packet.signal);
  return true;
}

bool ShmLink::post_inline(const InlinePacket& packet) noexcept {
  writer_.write_short(packet.head, packet.body);
  finish_post(packet.number, packet.signal);
  return true;
}

// The peer sets its flag and then looks at the ring, and this side has written the ring and now looks at the flag. So
// one of the two sees the other.
void ShmLink::finish_post(std::uint32_t number, bool signal) noexcept {
  if (peer_parked_flag_->load() != 0) doorbell_->ring(doorbell_bit_);
  if (signal) [[unlikely]] {
    signalled_ = number;
    schedule_report();
  }
}

bool ShmLink::park() noexcept {
  if (!std::exchange(is_parked_, true)) own_parked_flag_->store(1);
  return !has_more_than_packets_ && (state_ != State::running || reader_.is_empty());
}

// Relaxed: a peer that sees this late only rings the doorbell once more.
void ShmLink::unpark() noexcept {
  if (std::exchange(is_parked_, false)) own_parked_flag_->store(0, std::memory_order_relaxed);
}

void ShmLink::on_ping_answered() noexcept { writer_.release_idle_buffers(); }

void ShmLink::schedule_report() noexcept {
  has_more_than_packets_ = true;
  poller_->schedule(*this);
}

void ShmLink::begin_drain() noexcept {
  if (state_ >= State::draining) return;
  state_ = State::draining;
  schedule_report();
}

Error ShmLink::failure() const {
  if (!has_read_garbage_) return {};
  return {Errc::protocol_error, "the peer has written garbage into the shared memory"};
}

std::size_t ShmLink::report(std::span<LinkEvent> events) noexcept {
  const std::size_t count = state_ == State::running && !has_more_than_packets_ ? report_packets(events) : 0;
  return count == 0 && has_more_than_packets_ ? report_the_rest(events) : count;
}

// The link takes about a buffer's worth of bytes at a time, so that the poller's other links do not wait for long.
std::size_t ShmLink::report_packets(std::span<LinkEvent> events) noexcept {
  std::size_t count = 0;
  for (std::size_t bytes = 0; !reader_.is_empty() && count < events.size() && bytes < PacketRing::kBufferBytes / 2;) {
    const std::optional<std::span<std::byte>> packet = reader_.take();
    if (!packet) [[unlikely]] {
      has_read_garbage_ = has_more_than_packets_ = true;
      break;
    }
    events[count++] = {LinkEvent::Kind::received, static_cast<std::uint32_t>(packet->size()), context_, packet->data()};
    bytes += packet->size();
  }
  if (in_place_ && std::exchange(has_read_since_return_, count != 0)) in_place_->return_unused();
  return count;
}

std::size_t ShmLink::report_the_rest(std::span<LinkEvent> events) noexcept {
  if (signalled_) {
    events[0] = {LinkEvent::Kind::sent, *signalled_, context_};
    signalled_.reset();
  } else if (state_ == State::running) {
    events[0] = {LinkEvent::Kind::failed, 0, context_};
    state_ = State::failed;
  } else {
    const std::size_t room = has_read_garbage_ ? 0 : std::min(events.size(), left_to_drain_);
    if (const std::size_t count = report_packets(events.first(room))) {
      left_to_drain_ -= count;
      return count;
    }
    events[0] = {LinkEvent::Kind::drained, 0, context_};
    state_ = State::drained;
  }
  has_more_than_packets_ = state_ == State::draining || (state_ == State::running && has_read_garbage_);
  return 1;
}

}  // namespace cqpoll::detail
