#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cqpoll/message.h"
#include "transport/backend_api/link.h"
#include "transport/lane/credits.h"
#include "transport/memory/ring.h"
#include "transport/wire/hello.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// What goes before a small message that has a packet to itself, and so needs neither the backlog nor the scratch block.
struct LoneHeaders {
  PacketHeader packet;
  FrameHeader frame;
};

// The sending half of a connection: it cuts and packs queued messages into packets, as far as the peer's credits and
// the send queue allow, and keeps their blocks until the device is done with them. The poller's alone.
class Sender {
 public:
  // What a message counts against the send queue's limit, so that empty ones fill it too.
  static std::size_t cost_of(const Message& message) { return message.size() + sizeof(Message); }

  // Nothing is sent before this.
  void start(const Hello& peer, LinkLimits limits);
  // For another link, before anything with frames has been sent: what is left here is what the first link may still
  // read.
  Sender take_backlog();

  void push(Message&& message) {
    backlog_bytes_ += cost_of(message);
    backlog_.push(std::move(message));
  }
  // Returns how many of the transport's own messages are now queued.
  std::size_t push_operation(Message&& message);
  // Drops the user's messages that have not begun. Returns how many.
  std::size_t cancel_waiting();
  bool has_message_above(std::size_t size);
  // End-of-stream goes after what is queued. Only operations may be pushed afterwards.
  void end() { end_ = end_ == End::not_asked ? End::queued : end_; }
  // A packet goes out even if there is nothing else to say.
  void raise(PacketHeader::Flag flag) { flags_ |= flag; }

  // What is owed goes out now, though it is less than half the window. Returns false if that cannot be.
  bool grant_early() {
    if (limits_.peer_has_own_receives) return false;
    flags_ |= kEarlyGrant;
    return true;
  }

  Window& window() { return window_; }
  // Returns false if that is more than the peer's window.
  bool add_credits(std::uint32_t credits) {
    credits_granted_ += credits;
    return (credits_ += credits) <= peer_window_;
  }
  void on_sent(std::uint32_t packet_number);

  // A one-sided transfer takes a place in the send queue, behind every message.
  bool can_transfer() const { return backlog_.empty() && has_free_slot(); }
  std::uint32_t number_transfer() {
    unsignalled_ = 0;
    return packets_posted_++;
  }

  bool has_packet_ready() const {
    return ((has_frames() && credits_ != 0) || window_.is_grant_due() || flags_ != 0) && has_free_slot();
  }
  // True once for each time that the credits have run out with messages left.
  bool begins_to_wait_for_credit() {
    return credits_ == 0 && !backlog_.empty() &&
           std::exchange(spent_at_last_wait_, credits_granted_) != credits_granted_;
  }
  // Whether so many small messages wait that nothing is gained by waiting for more.
  bool fills_a_packet() const {
    constexpr std::size_t kManyMessages = 64;
    return backlog_.size() >= kManyMessages && credits_ != 0 && has_free_slot() &&
           backlog_bytes_ - backlog_.size() * (sizeof(Message) - sizeof(FrameHeader)) >= packet_bytes_;
  }
  // Whether the message could go out now, inline, with nothing ahead of it. If so, make_lone_packet() may take it.
  bool can_send_alone(const Message& message) const {
    return message.size() <= largest_lone_message_ && message.piece_count() == 1 && backlog_.empty() && credits_ != 0 &&
           has_free_slot();
  }
  // The message and `headers` must last until the packet is posted.
  InlinePacket make_lone_packet(const Message& message, LoneHeaders& headers) {
    --credits_;
    headers = {next_header(0), FrameHeader(FrameKind::last, message.size())};
    InlinePacket packet{std::as_bytes(std::span(&headers, 1)), message.piece(0)};
    number(packet);
    return packet;
  }
  // Valid until the next call on this queue. None if the queue has no scratch block for now. Throws std::bad_alloc.
  std::span<const Packet> make_packets(Queue& queue, std::size_t most);

  std::size_t backlog_bytes() const { return backlog_bytes_; }
  std::uint32_t packets_made() const { return sequence_; }
  std::uint32_t packets_sent() const { return packets_sent_; }
  bool holds_blocks() const { return !held_.empty(); }
  bool has_posted_end() const { return end_ == End::posted; }
  bool has_sent_end_seen() const { return end_seen_ == End::delivered; }

 private:
  class Builder;
  enum class End : std::uint8_t { not_asked, queued, posted, delivered };

  struct Held {
    std::uint32_t packet_number;
    BlockRef block;
  };

  static constexpr std::uint8_t kEarlyGrant = 0x80;  // among the flags, but never sent
  static constexpr std::uint32_t kLoneOverhead = sizeof(LoneHeaders);

  PacketHeader next_header(std::uint8_t flags) {
    return {.flags = flags, .credits = window_.grant(), .sequence = sequence_++};
  }
  // The interval is no longer than the queue, so a full queue always holds a request that will bring slots back.
  template <class AnyPacket>
  void number(AnyPacket& packet) {
    packet.number = packets_posted_++;
    packet.signal = ++unsignalled_ >= signal_interval_;
    if (packet.signal) unsignalled_ = 0;
  }
  bool has_free_slot() const { return packets_posted_ - packets_sent_ < queue_depth_; }
  bool has_frames() const { return !backlog_.empty() || end_ == End::queued; }
  PacketHeader next_header_with_flags();
  void number_with_flags(Packet& packet);
  std::span<const Packet> make_bare_packet(Workbench& bench);
  void make_packet(Queue& queue, Packet& packet);
  void add_frames(Builder& builder);
  bool add_small_whole(const Message& message, Builder& builder) const;
  bool add_frame_of(const Message& message, Builder& builder);

  std::uint32_t queue_depth_ = 0;
  std::uint32_t signal_interval_ = 1;
  std::uint32_t packet_bytes_ = 0;
  std::uint32_t peer_window_ = 0;
  std::size_t largest_lone_message_ = 0;
  LinkLimits limits_;

  Ring<Message> backlog_;
  std::size_t backlog_bytes_ = 0;
  std::size_t next_piece_ = 0;  // how far the oldest message has gone out
  std::size_t piece_offset_ = 0;
  End end_ = End::not_asked;
  bool is_inside_message_ = false;
  std::size_t operations_queued_ = 0;
  std::uint8_t flags_ = 0;
  Window window_;

  std::uint32_t credits_ = 0;
  std::uint32_t credits_granted_ = 0;
  std::uint32_t spent_at_last_wait_ = 0;
  std::uint32_t sequence_ = 0;
  std::uint32_t packets_posted_ = 0;
  std::uint32_t packets_sent_ = 0;
  std::uint32_t unsignalled_ = 0;
  bool holds_unsignalled_ = false;
  End end_seen_ = End::not_asked;
  std::uint32_t end_seen_packet_ = 0;
  Ring<Held> held_;
};

}  // namespace cqpoll::detail
