#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "cqpoll/message.h"
#include "transport/backend_api/link.h"
#include "transport/lane/backlog.h"
#include "transport/lane/credits.h"
#include "transport/lane/keepalive.h"
#include "transport/lane/lane_owner.h"
#include "transport/lane/time_slice.h"

namespace cqpoll::detail {

// One link, with the protocol state that belongs to that link and not to its connection: sequence numbers, credits,
// send slots and keepalive. A lane deals in packets and their headers; the frames inside are its owner's. Other
// threads make and destroy a lane. In between, only the shard's poller calls it.
class Lane {
 public:
  enum class State : std::uint8_t {
    probing,   // the client pings, the server answers, and the client says `open`; no frame is sent meanwhile
    up,        // frames may flow
    draining,  // nothing more is posted, but packets that had arrived are still delivered
    flushed,   // all of those have been delivered
    detached,  // the link has no more events
  };
  enum class Role : std::uint8_t { client, server };
  enum class Health : std::uint8_t { good, peer_is_silent, peer_has_no_room };
  enum class PostResult : std::uint8_t { done, no_scratch, link_failed };
  enum class Turn : std::uint8_t { is_full, is_short };  // see LinkLimits::short_turn_bytes

  struct Config {
    Role role = Role::client;
    std::uint16_t path_number = 0;  // Path::number
    std::uint32_t max_window = 0;   // the most credits that the peer may hold
    std::uint32_t peer_window = 0;  // the most credits that this side may hold
    std::uint64_t own_device = 0;   // this and the next are Device::id()s, which choose the keys of an operation
    std::uint64_t peer_device = 0;
    bool is_in_band = false;       // the link runs on the socket of the hellos
    bool has_alternative = false;  // the handshake can go on to another link if the probe fails
    bool pads_probe = false;       // the client's first ping, and so its pong, are as long as a packet may be
    bool takes_notes = false;
    bool has_failover = false;  // pings and pongs are signalled, so that the loss of either shows at its sender
    bool is_unframed = false;   // see ForeignWire; both windows are then fixed from the start
  };

  // The link must be connected.
  Lane(std::unique_ptr<Link> link, const Config& config);

  State state() const { return state_; }
  const Config& config() const { return config_; }
  const LinkLimits& limits() const { return limits_; }
  LaneOwner& owner() const { return *owner_; }
  std::shared_ptr<LinkPoller> link_poller() const { return link_->poller(); }
  std::shared_ptr<InPlaceBlocks> in_place_blocks() const { return link_->in_place_blocks(); }

  // lane.cc: the lane's life.

  // For Shard::attach(), which passes on std::bad_alloc, and Shard::detach().
  void attach(LaneOwner& owner, FrameSink& sink, TxBatch& batch, TimeSlice& slice);
  void detach() noexcept;
  void set_owner(LaneOwner& owner) { owner_ = &owner; }
  // Takes the owner, the sink and the backlog of a lane that has carried the same connection's frames until now.
  void take_over(Lane& earlier) noexcept;

  // Takes every kind of event but `received`.
  void on_event(const LinkEvent& event) noexcept;
  // Only for a lane that is up.
  Health tick();
  // Counts the packets that show a peer at work, which pings and pongs do only if they say `busy` or grant credit.
  std::uint32_t useful_packets_received() const { return packets_received_ - control_packets_received_; }
  // These two counts wrap around. The second is of the packets that the peer's latest pong has confirmed.
  std::uint32_t packets_with_frames_received() const { return packets_received_ - frameless_packets_received_; }
  std::uint32_t packets_with_frames_confirmed() const { return spent_when_confirmed_; }
  // Raises a ping, which the owner must transmit. Returns false if an earlier ping is unanswered. A note goes in place
  // of frames, and must stay as it is until the pong.
  bool ping(const std::string* note = nullptr);

  void begin_drain() noexcept;
  // For a drain that the device has not finished in time. The device counts as flushed from the first call on.
  void on_drain_timeout(bool is_last) noexcept;
  Error failure() const { return link_->failure(); }
  std::optional<std::uint32_t> denied_request() const { return link_->denied_request(); }
  Error outage() const { return link_->outage(); }
  bool may_use_memory() const { return link_ && link_->may_use_memory(); }
  // For a detached lane. It is slow, but ends all of the device's access to memory.
  void destroy_link() { link_.reset(); }

  // lane_rx.cc: what the lane receives.

  // Returns whether the owner now has something to transmit.
  bool on_packet(const LinkEvent& packet) noexcept;
  // Call it before each transmission of a pause, so that the lane grants no credit, and once when the pause ends.
  void set_paused(bool is_paused) { rx_credits_.set_paused(is_paused); }
  bool has_backlog() const { return !backlog_.empty(); }
  // Delivers from the backlog, up to the end of a message or until the time slice interrupts. Returns whether another
  // call would deliver more.
  bool deliver_backlog() noexcept;
  // From now on the lane ignores packets, headers included, and drops its backlog.
  void discard_input() noexcept;

  // lane_unframed.cc: what is different if the packets have no headers, and so no flags, pings or notes.

  // Ends the probing, unless the peer's first bytes have done so. Throws std::bad_alloc.
  void open_unframed();

  // lane_tx.cc: what the lane sends.

