#include "transport/connection/sender.h"

#include <new>

namespace cqpoll::detail {

// Carries a message from another thread to the poller. The task lives in a pool block, so sending allocates nothing.
class Sender::SendTask final : public LingeringTask {
 public:
  // What the task's block adds to the message's cost.
  static constexpr std::size_t kCost = sizeof(Block) + kSmallestBlock;

  SendTask(BlockRef storage, std::shared_ptr<Sender> sender, Message&& message)
      : storage_(std::move(storage)), sender_(std::move(sender)), message_(std::move(message)) {}

  void run() noexcept override {
    sender_->on_cross_thread_send(std::move(message_));
    destroy();
  }

  // Destroys the task and frees its block. Returns the message, if the task still had it.
  Message destroy() noexcept {
    const BlockRef storage = std::move(storage_);
    Message message = std::move(message_);
    this->~SendTask();
    return message;
  }

 private:
  BlockRef storage_;
  std::shared_ptr<Sender> sender_;
  Message message_;
};

// Like a SendTask, this runs even at exit, or a later message would arrive without the operation before it.
class Sender::OperationTask final : public LingeringTask {
 public:
  OperationTask(std::shared_ptr<Sender> sender, Operation operation)
      : sender_(std::move(sender)), operation_(std::make_shared<Operation>(std::move(operation))) {}

  void run() noexcept override {
    const std::unique_ptr<OperationTask> self(this);
    sender_->shard_.run_marked_busy([this] { sender_->on_operation_posted(operation_); });
  }

