#pragma once

#include <cstdint>
#include <memory>

#include "transport/backend_api/link.h"
#include "transport/lane/packet_builder.h"
#include "transport/wire/packet.h"

// What a lane and its shard need of the layer above them. All of these calls are made on the shard's poller.
namespace cqpoll::detail {

// Gives a lane the frames for its packets.
class FrameSource {
 public:
  virtual bool has_frames() const = 0;
  // Writes as many frames as fit. Throws std::bad_alloc.
  virtual void write_frames(PacketBuilder& builder) = 0;

 protected:
  ~FrameSource() = default;
};

// Takes the frames of a lane's packets.
class FrameSink {
 public:
  // The lane has checked the packet's header, and at least one byte follows the header. Throws std::bad_alloc.
  virtual Violation on_frames(const LinkEvent& packet) = 0;

 protected:
  ~FrameSink() = default;
};

// Owns a lane, and is kept alive by the shard from Shard::add() until Shard::remove().
class LaneOwner : public std::enable_shared_from_this<LaneOwner> {
 public:
  // Ends the owner's connection, if it has one. The first error is kept.
  virtual void fail(const Error& /*error*/) {}
  void on_out_of_memory() {
    fail(Error(std::make_error_code(std::errc::not_enough_memory), "the process is out of memory"));
  }

  // The lane makes this group of calls.

  // Packets have passed in both directions.
  virtual void on_lane_up() {}
  // The peer has acknowledged an end of stream.
  virtual Violation on_end_seen() { return nullptr; }
  virtual void on_sent(std::uint32_t /*request_number*/) {}
  virtual void on_violation(Violation /*violation*/) {}
  virtual void on_link_failure() {}
  // The lane is draining, and has delivered every packet that had arrived.
  virtual void on_flushed() {}
  // After on_flushed(): the owner may now detach the lane and have it destroyed.
  virtual void on_drained() = 0;

  // The shard makes this group of calls.

  // Once for each Shard::schedule_transmit(), or for several together.
  virtual void transmit() {}
  // Must call no handler of the user's, and remove no owner from the shard.
  virtual void tick() {}
  // When the poller stops, the shard calls fail(), polls for a short time while any owner awaits_flush(), and calls
  // finish_stop() for the owners that are left. finish_stop() must remove the owner.
  virtual bool awaits_flush() const = 0;
  virtual void finish_stop() = 0;

 protected:
  ~LaneOwner() = default;

 private:
  friend class Shard;
  enum class Scheduling : std::uint8_t { not_in_shard, idle, scheduled };

  Scheduling scheduling_ = Scheduling::not_in_shard;
};

}  // namespace cqpoll::detail
