#pragma once

#include <chrono>
#include <memory>

#include "runtime/process.h"
#include "runtime/processor.h"
#include "transport/bulk/replay_log.h"
#include "transport/connection/connection_record.h"
#include "transport/connection/rma.h"
#include "transport/connection/send_gate.h"
#include "transport/connection/tx_streams.h"
#include "transport/lane/shard.h"

namespace cqpoll::detail {

// The sending half of a connection. It takes messages and operations from any thread, keeps them in order, and gives
// them to the connection's lane.
class Sender {
 public:
  enum class Limit : std::uint8_t { applies, ignored };

  // This object must be a part of `owner`, which its tasks keep alive. `options` must outlive it.
  Sender(LaneOwner& owner, Shard& shard, ConnectionRecord& record, const TransportOptions& options);

  // Any thread may call this group. The first six are behind the calls of Connection, and throw std::bad_alloc.
  std::error_code send(Message&& message);
  std::error_code send_beyond_limit(Message&& message) { return send_via_task(std::move(message), Limit::ignored); }
  std::error_code send_on(unsigned stream, Message&& message);
  std::error_code refusal_for(std::size_t size, Limit limit);
  std::error_code start_operation(Operation operation);
  std::span<std::byte> extend(Message& message, std::size_t wanted);
  SendGate& gate() { return gate_; }
  // Call it after posting a task that later messages must not overtake by joining an earlier bundle.
  void end_bundle() { is_bundle_last_.store(false); }

  // Only the connection's poller may make the remaining calls.

  // Gives the sender its lane, or takes the lane away. Messages wait while there is none.
  void set_lane(Lane* lane) { lane_ = lane; }
  // For a connection on a ForeignWire. It may be called on any thread, but only before the first message.
  void leave_out_frames() { tx_queue_.leave_out_frames(); }
  // The connection has opened. Throws std::bad_alloc.
  void on_lane_up(bool has_streams);
  // Messages may have been taken before the peer's limit was known. If one is above the limit, the connection fails.
  void limit_message_size(std::size_t peer_limit);
  // Queues the end of stream if the gate is closed and everything that it took is ahead of that. Returns whether this
  // call has queued it.
  bool end_stream_if_empty() {
    return gate_.is_closed_and_empty() && !has_work_beside_stream_0() && tx_queue_.push_end();
  }
  bool is_running() const { return state_ == State::running; }
  bool has_written_end() const { return tx_queue_.has_written_end(); }
  bool has_unsent_messages() const {
    return !tx_queue_.empty() || growing_bundle_ || (rma_ && rma_->has_waiting()) || has_work_beside_stream_0() ||
           (replay_log_ && replay_log_->has_packets_to_resend());
  }
  // For a sender that is draining. Whether it has ever taken a message, or one is still on its way here.
  bool has_taken_any() const {
    return has_taken_message_ || record_.bytes_sent.get() != 0 || !gate_.is_closed_and_empty();
  }
  // Call it for each tick. Frees the queue's space if the connection has fallen idle.
  void shrink_if_idle();
  // Returns how many messages were dropped.
  std::size_t cancel_waiting();

  // These two need a lane, and throw std::bad_alloc. The first returns false if the lane has failed or has no scratch
  // block. The second returns whether it has added frames to the queue.
  bool post_packets();
  bool advance_operations();
  // Brings the gate and the statistics up to date, after those two.
  void finish_transmit();

  // sender_streams.cc. Those that are not noexcept throw std::bad_alloc.

  // Queues a message behind all others of its stream, whatever the gate says.
  void push(unsigned stream, Message&& message);
  TxQueue& queue_of(unsigned stream);
  void on_pong() noexcept;
  // The frames go on on that lane after resume(). Returns false if they were waiting for that already.
  bool replace_lane(Lane& lane) noexcept;
  void resume(std::uint32_t packets_received_by_peer) noexcept;
  // What the unfinished batches count against the send queue. The end of stream waits until that is 0.
  void set_cost_of_batches(std::size_t cost) noexcept;

  // Adds an operation behind the earlier ones, whatever the gate says. Throws std::bad_alloc.
  void add_operation(const std::shared_ptr<Operation>& operation);
  // Null until the first operation.
  Rma* rma() const { return rma_.get(); }
  // Queues the reply to a peer's operation. Throws std::bad_alloc.
  Violation send_reply(unsigned stream, Message&& reply);

