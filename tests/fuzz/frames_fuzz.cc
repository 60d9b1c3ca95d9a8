// Feeds a peer's packets to a lane and its RxQueue, and so covers headers, flags, credits, the backlog, frames,
// reassembly, and the serving of reads and writes. In the input, each packet follows one byte of options and one byte
// of length.
#include <cstdlib>

#include "transport/connection/rma.h"
#include "transport/connection/rx_queue.h"

namespace {

using namespace cqpoll;
using namespace cqpoll::detail;

constexpr std::size_t kLargestMessage = 600;
constexpr std::uint32_t kMaxWindow = 8;

void require(bool holds) {
  if (!holds) std::abort();
}

// A block of the exact size on the heap, so that reading one byte too far shows.
BlockRef make_exact_block(std::size_t size) {
  auto* block = new BorrowedBlock;
  auto* bytes = new std::byte[size];
  block->data = bytes;
  block->on_release = [bytes] { delete[] bytes; };
  return BlockRef(block);
}

struct ExposedMemory {
  ExposedMemory() { table->add(core); }

  std::vector<std::byte> memory{300};
  std::shared_ptr<ExposureTable> table = std::make_shared<ExposureTable>();
  std::shared_ptr<ExposureCore> core =
      std::make_shared<ExposureCore>(table, memory, MemoryRegions(), Access::read_write);
};

// Takes every packet, and checks that the lane never grants more credits than the peer has earned.
class CheckingLink final : public Link {
 public:
  explicit CheckingLink(std::int64_t& peer_credits) : peer_credits_(peer_credits) {}

  void connect(const LinkPeer& /*peer*/) override {}
  LinkLimits limits() const override { return {.max_inline = 64, .send_depth = 1 << 30, .packet_bytes = 128}; }
  std::shared_ptr<LinkPoller> poller() const override { return nullptr; }
  void attach(void* /*context*/) override {}
  void detach() noexcept override {}
  std::uint32_t add_receives(std::uint32_t packets) noexcept override { return packets; }
  bool post(std::span<const Packet> packets) noexcept override {
    for (const Packet& packet : packets) peer_credits_ += load<PacketHeader>(packet.sges[0].data).credits;
    require(peer_credits_ <= kMaxWindow);
    return true;
  }
  bool post_inline(const InlinePacket& /*packet*/) noexcept override { return true; }
  void begin_drain() noexcept override {}
  bool may_be_destroyed() const noexcept override { return true; }
  Error failure() const override { return {}; }

 private:
  std::int64_t& peer_credits_;
};

// The server's side of a connection, without a poller. It answers with grants and flags, and sends no messages.
class Server final : public LaneOwner, RxQueue::Observer {
 public:
  Server() {
    batch_.scratch.block.reset(allocate_block(1024));
    handlers_.add_handle();
    lane_.attach(*this, rx_queue_, batch_, slice_);
  }
  ~Server() { rx_queue_.discard(); }

  // Returns false once the peer has broken the protocol.
  bool take(std::span<const std::uint8_t> bytes, std::uint8_t options) {
    const BlockRef block = make_exact_block(bytes.size());
    std::ranges::copy(std::as_bytes(bytes), block->data);
    is_open_ = is_open_ || peer_credits_ > 0;
    if (bytes.size() > sizeof(PacketHeader)) {
      const bool is_padding = !is_open_ && (load<PacketHeader>(block->data).flags & PacketHeader::padded) != 0;
      if (!is_padding) --peer_credits_;
    }
    rx_queue_.set_paused((options & 2) != 0);
    if ((options & 4) != 0) slice_.expire();
    const auto size = static_cast<std::uint32_t>(bytes.size());
    lane_.on_packet({LinkEvent::Kind::received, size, &lane_, block->data, (options & 1) != 0 ? block.get() : nullptr});
    if ((options & 8) != 0) deliver_backlog((options & 16) != 0);
    if (has_failed_) return false;
    require(peer_credits_ >= 0);
    batch_.scratch_used = 0;
    lane_.post_packets(tx_queue_);
    return true;
  }

 private:
  void deliver_backlog(bool frame_by_frame) {
    slice_.begin_round_robin();
    slice_.set_frame_by_frame(frame_by_frame);
    for (bool has_more = true; has_more && !has_failed_;) has_more = lane_.deliver_backlog();
    slice_.end_round_robin();
  }

  void on_violation(Violation /*violation*/) noexcept override { has_failed_ = true; }
  void on_drained() noexcept override {}
  void on_removed() noexcept override {}
  bool awaits_flush() const noexcept override { return false; }
  void finish_stop() noexcept override {}
  void on_peer_closing() noexcept override {}
  void on_peer_end() noexcept override { has_peer_ended_ = true; }
  void on_message_dropped() noexcept override { require(false); }
  void on_ready_for_frames() noexcept override {}

  // The real token is random, so a token of 0 stands for it.
  Violation on_operation(const Message& request) override {
    static const ExposedMemory exposed;
    if (request.size() < sizeof(OperationHeader)) return "short";
    OperationHeader header = header_of(request);
    if (header.token == 0) header.token = exposed.core->key().fixed.token;
    Message reply;
    return serve_operation(*exposed.table, Message(bytes_of(header) + request.to_string().substr(sizeof(header))),
                           reply);
  }

  void on_message(const Message& message) const {
    require(message.to_string().size() <= kLargestMessage && !has_peer_ended_);
  }

  bool is_open_ = false;
  bool has_failed_ = false;
  bool has_peer_ended_ = false;
  std::int64_t peer_credits_ = 0;
  ReassemblyBudget budget_{kLargestMessage, kLargestMessage};
  TimeSlice slice_;
  Counter bytes_received_;
  HandlerSet handlers_{
      nullptr, {.on_message = [this](Connection&, const Message& each) { on_message(each); }}, nullptr};
  RxQueue rx_queue_{{.zerocopy_min_size = 16, .max_message_size = kLargestMessage},
                    budget_,
                    slice_,
                    handlers_,
                    *this,
                    bytes_received_};
  TxQueue tx_queue_;
  TxBatch batch_;
  Lane lane_{std::make_unique<CheckingLink>(peer_credits_),
             {.role = Lane::Role::server, .max_window = kMaxWindow, .peer_window = kMaxWindow}};
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Server server;
  std::span input(data, size);
  while (input.size() >= 2) {
    const auto bytes = input.subspan(2, std::min<std::size_t>(input[1], input.size() - 2));
    if (!server.take(bytes, input[0])) break;
    input = input.subspan(2 + bytes.size());
  }
  return 0;
}
