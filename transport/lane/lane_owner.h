#pragma once

#include <boost/intrusive/list_hook.hpp>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>

#include "runtime/out_of_memory.h"
#include "transport/backend_api/link.h"
#include "transport/lane/packet_builder.h"
#include "transport/wire/packet.h"

// What a lane and its shard need of the layer above them. All of these calls are made on the shard's poller.
namespace cqpoll::detail {

// Gives a lane the frames for its packets.
class FrameSource {
 public:
  virtual bool has_frames() const = 0;
  // About how many bytes the frames would take, if they were all written at once.
  virtual std::size_t frame_bytes() const = 0;
  // Whether write_frames() can use a packet that has only that much room.
  virtual bool fits_in(std::size_t /*room*/) const { return true; }
  // Writes as many frames as fit. Throws std::bad_alloc.
  virtual void write_frames(PacketBuilder& builder) = 0;

 protected:
  ~FrameSource() = default;
};

// Takes the frames of a lane's packets.
class FrameSink {
 public:
  // A sink that has refused a frame has its lane's owner schedule a delivery when it can go on.
  enum class Status : std::uint8_t { between_messages, inside_message, refuses_for_room, refuses_for_pause };

  // Takes frames from the front of `frames`, which is not empty, and leaves the rest there. It stops early if it
  // refuses a frame or the time slice interrupts it. Throws std::bad_alloc.
  virtual Violation on_frames(Piece& frames) = 0;
  // The frames have gone to the backlog. They have not been checked.
  virtual void on_frames_deferred(const Piece& frames) noexcept = 0;
  virtual Status status() const noexcept = 0;

 protected:
  ~FrameSink() = default;
};

// Owns a lane, and is kept alive by the shard from Shard::add() until Shard::remove(). A call that is not noexcept may
// throw std::bad_alloc, which its caller answers with on_out_of_memory().
class LaneOwner : public std::enable_shared_from_this<LaneOwner> {
 public:
  // Ends the owner's connection, if it has one. The first error is kept.
  virtual void fail(const Error& /*error*/) noexcept {}
  void on_out_of_memory() noexcept { fail(out_of_memory()); }

  // The lane makes this group of calls.

  // Packets have passed in both directions.
  virtual void on_lane_up() {}
  virtual void on_round_trip(std::chrono::nanoseconds /*time*/) noexcept {}
  // The peer has answered a ping other than the probe's, and so has received every packet up to that ping's.
  virtual void on_pong() noexcept {}
  virtual Violation on_note(std::string_view /*bytes*/) { return nullptr; }
  // The peer has acknowledged an end of stream, and says whether it has dropped a message before it.
  virtual Violation on_end_seen(bool /*has_dropped*/) noexcept { return nullptr; }
  virtual void on_sent(std::uint32_t /*request_number*/) noexcept {}
  // The lane needs a call of Lane::deliver_backlog().
  virtual void on_backlog() noexcept {}
  virtual void on_violation(Violation /*violation*/) noexcept {}
  virtual void on_link_failure() noexcept {}
  // The lane is draining, and has delivered every packet that had arrived.
  virtual void on_flushed() noexcept {}
  // After on_flushed(): the owner may now detach the lane and leave the shard.
  virtual void on_drained() noexcept = 0;

  // The shard makes this group of calls.

  // Once for each Shard::schedule_transmit(), or for several together.
  virtual void transmit() noexcept {}
  // Once for each Shard::schedule_delivery(), and again for as long as it returns true.
  virtual bool deliver() noexcept { return false; }
  // The shard has just polled all that had arrived.
  virtual void tick() {}
  // At the end of the turn of Shard::remove(), when no event refers to the lane any more.
  virtual void on_removed() noexcept = 0;

  // While the shard stops, it calls linger() in each turn, until no owner returns true or the linger time is over. Then
  // it calls end_linger(), polls for a short time while any owner awaits_flush(), and calls finish_stop(), which must
  // remove the owner.
  virtual bool linger() noexcept { return false; }
  virtual void end_linger() noexcept {}
  virtual bool awaits_flush() const noexcept = 0;
  virtual void finish_stop() noexcept = 0;
  // See LingeringSource::on_abandoned(). `was_interrupted` says that exit() was called by a handler of this shard.
  virtual void on_abandoned(bool /*was_interrupted*/) noexcept {}

 protected:
  ~LaneOwner() = default;

 private:
  friend class Shard;
  // The shard's lists are intrusive, so that an owner can be scheduled and can leave when there is no memory.
  using Hook = boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
  enum class Scheduling : std::uint8_t { not_in_shard, idle, scheduled };

  std::shared_ptr<LaneOwner> self_;  // while the owner is in a shard
  Hook member_hook_;
  Hook transmit_hook_;  // also for the list of removed owners
  Hook delivery_hook_;
  Hook ping_hook_;
  Scheduling scheduling_ = Scheduling::not_in_shard;
  bool has_quick_handlers_ = false;  // as the latest delivery from the backlog found
};

}  // namespace cqpoll::detail
