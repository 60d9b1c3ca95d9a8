#pragma once

#include <cstdlib>

#include "transport/connection/rx_queue.h"
#include "transport/connection/served_operations.h"
#include "transport/connection/tx_queue.h"
#include "transport/wire/rail_note.h"

namespace cqpoll::detail {

inline constexpr std::size_t kLargestMessage = 600;
inline constexpr std::uint32_t kMaxWindow = 8;

inline void require(bool holds) {
  if (!holds) std::abort();
}

struct ExposedMemory {
  ExposedMemory() { table->add(core); }

  std::vector<std::byte> memory{300};
  std::shared_ptr<ExposureTable> table = std::make_shared<ExposureTable>();
  std::shared_ptr<ExposureCore> core =
      std::make_shared<ExposureCore>(table, MemoryRange{memory}, MemoryRegions(), Access::read_write);
};

// Takes every packet, and checks that the lane never grants more credits than the peer has earned.
class CheckingLink final : public Link {
 public:
  CheckingLink(std::int64_t& peer_credits, std::shared_ptr<InPlaceBlocks> in_place)
      : peer_credits_(peer_credits), in_place_(std::move(in_place)) {}

  void connect(const LinkPeer& /*peer*/) override {}
  LinkLimits limits() const override { return {.max_inline = 64, .send_depth = 1 << 30, .packet_bytes = 128}; }
  std::shared_ptr<LinkPoller> poller() const override { return nullptr; }
  std::shared_ptr<InPlaceBlocks> in_place_blocks() const override { return in_place_; }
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
  const std::shared_ptr<InPlaceBlocks> in_place_;
};

// The server's side of a connection, without a poller. It answers with grants and flags, and sends no messages.
class Server final : public LaneOwner, RxQueue::Observer {
 public:
  // `during_handler` runs for each message, while the rest of its packet is unread.
  explicit Server(
      std::shared_ptr<InPlaceBlocks> in_place = {}, std::function<void()> during_handler = [] {})
      : during_handler_(std::move(during_handler)),
        lane_(std::make_unique<CheckingLink>(peer_credits_, std::move(in_place)),
              {.role = Lane::Role::server, .max_window = kMaxWindow, .peer_window = kMaxWindow, .takes_notes = true}) {
    batch_.scratch.block.reset(allocate_block(1024));
    handlers_.add_handle();
    lane_.attach(*this, rx_queue_, batch_, slice_);
    rx_queue_.set_lane(lane_, true);
  }
  ~Server() { rx_queue_.discard(); }

  // Returns false once the peer has broken the protocol.
  bool take(std::span<std::byte> bytes, Block* block, std::uint8_t options) {
    is_open_ = is_open_ || peer_credits_ > 0;
    if (bytes.size() > sizeof(PacketHeader)) {
      const unsigned in_place_of_frames = PacketHeader::note | (is_open_ ? 0 : PacketHeader::padded);
      if ((load<PacketHeader>(bytes.data()).flags & in_place_of_frames) == 0) --peer_credits_;
    }
    rx_queue_.set_paused((options & 2) != 0);
    if ((options & 4) != 0) slice_.expire();
    const auto size = static_cast<std::uint32_t>(bytes.size());
    lane_.on_packet({LinkEvent::Kind::received, size, &lane_, bytes.data(), block});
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
  Violation on_note(std::string_view bytes) override {
    const std::optional<RailNote> note = RailNote::parse(bytes);
    require(!note || note->encode() == bytes);
    return note ? nullptr : "bad";
  }
  void on_drained() noexcept override {}
  void on_removed() noexcept override {}
  bool awaits_flush() const noexcept override { return false; }
  void finish_stop() noexcept override {}
  void on_peer_closing() noexcept override {}
  void on_peer_end() noexcept override { has_peer_ended_ = true; }
  void on_message_dropped() noexcept override { require(false); }
  void on_ready_for_frames() noexcept override {}

  // The real token is random, so a token of 0 stands for it.
  Violation on_operation(Message request) override {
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
    during_handler_();
  }

  const std::function<void()> during_handler_;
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
  Lane lane_;
};

}  // namespace cqpoll::detail