 private:
  const std::shared_ptr<Sender> sender_;
  const std::shared_ptr<Operation> operation_;
};

Sender::Sender(LaneOwner& owner, Shard& shard, ConnectionRecord& record, const TransportOptions& options)
    : poller_(shard.poller()),
      owner_(owner),
      shard_(shard),
      record_(record),
      gate_(options.max_message_size, options.send_queue_bytes) {
  record.watch_queue_of(gate_);
}

std::error_code Sender::send(Message&& message) {
  if (!poller_.is_current() || !gate_.is_clear_for(message.size())) [[unlikely]] {
    return send_via_task(std::move(message), Limit::applies);
  }
  if (shard_.may_post_immediately() && tx_queue_.empty() && lane_ != nullptr && lane_->can_send_inline(message)) {
    send_inline(std::move(message));
  } else {
    if (gate_.is_quarter_full()) message.shrink_to_fit();
    enqueue(std::move(message));
  }
  return {};
}

[[gnu::always_inline]] inline void Sender::send_inline(Message&& message) {
  shard_.note_immediate_post();
  record_.bytes_sent.add(message.size());
  if (!lane_->send_inline(message)) owner_.on_link_failure();
  MessageBlocks::clear_single_piece(message);
}

std::error_code Sender::refusal_for(std::size_t size, Limit limit) {
  if (generation_.is_inherited()) return Errc::forked;
  const std::error_code refusal = gate_.check(size);
  if (!refusal) return {};
  if (refusal == Errc::closed && poller_.state() == RunState::stopping) return Errc::stopped;
  if (refusal != Errc::would_block) return refusal;
  if (limit == Limit::ignored) return {};
  ++record_.refused_sends;
  if (gate_.request_writable()) {
    try {
      poller_.post([self = share()] {
        self->gate_.watch_writable();
        self->shard_.schedule_transmit(self->owner_);
      });
    } catch (const std::bad_alloc&) {
      gate_.withdraw_writable_request();
      throw;
    }
  }
  return poller_.state() == RunState::running ? refusal : Errc::stopped;
}

// The poller's own messages take this way too while other threads' messages are on their way, to keep the order.
std::error_code Sender::send_via_task(Message&& message, Limit limit) {
  static_assert(sizeof(SendTask) <= kSmallestBlock);
  if (const std::error_code refusal = refusal_for(message.size(), limit)) return refusal;
  if (gate_.is_quarter_full()) message.shrink_to_fit();
  BlockRef storage(allocate_block(sizeof(SendTask)));
  const std::size_t cost = TxQueue::cost_of(message) + SendTask::kCost;
  if (!gate_.reserve(cost)) return gate_.reason();
  std::byte* place = storage->data;
  auto* task = new (place) SendTask(std::move(storage), share(), std::move(message));
  const std::error_code refusal = poller_.post(*task);
  if (refusal) {
    message = task->destroy();
    gate_.unreserve(cost);
  }
  return refusal;
}

void Sender::on_cross_thread_send(Message&& message) noexcept try {
  has_taken_message_ = true;
  if (message.size() > gate_.max_message_size()) fail_for_size();
  if (state_ == State::running && rma_ && rma_->holds_back_messages()) {
    record_.bytes_sent.add(message.size());
    rma_->add(std::move(message));
    gate_.unreserve(SendTask::kCost);
    return;
  }
  const std::size_t cost = TxQueue::cost_of(message) + SendTask::kCost;
  if (state_ == State::running) enqueue(std::move(message));
  gate_.unreserve(cost);
} catch (const std::bad_alloc&) {
  owner_.on_out_of_memory();
}

void Sender::enqueue(Message&& message) {
  const std::size_t size = message.size();
  tx_queue_.push(std::move(message));
  record_.bytes_sent.add(size);
  has_taken_message_ = true;
  shard_.schedule_transmit(owner_);
  if (fills_a_packet()) [[unlikely]] {
    post_early();
  }
  gate_.note_queued_bytes(tx_queue_.bytes());
}

bool Sender::fills_a_packet() const {
  constexpr std::size_t kManyMessages = 64;
  return tx_queue_.size() >= kManyMessages && lane_ != nullptr &&
         tx_queue_.frame_bytes() >= lane_->limits().packet_bytes && lane_->can_post_frames();
}

// Once small messages fill a packet, nothing is gained by waiting for the end of the turn. The peer can begin on the
// packet, and the messages' blocks become free while they are still in the CPU's cache.
void Sender::post_early() try {
  if (lane_->post_one_packet(tx_queue_) == Lane::PostResult::link_failed) owner_.on_link_failure();
} catch (const std::bad_alloc&) {
  owner_.on_out_of_memory();
}

std::error_code Sender::start_operation(Operation operation) {
  if (const std::error_code refusal = refusal_for(0, Limit::applies)) return refusal;
  auto task = std::make_unique<OperationTask>(share(), std::move(operation));
  if (!gate_.reserve(Operation::kCost)) return gate_.reason();
  const std::error_code refusal = poller_.post(*task);
  if (refusal) {
    gate_.unreserve(Operation::kCost);
  } else {
    static_cast<void>(task.release());  // an accepted task frees itself
  }
  return refusal;
}

void Sender::on_operation_posted(const std::shared_ptr<Operation>& operation) noexcept {
  if (state_ == State::closed) {
    const std::error_code reason = gate_.reason();
    operation->end(make_error([&] { return Error(reason, "the connection has ended: " + reason.message()); }));
    return;
  }
  try {
    if (!rma_) rma_ = std::make_unique<Rma>(gate_, tx_queue_, record_);
    rma_->add(operation);
    shard_.schedule_transmit(owner_);
  } catch (const std::bad_alloc&) {
    owner_.on_out_of_memory();
    operation->end(out_of_memory());
  }
}

void Sender::limit_message_size(std::size_t peer_limit) {
  gate_.limit_message_size(peer_limit);
  if (tx_queue_.has_message_above(peer_limit)) fail_for_size();
}

void Sender::fail_for_size() {
  owner_.fail(
      Error(Errc::message_too_large,
            "a message that was sent before the connection opened is above the limit of " + record_.peer_address()));
}

// The queue is emptied before the operations are cancelled, because an operation's callback may send again.
std::size_t Sender::cancel_waiting() {
  std::size_t dropped = tx_queue_.cancel_waiting();
  gate_.note_queued_bytes(tx_queue_.bytes());
  if (rma_) dropped += rma_->cancel_waiting();
  shard_.schedule_transmit(owner_);
  return dropped;
}

bool Sender::post_packets() {
  const Lane::PostResult result = lane_->post_packets(tx_queue_);
  if (result == Lane::PostResult::no_scratch) shard_.wait_for_scratch(owner_);
  if (result == Lane::PostResult::link_failed) owner_.on_link_failure();
  return result == Lane::PostResult::done;
}

bool Sender::advance_operations() {
  if (!rma_ || lane_->state() != Lane::State::up) return false;
  const std::size_t size_before = tx_queue_.size();
  if (rma_->advance(*lane_)) return tx_queue_.size() != size_before;
  owner_.on_link_failure();
  return false;
}

// Only a long queue is freed as soon as it is empty. Growing it again costs little beside the messages that fill it.
void Sender::finish_transmit() {
  constexpr std::size_t kLongQueue = 8192;
  tx_queue_.shrink_above(kLongQueue);
  gate_.note_queued_bytes(tx_queue_.bytes());
  if (!tx_queue_.empty() && lane_->note_credit_wait()) record_.credit_waits.add(1);
}

void Sender::shrink_if_idle() {
  constexpr std::size_t kShortQueue = 16;
  idleness_.tick(static_cast<std::uint32_t>(record_.bytes_sent.get()));
  if (idleness_.ticks() != 0) tx_queue_.shrink_above(kShortQueue);
}

// The limit is twice the protocol's, because the queue also holds this side's own requests.
Violation Sender::send_reply(Message&& reply) {
  tx_queue_.push_operation(std::move(reply));
  return tx_queue_.operations() <= 2 * OperationHeader::kMaxOutstanding ? nullptr
                                                                        : "it has too many operations outstanding";
}

void Sender::on_draining() {
  state_ = State::draining;
  gate_.close();
  lane_ = nullptr;
}

void Sender::on_closed(std::error_code outcome) {
  state_ = State::closed;
  gate_.close_with(outcome);
}

std::shared_ptr<void> Sender::take_buffers(std::shared_ptr<Lane> lane) {
  struct Buffers {
    TxQueue tx_queue;
    std::unique_ptr<Rma> rma;
    std::shared_ptr<Lane> lane;  // declared last, and so destroyed first
  };
  return std::make_shared<Buffers>(Buffers{std::exchange(tx_queue_, {}), std::move(rma_), std::move(lane)});
}

}  // namespace cqpoll::detail
