#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "cqpoll/connection.h"
#include "runtime/resource.h"
#include "transport/connection/batch_queue.h"
#include "transport/connection/close_handshake.h"
#include "transport/connection/connection_context.h"
#include "transport/connection/handler_set.h"
#include "transport/connection/requests.h"
#include "transport/connection/rx_queue.h"
#include "transport/connection/sender.h"
#include "transport/connection/unframed_sink.h"
#include "transport/wire/hello.h"

namespace cqpoll::detail {

// What an endpoint asks of the socket that carried its hellos. The endpoint shares the channel's ownership, so that the
// socket stays open if the background poller stops first.
class ControlChannel {
 public:
  // Any thread may make this call, and only the background poller the others.
  virtual bool is_looking_up_name() const noexcept { return false; }
  // Closes the socket, which tells the peer at once that the connection has ended.
  virtual void hang_up() noexcept = 0;
  // Call it before hang_up(), so that the peer does not take this side for dead.
  virtual void say_why(const Error& outcome) noexcept = 0;
  // The probe has succeeded.
  virtual void on_opened() noexcept = 0;
  // On a client with an unframed lane: the probe has arrived, and the endpoint waits for open_unframed_lane().
  virtual void on_probe_acknowledged() noexcept {}
  // On a client: the probe has failed. The endpoint gets another lane, or an error.
  virtual void on_probe_failure(const Error& /*cause*/) noexcept {}

 protected:
  ~ControlChannel() = default;
};

// What the hellos have settled for a connection, apart from its lane.
struct ConnectionTerms {
  ConnectionInfo info;
  Features features = 0;  // the bits that both hellos have
};

// One side of a connection. It owns the connection's parts and the lane of its messages, and decides how the connection
// opens and ends. One poller owns this state, and other threads reach it through that poller's tasks.
class Endpoint final : public Resource, public LaneOwner, RxQueue::Observer, RailSet::Observer {
 public:
  // `listener` is null on the side that connects, and `foreign_wire` on cqpoll's own wire.
  Endpoint(std::shared_ptr<ConnectionContext> context, Shard& shard, std::string peer_address, Handlers handlers,
           std::shared_ptr<const ListenerState> listener, const ForeignWire* foreign_wire);

  // Any thread may call this group.
  std::shared_ptr<Endpoint> share() { return std::static_pointer_cast<Endpoint>(shared_from_this()); }
  const PollerHandle& poller() const { return shard_.poller(); }
  const ConnectionRecord& record() const { return record_; }
  bool is_unframed() const { return unframed_ != nullptr; }
  HandlerSet& handlers() { return handlers_; }
  Sender& sender() { return sender_; }
  // Leaves `batch` with the caller if it is refused. Throws std::bad_alloc.
  std::error_code start_batch(BatchRun::Transfer transfer, Batch&& batch, Connection::Done done);
  // Closes the connection gracefully, and calls no handler but on_release from now on.
  void release(const ReleaseToken& token) override;
  void request(Request request) noexcept { requests_.make(request); }
  // Runs `action(*this)` on the poller, and fails the connection if the action runs out of memory. Returns false if the
  // poller is not running. Throws std::bad_alloc.
  template <class Action>
  bool post(Action action) {
    return shard_.post(as_task(std::move(action)));
  }
  // The same, for the handshake's news, which a poller takes while it is stopping too.
  template <class Action>
  bool post_until_stopped(Action action) {
    return shard_.post_until_stopped(as_task(std::move(action)));
  }

  // Only the poller may make the remaining calls. This group is for the handshake, in endpoint_opening.cc.

  // Adds the endpoint to its shard. The connection fails unless it opens within `timeout`.
  void start(std::shared_ptr<ControlChannel> channel, std::chrono::milliseconds timeout);
  // Begins to probe the lane. The lane replaces any earlier lane, whose probe has not succeeded.
  void attach_lane(std::shared_ptr<Lane> lane, ConnectionTerms terms);
  // Does nothing if the lane has opened or been given up.
  void open_unframed_lane();
  // Stops probing the lane, if the handshake can go on to another.
  void give_up_lane(const Error& cause);

  // The peer is about to hang up, and says why. The reason is the peer's text.
  void on_peer_giving_up(const std::string& reason);

  // This group is for the user's calls.
  void on_request(Request request) noexcept;
  void close_if_abandoned() noexcept;
  // If the connection is closing, it keeps `token` until it has ended.
  void hold_until_closed(const std::shared_ptr<void>& token) noexcept;
  void set_paused(bool is_paused) noexcept;
  // Returns how many messages were dropped.
  std::size_t cancel_waiting();
  unsigned stream_of_message() const { return rx_queue_.stream(); }
  // Delivers nothing more, not even the rest of the current packet. Because that loses messages, an error becomes the
  // connection's outcome unless it has an earlier error.
  void discard_input_for_abort() noexcept;
  void fail(const Error& error) noexcept override;

