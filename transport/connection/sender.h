#pragma once

#include <memory>

#include "runtime/process.h"
#include "transport/connection/connection_record.h"
#include "transport/connection/rma.h"
#include "transport/connection/send_gate.h"
#include "transport/connection/tx_queue.h"
#include "transport/lane/shard.h"

namespace cqpoll::detail {

// The sending half of a connection. It takes messages and operations from any thread, keeps them in order, and gives
// them to the connection's lane.
class Sender {
 public:
  // This object must be a part of `owner`, which its tasks keep alive.
  Sender(LaneOwner& owner, Shard& shard, ConnectionRecord& record, const TransportOptions& options);

  // Any thread may call this group. The first three are behind the calls of Connection, and throw std::bad_alloc.
  std::error_code send(Message&& message);
  std::error_code send_beyond_limit(Message&& message) { return send_via_task(std::move(message), Limit::ignored); }
  std::error_code start_operation(Operation operation);
  SendGate& gate() { return gate_; }

  // Only the connection's poller may make the remaining calls.

  // Gives the sender its lane, or takes the lane away. Messages wait while there is none.
  void set_lane(Lane* lane) { lane_ = lane; }
  // Messages may have been taken before the peer's limit was known. If one is above the limit, the connection fails.
  void limit_message_size(std::size_t peer_limit);
  // Queues the end of stream if the gate is closed and everything that it took is in the queue.
  void end_stream_if_empty() {
    if (gate_.is_closed_and_empty()) tx_queue_.push_end();
  }
  bool has_written_end() const { return tx_queue_.has_written_end(); }
  bool has_unsent_messages() const { return !tx_queue_.empty() || (rma_ && rma_->has_waiting()); }
  // For a sender that is draining. Whether it has ever taken a message, or one is still on its way here.
  bool has_taken_any() const {
    return has_taken_message_ || record_.bytes_sent.get() != 0 || !gate_.is_closed_and_empty();
  }
  // Call it for each tick. Frees the queue's space if the connection has fallen idle.
  void shrink_if_idle();
  // Returns how many messages were dropped.
  std::size_t cancel_waiting();

  // These two need a lane, and throw std::bad_alloc. The first returns false if it could not post all that was ready.
  // The second returns whether it has added frames to the queue.
  bool post_packets();
  bool advance_operations();
  // Brings the gate and the statistics up to date, after those two.
  void finish_transmit();

  // Null until the first operation.
  Rma* rma() const { return rma_.get(); }
  // Queues the reply to a peer's operation. Throws std::bad_alloc.
  Violation send_reply(Message&& reply);

  // The connection has begun to drain: the gate closes, and messages that are still on their way here are dropped.
  void on_draining();
  // The connection has ended with that outcome, which is also the answer to operations that are still on their way.
  void on_closed(std::error_code outcome);
  // Moves out the unsent messages and the operations' memory. `lane` is destroyed first when the result is destroyed,
  // because a device that never drained may use that memory until then. Throws std::bad_alloc, and all of it has then
  // been destroyed in that order.
  std::shared_ptr<void> take_buffers(std::shared_ptr<Lane> lane);

 private:
  class SendTask;
  class OperationTask;
  enum class State : std::uint8_t { running, draining, closed };
  enum class Limit : std::uint8_t { applies, ignored };

  std::shared_ptr<Sender> share() { return {owner_.shared_from_this(), this}; }
  std::error_code refusal_for(std::size_t size, Limit limit);
  [[gnu::noinline]] std::error_code send_via_task(Message&& message, Limit limit);
  void on_cross_thread_send(Message&& message) noexcept;
  void on_operation_posted(const std::shared_ptr<Operation>& operation) noexcept;
  void send_inline(Message&& message);
  void enqueue(Message&& message);
  bool fills_a_packet() const;
  [[gnu::noinline]] void post_early();
  [[gnu::cold]] void fail_for_size();

  const ForkGeneration generation_;
  const PollerHandle poller_;
  LaneOwner& owner_;
  Shard& shard_;
  ConnectionRecord& record_;
  SendGate gate_;

  State state_ = State::running;
  bool has_taken_message_ = false;  // other than by send_inline()
  Lane* lane_ = nullptr;
  TxQueue tx_queue_;
  std::unique_ptr<Rma> rma_;
  IdleCounter idleness_;
};

}  // namespace cqpoll::detail
