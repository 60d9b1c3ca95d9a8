#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cqpoll/message.h"
#include "transport/backend.h"
#include "transport/hello.h"
#include "transport/ring.h"
#include "transport/wire.h"

namespace cqpoll::detail {

// Where one poller puts packets together. Headers and small payloads are written to the scratch block.
struct Workbench {
  std::array<Packet, Packet::kMaxBatch> packets{};
  BlockRef scratch;
  std::size_t scratch_used = 0;
};

// A packet for one small message, which needs neither the backlog nor the scratch block.
struct LonePacket {  // NOLINT(cppcoreguidelines-pro-type-member-init): make_lone_packet() fills in what is read
  PacketHeader header;
  FrameHeader frame;
  Packet packet;
};

// The sending half of a connection: it cuts and packs queued messages into packets, as far as the peer's credits and
// the send queue allow, and keeps their blocks until the device is done with them. The poller's alone.
class Sender {
 public:
  // What a message counts against the send queue's limit, so that empty ones fill it too.
  static std::size_t cost_of(const Message& message) { return message.size() + sizeof(Message); }

  // Nothing is sent before this.
  void start(const TransportOptions& options, const Hello& peer, LinkLimits limits);

  void push(Message&& message) {
    backlog_bytes_ += cost_of(message);
    backlog_.push(std::move(message));
  }
  // End-of-stream goes after what is queued. Nothing may be pushed afterwards.
  void end() { end_ = end_ == End::not_asked ? End::queued : end_; }
  // A packet goes out even if there is nothing to say.
  void greet() { must_speak_ = true; }

  // The peer has sent a packet with frames. Returns false if it had no credit for that.
  bool owe_credit() { return ++credits_owed_ <= own_window_; }
  // Returns false if that is more than the peer's window.
  bool add_credits(std::uint32_t credits) { return (credits_ += credits) <= peer_window_; }
  void on_sent(std::uint32_t packet_number);

  bool has_packet_ready() const {
    return ((has_frames() && credits_ != 0) || credits_owed_ >= grant_threshold_ || must_speak_) && has_free_slot();
  }
  // Whether the message could go out now, inline, with nothing ahead of it. If so, make_lone_packet() may take it.
  bool can_send_alone(const Message& message) const {
    return message.size() <= largest_lone_message_ && message.piece_count() == 1 && backlog_.empty() && credits_ != 0 &&
           has_free_slot();
  }
  // The message and `lone` must last until the packet is posted.
  void make_lone_packet(const Message& message, LonePacket& lone) {
    --credits_;
    lone.header = next_header();
    lone.frame = FrameHeader(FrameKind::last, message.size());
    lone.packet.segments[0] = {reinterpret_cast<const std::byte*>(&lone), kLoneOverhead, 0};
    lone.packet.segments[1] = {message.piece(0).data(), static_cast<std::uint32_t>(message.size()), 0};
    lone.packet.segment_count = 2;
    lone.packet.is_inline = true;
    number(lone.packet);
  }

  // Valid until the next call on this workbench. Throws std::bad_alloc.
  std::span<const Packet> make_packets(Workbench& bench);

  std::size_t backlog_bytes() const { return backlog_bytes_; }
  std::uint32_t packets_sent() const { return packets_sent_; }
  bool has_posted_end() const { return end_ >= End::posted; }
  bool has_delivered_end() const { return end_ == End::delivered; }

 private:
  class Builder;
  enum class End : std::uint8_t { not_asked, queued, posted, delivered };

  struct Held {
    std::uint32_t packet_number;
    BlockRef block;
  };

  static constexpr std::uint32_t kLoneOverhead = sizeof(PacketHeader) + sizeof(FrameHeader);

  PacketHeader next_header() {
    must_speak_ = false;
    return {.credits = static_cast<std::uint16_t>(std::exchange(credits_owed_, 0)), .sequence = packets_posted_};
  }
  // The interval is no longer than the queue, so a full queue always holds a request that will bring slots back.
  void number(Packet& packet) {
    packet.number = packets_posted_++;
    packet.signal = ++unsignalled_ >= signal_interval_ || end_ == End::posted;
    if (packet.signal) unsignalled_ = 0;
  }
  bool has_free_slot() const { return packets_posted_ - packets_sent_ < queue_depth_; }
  bool has_frames() const { return !backlog_.empty() || end_ == End::queued; }
  void make_packet(Workbench& bench, Packet& packet);
  void add_frames(Builder& builder);
  bool add_small_whole(const Message& message, Builder& builder) const;
  bool add_frame_of(const Message& message, Builder& builder);

  std::uint32_t queue_depth_ = 0;
  std::uint32_t signal_interval_ = 1;
  std::uint32_t packet_bytes_ = 0;
  std::uint32_t peer_window_ = 0;
  std::uint32_t own_window_ = 0;
  std::uint32_t grant_threshold_ = 1;
  std::size_t largest_lone_message_ = 0;
  LinkLimits limits_;

  Ring<Message> backlog_;
  std::size_t backlog_bytes_ = 0;
  std::size_t next_piece_ = 0;  // how far the oldest message has gone out
  std::size_t piece_offset_ = 0;
  End end_ = End::not_asked;
  bool must_speak_ = false;

  std::uint32_t credits_ = 0;
  std::uint32_t credits_owed_ = 0;
  std::uint32_t packets_posted_ = 0;
  std::uint32_t packets_sent_ = 0;
  std::uint32_t unsignalled_ = 0;
  bool holds_unsignalled_ = false;
  std::uint32_t end_packet_ = 0;
  Ring<Held> held_;
};

}  // namespace cqpoll::detail