 private:
  // However a connection ends, it first drains its lane until every packet that had arrived has been seen. After that
  // it is closed, and it leaves the shard once the device has finished with the lane's buffers too.
  enum class State : std::uint8_t { connecting, open, draining, draining_after_hang_up, closed };

  class BatchTask;
  // What only a connection on a ForeignWire has.
  struct Unframed {
    UnframedSink sink;
    std::optional<std::chrono::steady_clock::time_point> hang_up_at{};  // set once the peer's host has everything
  };

  template <class Action>
  auto as_task(Action action) {
    return [self = share(), action = std::move(action)]() mutable {
      if (!unless_out_of_memory([&] { action(*self); })) self->on_out_of_memory();
    };
  }

  // endpoint_opening.cc
  void on_lane_up() override;
  void on_link_failure() noexcept override;
  void reap_current_lane();

  // endpoint.cc
  void transmit() noexcept override;
  bool deliver() noexcept override;
  void tick() override;
  void on_sent(std::uint32_t request_number) noexcept override;
  void on_round_trip(std::chrono::nanoseconds time) noexcept override { record_.set_round_trip(time); }
  void on_backlog() noexcept override { shard_.schedule_delivery(*this); }
  void on_ready_for_frames() noexcept override { shard_.schedule_delivery(*this); }
  Violation on_operation(Message operation) override;
  void apply_pause() noexcept;

  // endpoint_bulk.cc
  bool has_bulk_peer() const { return (features_ & kBulk) != 0; }
  RailSet& rails();
  void on_batch_posted(const std::shared_ptr<QueuedBatch>& batch) noexcept;
  [[gnu::noinline]] void advance_batches();
  void on_pong() noexcept override;
  Violation on_note(std::string_view bytes) override;
  void on_slice_done(const Slice& slice) noexcept override { batches_->on_slice_done(slice); }
  void on_slice_lost(const Slice& slice) noexcept override { batches_->on_slice_lost(slice); }
  void on_check() noexcept override;
  bool on_message_lane_replaced(std::shared_ptr<Lane> lane) noexcept override;
  void on_earlier_lane_gone(std::uint32_t packets) noexcept override { sender_.resume(packets); }
  void on_last_lane_failed() noexcept override { begin_drain(State::draining); }
  void on_rails_gone() noexcept override { leave_if_drained(); }
  void report(const std::string& event) override { context_->registry.note_event(record_, event); }

  // endpoint_ending.cc
  void begin_close() noexcept;
  void on_peer_closing() noexcept override;
  void on_peer_end() noexcept override;
  void answer_peer_end() noexcept;
  Violation on_end_seen(bool has_dropped) noexcept override;
  void on_message_dropped() noexcept override;
  void on_hang_up() noexcept { begin_drain(State::draining_after_hang_up); }
  void on_violation(Violation violation) noexcept override;
  void discard_input(const Error& cause) noexcept;
  void begin_drain(State draining) noexcept;
  Error outcome() const;
  Error blame_link(const Error& cause) const;
  Error with_path(const Error& cause) const noexcept;
  void hang_up(const Error& outcome) noexcept;
  void on_flushed() noexcept override;
  void on_drained() noexcept override;
  void on_removed() noexcept override;
  void leave_if_drained() noexcept;
  bool may_device_use_memory() const;
  void fail_operations() noexcept;
  Error error_for_unfinished() const noexcept;

  // endpoint_unframed.cc
  void report_acknowledged_probe() noexcept;
  bool has_left_time_to_read() noexcept;
  [[gnu::noinline]] bool advance_unframed_close();

  // endpoint_stopping.cc
  bool linger() noexcept override;
  void end_linger() noexcept override;
  bool awaits_flush() const noexcept override { return state_ > State::open && state_ < State::closed; }
  void finish_stop() noexcept override;
  void on_abandoned(bool was_interrupted) noexcept override;

  const std::shared_ptr<ConnectionContext> context_;
  Shard& shard_;
  ConnectionRecord record_;
  HandlerSet handlers_;
  Sender sender_;
  Requests<Endpoint> requests_{*this};

  // Only the poller uses the remaining members.
  State state_ = State::connecting;
  bool is_paused_ = false;  // as the user asked; apply_pause() decides whether the pause holds
  bool is_peer_closing_ = false;
  bool is_stopping_ = false;  // the connection was open when its shard began to stop
  bool is_lane_drained_ = false;
  Features features_ = 0;
  RxQueue rx_queue_;
  const std::unique_ptr<Unframed> unframed_;  // any thread may check whether it is null
  CloseHandshake close_;
  std::shared_ptr<Lane> lane_;  // declared after the sender, so that it is destroyed before the memory that it may use
  std::unique_ptr<BatchQueue> batches_;  // null until the first batch
  std::unique_ptr<RailSet> rails_;       // null until a lane is needed beside the first
  std::shared_ptr<ControlChannel> channel_;
  Error reason_of_peer_;  // for its hang-up, if it has given one
  std::vector<std::shared_ptr<void>> held_until_closed_;
  ShardTimer timer_;  // for the deadline of the opening, and later for the drain
};

}  // namespace cqpoll::detail