  // A packet with this flag goes out even if there are no frames.
  void raise(PacketHeader::Flag flag) { flags_ = static_cast<std::uint16_t>(flags_ | flag); }
  bool has_sent_end_seen() const { return end_seen_ == EndSeen::sent; }
  bool has_free_slot() const { return slots_.has_free_slot(); }
  const SendSlots& slots() const { return slots_; }
  // Asks for twice the send slots. Returns whether there are more now.
  [[gnu::noinline]] bool deepen_send_queue();
  bool can_post_frames() const { return has_credit() && has_free_slot(); }
  // Whether post_packets() would post something, apart from frames that the source has gained since the last call.
  bool has_packet_ready() const { return is_packet_due(has_waiting_frames_); }
  // For a lane that is about to end without a close. Returns true once the peer's host has all that was posted, and
  // otherwise makes sure that the device will say so; the owner must then transmit.
  bool confirm_sends();
  // Apart from inline packets, of which the device does not tell.
  bool has_sends_in_flight() const { return slots_.holds_blocks() || link_->has_unacknowledged_bytes(); }
  // Returns true once for each time that the credits have run out.
  bool note_credit_wait();

  // Whether send_inline() may take a message that is this one piece.
  bool can_send_inline(const Piece& message) const {
    return message.size <= largest_inline_message_ && can_post_frames();
  }
  // For an owner whose FrameSource has to see every frame.
  void forbid_inline_messages() { largest_inline_message_ = 0; }
  // Posts the message as a packet of its own, with no copy to the scratch block. Returns false if the link has failed.
  bool send_inline(const Piece& message);
  // These two throw std::bad_alloc. The first posts one batch, as far as credits and slots allow; the second, one
  // packet.
  PostResult post_packets(FrameSource& source, Turn turn = Turn::is_full);
  PostResult post_one_packet(FrameSource& source) { return post_batch(source, limits_.packet_bytes); }
  // There must be a free slot for each request. Numbers the requests, and returns false if the link has failed.
  bool post_rma(RmaChain& chain);

 private:
  enum class EndSeen : std::uint8_t { not_posted, posted, sent };

  enum class DeviceDrain : std::uint8_t { under_way, flushed, drained };

  // Kept among `flags_`, but never sent: a packet is to go out now, even with nothing in it but the credits owed.
  static constexpr std::uint16_t kSendNow = 0x100;

  void raise_for_keepalive(PacketHeader::Flag flag);
  void ping_for_keepalive();
  void note_drain(DeviceDrain progress) noexcept;
  void report_drain() noexcept;

  void shrink_if_idle();
  Violation receive(const LinkEvent& packet);
  [[gnu::noinline]] Violation take_control(const PacketHeader& header, bool has_frames);
  [[gnu::noinline]] Violation take_note(const PacketHeader& header, const Piece& bytes);
  [[gnu::noinline]] Violation review_window();
  [[gnu::noinline]] void defer(const Piece& frames, bool withholds_credit);
  Violation deliver_to_end_of_message();

  [[gnu::noinline]] Violation receive_unframed(const LinkEvent& packet);
  [[gnu::noinline]] void write_unframed_packet(PacketBuilder& builder, FrameSource* source);
  Health tick_unframed();

  bool has_credit() const { return tx_credits_.granted != tx_credits_.spent; }
  bool is_packet_due(bool has_frames) const {
    return ((has_frames && has_credit()) || rx_credits_.is_grant_due() || flags_ != 0) && has_free_slot();
  }
  PacketHeader next_header(std::uint16_t flags);
  PostResult post_batch(FrameSource& source, std::size_t max_bytes);
  PostResult post_from_send_buffer(FrameSource& source, std::size_t max_bytes);
  std::size_t make_batch(FrameSource& source, std::size_t max_packets);
  void make_packet(FrameSource& source, Packet& packet);
  std::size_t make_packet_without_scratch(FrameSource& source);
  void write_packet(PacketBuilder& builder, FrameSource* source);
  [[gnu::noinline]] void write_in_place_of_frames(PacketBuilder& builder);
  void finish_packet(Packet& packet);
  [[gnu::noinline]] void note_flags_posted(Packet& packet);

  const Config config_;
  const LinkLimits limits_;
  std::uint32_t largest_inline_message_;
  SendSlots slots_;
  std::unique_ptr<Link> link_;  // declared after `slots_`, so that the link is destroyed before the blocks that it uses
  LaneOwner* owner_ = nullptr;
  FrameSink* sink_ = nullptr;
  TxBatch* batch_ = nullptr;
  TimeSlice* slice_ = nullptr;
  const std::string* note_ = nullptr;  // of the ping that has been raised
  Backlog backlog_;
  State state_ = State::probing;
  DeviceDrain device_drain_ = DeviceDrain::under_way;  // the owner hears of it once the backlog is empty

  TxCredits tx_credits_;
  RxCredits rx_credits_;
  Keepalive keepalive_;
  std::uint32_t packets_received_ = 0;  // which is also the sequence number that the next packet must have
  std::uint32_t control_packets_received_ = 0;
  std::uint32_t frameless_packets_received_ = 0;
  std::uint32_t last_needless_packet_ = 0;
  std::uint32_t needless_packets_in_a_row_ = 0;
  std::uint32_t packets_made_ = 0;
  std::uint32_t spent_at_last_credit_wait_ = 0;
  std::uint32_t spent_at_ping_ = 0;
  std::uint32_t spent_when_confirmed_ = 0;
  std::uint32_t unnoticed_by_peer_ = 0;  // the unframed packets and their credits since one woke the peer
  std::uint16_t flags_ = 0;              // for the next packet
  bool has_waiting_frames_ = false;
  EndSeen end_seen_ = EndSeen::not_posted;
  std::uint32_t end_seen_request_ = 0;
};

}  // namespace cqpoll::detail
