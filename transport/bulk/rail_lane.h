#pragma once

#include <atomic>
#include <mutex>

#include "transport/bulk/posted_slices.h"
#include "transport/bulk/rail_records.h"
#include "transport/lane/shard.h"

namespace cqpoll::detail {

// One of the lanes of a connection that has rails. Most carry slices. One carries the messages, and the connection's
// endpoint owns it for that time. All of them carry notes. Only the connection's poller may call this class.
class RailLane final : public LaneOwner, FrameSink, FrameSource {
 public:
  enum class State : std::uint8_t { probing, carries_slices, carries_messages, draining, destroying, destroyed };

  class Observer {
   public:
    // The first two throw std::bad_alloc.
    virtual void on_proved(RailLane& lane) = 0;
    virtual Violation on_note(std::string_view bytes) = 0;
    // The note is the one that the ping has carried, if any.
    virtual void on_pong(RailLane& lane, std::optional<std::uint32_t> note) noexcept = 0;
    virtual void on_slices_acknowledged() noexcept = 0;
    // It may come several times.
    virtual void on_failure(RailLane& lane, const Error& cause) noexcept = 0;
    // The device can no longer touch this side's memory through the lane, whoever asks.
    virtual void on_destroyed(RailLane& lane) noexcept = 0;

   protected:
    ~Observer() = default;
  };

  struct Identity {
    std::uint32_t number = 0;
    Rail rail{};
    bool is_for_messages = false;
    std::optional<int> numa_node{};
    std::string device{};
    std::string peer_device{};
  };

  // How a lane has ended, and how far the peer has come with its end.
  struct Ending {
    Error cause;
    bool is_rail_healthy = false;     // the lane was not needed, or a stale key has ended it
    bool was_sending_frames = false;  // so the messages go on from the peer's count
    bool has_abandoned_writes = false;
    std::weak_ptr<BatchRun> oldest_batch;  // that of the oldest slice in flight, which may be the cause
    unsigned age_when_destroyed = 0;
    std::optional<std::uint32_t> peer_count;  // set once the peer has destroyed its link
  };

  // `connection` and `observer` must live until on_destroyed(), or until leave(). Throws std::bad_alloc.
  RailLane(Shard& shard, LaneOwner& connection, Observer& observer, std::shared_ptr<Lane> lane, Identity identity);

  State state() const { return state_; }
  bool is_up() const { return state_ == State::carries_slices || state_ == State::carries_messages; }
  const Identity& identity() const { return identity_; }
  // Not for a lane that has been destroyed.
  const std::shared_ptr<Lane>& lane() const { return lane_; }
  PostedSlices& slices() { return slices_; }
  Ending& ending() { return ending_; }
  RailRecords::Record* record() const { return record_; }

  // Attaches the lane, and begins its probe. Throws Error and std::bad_alloc, and the lane is then of no use.
  void start_probe();
  void carry_slices(RailRecords::Record& record) noexcept;
  void carry_messages() noexcept;
  // Drains the lane and destroys its link. A lane that has carried the messages must have been replaced.
  void end(std::chrono::milliseconds patience) noexcept;
  // For the lane of the messages, which the endpoint drains itself when the connection ends.
  void leave() noexcept;

  // Each does nothing while a ping is unanswered. The note goes out only once on each lane.
  void ping() noexcept { send_ping(nullptr); }
  void send_note(std::uint32_t number, const std::string& bytes) noexcept;
  void on_pong() noexcept override;

  bool has_room_for(const BatchRun& batch);
  // Posts the batch's next slice, of at most that size. Throws std::bad_alloc.
  void post_slice(BatchRun& batch, const RmaKeys& keys, std::uint64_t max_bytes);

  // Call it for each check.
  void check() noexcept;
  unsigned age() const { return age_; }  // in checks
  // For how many checks the device has owed a completion and given none. The first may have come at once.
  int checks_stalled() const { return stall_.ticks(); }
  unsigned checks_since_pong() const { return age_ - age_at_pong_; }
  bool has_moved_bytes() const { return has_moved_bytes_; }

 private:
  bool send_ping(const std::string* note) noexcept;
  std::size_t longest_chain() const;
  void blame_batches() noexcept;
  void destroy_link(Lane& lane) noexcept;
  void finish() noexcept;

  void fail(const Error& error) noexcept override { connection_.fail(error); }
  void on_lane_up() override { observer_.on_proved(*this); }
  Violation on_note(std::string_view bytes) override { return observer_.on_note(bytes); }
  void on_sent(std::uint32_t request_number) noexcept override;
  void on_backlog() noexcept override { shard_.schedule_delivery(*this); }
  void on_violation(Violation violation) noexcept override { connection_.on_violation(violation); }
  void on_link_failure() noexcept override;
  void on_drained() noexcept override;
  void transmit() noexcept override;
  bool deliver() noexcept override {
    return owns_working_lane() || state_ == State::draining ? lane_->deliver_backlog() : false;
  }
  void tick() override;
  void on_removed() noexcept override;
  bool awaits_flush() const noexcept override { return state_ == State::draining; }
  void finish_stop() noexcept override;
  bool owns_working_lane() const { return state_ <= State::carries_slices; }

  Violation on_frames(Piece& /*frames*/) override { return "it sends frames on a lane that is not for them"; }
  void on_frames_deferred(const Piece& /*frames*/) noexcept override {}
  Status status() const noexcept override { return Status::between_messages; }
  bool has_frames() const override { return false; }
  std::size_t frame_bytes() const override { return 0; }
  void write_frames(PacketBuilder& /*builder*/) override {}

  Shard& shard_;
  LaneOwner& connection_;
  Observer& observer_;
  const Identity identity_;
  std::shared_ptr<Lane> lane_;
  State state_ = State::probing;
  RailRecords::Record* record_ = nullptr;  // set if the lane has carried slices
  PostedSlices slices_;
  Ending ending_;

  std::string note_;
  std::optional<std::uint32_t> latest_note_;  // the number of `note_`
  bool is_note_unconfirmed_ = false;

  unsigned age_ = 0;
  unsigned age_at_pong_ = 0;
  IdleCounter stall_;
  bool has_moved_bytes_ = false;

  std::chrono::milliseconds drain_patience_{};
  ShardTimer drain_timer_;
  std::mutex destroying_;  // held while the link is destroyed, which a blocking thread does unless the shard stops
  std::atomic<bool> is_link_destroyed_{false};
};

}  // namespace cqpoll::detail