  // The connection has begun to drain: the gate closes, and messages that are still on their way here are dropped.
  void on_draining();
  // The connection has ended with that outcome, which is also the answer to operations that are still on their way.
  void on_closed(std::error_code outcome);
  // Moves out the unsent messages and the operations' memory. `lane` is destroyed first when the result is destroyed,
  // because a device that never drained may use that memory until then. Throws std::bad_alloc, and all of it has then
  // been destroyed in that order.
  std::shared_ptr<void> take_buffers(std::shared_ptr<Lane> lane);

 private:
  using Clock = std::chrono::steady_clock;
  class SendTask;
  class BundleTask;
  class BundleLock;
  class OperationTask;
  enum class State : std::uint8_t { running, draining, closed };

  std::shared_ptr<Sender> share() { return {owner_.shared_from_this(), this}; }

  // sender_tasks.cc
  [[gnu::noinline]] std::error_code send_via_task(Message&& message, Limit limit);
  std::error_code send_in_bundle(Message&& message);
  [[gnu::noinline]] std::error_code post_bundle(const Piece& first_message);
  void release_posted_bundle();
  void on_bundle_posted(BlockRef bundle) noexcept;
  void take_bundle_if_grown() noexcept;
  void take_growing_bundle() noexcept;
  [[gnu::noinline]] std::error_code send_in_own_task(unsigned stream, Message&& message);
  void on_cross_thread_send(unsigned stream, Message&& entry, std::size_t user_bytes) noexcept;
  void on_operation_posted(const std::shared_ptr<Operation>& operation) noexcept;

  // sender.cc
  bool try_copy(const Piece& message);
  [[gnu::noinline]] std::error_code send_via_queue(Message&& message);
  void note_queued();
  void note_queued_bytes() {
    gate_.note_queued_bytes(tx_queue_.bytes() + cost_of_batches_ + (streams_ ? streams_->bytes_of_others() : 0));
  }
  bool has_work_beside_stream_0() const { return cost_of_batches_ != 0 || (streams_ && !streams_->are_others_empty()); }
  bool fills_a_packet() const;
  void post_early();
  [[gnu::cold]] void fail_for_size();

  // sender_streams.cc
  bool is_plain() const { return frames_ == &tx_queue_; }
  void open_streams(bool are_agreed);
  void choose_frame_source() noexcept;
  [[gnu::noinline]] void ask_for_pong() noexcept;

  // Each of the three groups of members has other writers, and so has cache lines of its own.
  alignas(kFalseSharingBytes) const ForkGeneration generation_;
  const PollerHandle poller_;
  LaneOwner& owner_;
  Shard& shard_;
  ConnectionRecord& record_;
  const TransportOptions& options_;
  const std::error_code no_error_;  // making one is a call into the standard library
  std::atomic<bool> is_lane_up_{false};
  bool has_streams_ = false;
  BundleLimits bundle_limits_;  // other threads read this and the next only once the lane is up
  std::shared_ptr<InPlaceBlocks> in_place_;
  SendGate gate_;  // it changes once for each task, and not for each message of a bundle

  alignas(kFalseSharingBytes) std::atomic<bool> is_bundle_locked_{false};
  std::atomic<bool> is_bundle_last_{false};  // no other task of this connection has been posted after `posted_bundle_`
  BlockRef posted_bundle_;                   // the block of the latest BundleTask
  std::size_t recent_bundle_size_ = 0;
  // Of the first lane, if it takes reads and writes. They are written only before the lane is up.
  std::uint64_t own_rma_device_ = 0;
  std::uint64_t peer_rma_device_ = 0;

  alignas(kFalseSharingBytes) State state_ = State::running;
  bool has_taken_message_ = false;  // other than by sending it inline
  bool is_in_burst_ = false;        // the latest bundle from another thread had many messages
  Lane* lane_ = nullptr;
  TxQueue tx_queue_;                       // of stream 0
  std::unique_ptr<TxStreams> streams_;     // null until another stream is used
  std::unique_ptr<ReplayLog> replay_log_;  // null without failover
  FrameSource* frames_ = &tx_queue_;       // the last of those three that exists
  std::size_t cost_of_batches_ = 0;
  BlockRef growing_bundle_;  // of a BundleTask that has run; it is still open, and comes before any later task
  Clock::time_point bundle_grows_until_;
  std::unique_ptr<Rma> rma_;
  IdleCounter idleness_;
};

}  // namespace cqpoll::detail
