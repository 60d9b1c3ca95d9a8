// How messages and operations get from any thread to a sender's poller.
#include <new>

#include "transport/connection/sender.h"

namespace cqpoll::detail {

// Carries a message from another thread to the poller. The task lives in a pool block, so sending allocates nothing.
class Sender::SendTask final : public LingeringTask {
 public:
  // What the task's block adds to the message's cost.
  static constexpr std::size_t kCost = sizeof(Block) + kSmallestBlock;

  SendTask(BlockRef storage, std::shared_ptr<Sender> sender, unsigned stream, Message&& message)
      : storage_(std::move(storage)), sender_(std::move(sender)), stream_(stream), message_(std::move(message)) {}

  void run() noexcept override {
    const std::size_t size = message_.size();
    sender_->take_growing_bundle();
    sender_->on_cross_thread_send(stream_, std::move(message_), size);
    sender_->gate_.unreserve(kCost);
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
  const unsigned stream_;
  Message message_;
};

// Carries a bundle to the poller. The task is at the start of a pool block, and the frames follow it. Messages may be
// added until the poller closes the bundle, so a thread that sends fast pays for one task in many messages.
class Sender::BundleTask final : public LingeringTask {
 public:
  struct Contents {
    std::size_t size;
    std::size_t messages;
  };

  // The task is never destroyed, so whoever holds the block may call it after it has run.
  static BundleTask& in(const Block& block) { return *std::launder(reinterpret_cast<BundleTask*>(block.data)); }

  BundleTask(BlockRef storage, std::shared_ptr<Sender> sender)
      : storage_(std::move(storage)), sender_(std::move(sender)), capacity_(storage_->capacity - sizeof(BundleTask)) {}

  void run() noexcept override { std::exchange(sender_, nullptr)->on_bundle_posted(std::move(storage_)); }
  // For a task that the poller has refused. The caller must hold the block too.
  void drop() noexcept {
    sender_.reset();
    storage_.reset();
  }

  std::byte* frames() { return reinterpret_cast<std::byte*>(this + 1); }
  Contents contents() const { return contents_of(word_.load()); }
  // For the thread that holds the BundleLock. Returns false if there is no room, or the bundle has been closed.
  bool try_add(const Piece& message) {
    std::uint64_t word = word_.load();
    const std::size_t used = contents_of(word).size;
    const std::size_t frame_size = sizeof(FrameHeader) + message.size;
    if ((word & kClosed) != 0 || used + frame_size > capacity_) return false;
    write_frame(frames() + used, message);
    return word_.compare_exchange_strong(word, word + frame_size + kOneMessage);
  }
  Contents close() { return contents_of(word_.fetch_or(kClosed)); }

 private:
  static constexpr std::uint64_t kOneMessage = std::uint64_t{1} << 32;
  static constexpr std::uint64_t kClosed = std::uint64_t{1} << 63;

  static Contents contents_of(std::uint64_t word) { return {word % kOneMessage, (word & ~kClosed) / kOneMessage}; }

  BlockRef storage_;
  std::shared_ptr<Sender> sender_;
  const std::size_t capacity_;
  std::atomic<std::uint64_t> word_{0};  // the contents, and kClosed
};

// Gives one thread at a time the use of `posted_bundle_`. Nobody ever waits for it.
class Sender::BundleLock {
 public:
  explicit BundleLock(std::atomic<bool>& is_locked) : held_(is_locked.exchange(true) ? nullptr : &is_locked) {}
  BundleLock(const BundleLock&) = delete;
  // Release: as for any lock.
  ~BundleLock() {
    if (held_ != nullptr) held_->store(false, std::memory_order_release);
  }
  explicit operator bool() const { return held_ != nullptr; }

 private:
  std::atomic<bool>* const held_;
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

// The poller's own messages take this way too while other threads' messages are on their way, to keep the order. A
// borrowed piece is not bundled, because its on_release would then run inside this call.
std::error_code Sender::send_via_task(Message&& message, Limit limit) {
  if (const std::error_code refusal = refusal_for(message.size(), limit)) return refusal;
  if (is_lane_up_.load() && bundle_limits_.takes(message) &&
      !MessageBlocks::single_piece(message).block->is_borrowed()) {
    if (const BundleLock lock(is_bundle_locked_); lock) return send_in_bundle(std::move(message));
  }
  return send_in_own_task(0, std::move(message));
}

std::error_code Sender::send_in_bundle(Message&& message) {
  const Piece& bytes = MessageBlocks::single_piece(message);
  const bool may_add = posted_bundle_ && is_bundle_last_.load() && poller_.state() == RunState::running;
  if (!may_add || !BundleTask::in(*posted_bundle_).try_add(bytes)) {
    if (const std::error_code refusal = post_bundle(bytes)) return refusal;
  }
  MessageBlocks::clear_single_piece(message);
  return no_error_;
}

// The block is written all over first, because the poller has had its lines last. That takes them back several times as
// fast as the messages' stores would, each of which a locked instruction waits for.
std::error_code Sender::post_bundle(const Piece& first_message) {
  recent_bundle_size_ =
      posted_bundle_ ? std::max(BundleTask::in(*posted_bundle_).contents().size, recent_bundle_size_ / 2) : 0;
  posted_bundle_.reset();
  BlockRef block(
      allocate_block(bundle_limits_.block_bytes(sizeof(BundleTask), first_message.size, recent_bundle_size_)));
  const std::size_t cost = sizeof(Message) + MessageBlocks::footprint(Piece{block.get()});
  if (!gate_.reserve(cost)) return gate_.reason();
  std::memset(block->data, 0, block->capacity);
  auto* task = new (block->data) BundleTask(detail::share(block.get()), share());
  task->try_add(first_message);
  is_bundle_last_.store(true);
  const std::error_code refusal = poller_.post(*task);
  if (refusal) {
    task->drop();
    gate_.unreserve(cost);
  } else {
    posted_bundle_ = std::move(block);
  }
  return refusal;
}

// Each bundle costs its thread several cache misses. So while that thread is in the middle of a burst, the bundle stays
// open for a moment.
void Sender::on_bundle_posted(BlockRef bundle) noexcept {
  constexpr std::chrono::microseconds kTimeToGrow{3};
  take_growing_bundle();
  growing_bundle_ = std::move(bundle);
  const auto is_being_filled = [this] {
    return BundleTask::in(*growing_bundle_).contents().messages > 1 && is_bundle_locked_.load();
  };
  if (state_ == State::running && (is_in_burst_ || is_being_filled())) {
    bundle_grows_until_ = Clock::now() + kTimeToGrow;
    shard_.schedule_next_turn(owner_);
  } else {
    take_growing_bundle();
  }
}

void Sender::take_bundle_if_grown() noexcept {
  if (Clock::now() < bundle_grows_until_) {
    shard_.schedule_next_turn(owner_);
  } else {
    take_growing_bundle();
  }
}

void Sender::take_growing_bundle() noexcept {
  constexpr std::size_t kMessagesOfBurst = 8;
  if (!growing_bundle_) return;
  BundleTask& task = BundleTask::in(*growing_bundle_);
  const BundleTask::Contents contents = task.close();
  is_in_burst_ = contents.messages >= kMessagesOfBurst;
  on_cross_thread_send(0, MessageBlocks::make_bundle(std::move(growing_bundle_), {task.frames(), contents.size}),
                       contents.size - contents.messages * sizeof(FrameHeader));
}

void Sender::release_posted_bundle() {
  if (const BundleLock lock(is_bundle_locked_); lock) posted_bundle_.reset();
}

std::error_code Sender::send_in_own_task(unsigned stream, Message&& message) {
  static_assert(sizeof(SendTask) <= kSmallestBlock);
  if (gate_.is_quarter_full()) message.shrink_to_fit();
  BlockRef storage(allocate_block(sizeof(SendTask)));
  const std::size_t cost = TxQueue::cost_of(message) + SendTask::kCost;
  if (!gate_.reserve(cost)) return gate_.reason();
  std::byte* place = storage->data;
  auto* task = new (place) SendTask(std::move(storage), share(), stream, std::move(message));
  const std::error_code refusal = poller_.post(*task);
  if (refusal) {
    message = task->destroy();
    gate_.unreserve(cost);
  }
  end_bundle();
  return refusal;
}

// `user_bytes` leaves out the frames' headers in a bundle.
void Sender::on_cross_thread_send(unsigned stream, Message&& entry, std::size_t user_bytes) noexcept {
  has_taken_message_ = true;
  if (MessageBlocks::kind(entry) == MessageKind::user && user_bytes > gate_.max_message_size()) fail_for_size();
  const std::size_t cost = TxQueue::cost_of(entry);
  if (state_ == State::running) {
    record_.bytes_sent.add(user_bytes);
    try {
      TxQueue& queue = queue_of(stream);
      if (&queue == &tx_queue_ && rma_ && rma_->holds_back_messages()) {
        rma_->add(std::move(entry));
        return;
      }
      queue.push(std::move(entry));
      note_queued();
    } catch (const std::bad_alloc&) {
      owner_.on_out_of_memory();
    }
  }
  gate_.unreserve(cost);
}

std::error_code Sender::start_operation(Operation operation) {
  if (const std::error_code refusal = refusal_for(0, Limit::applies)) return refusal;
  operation.may_be_emulated = options_.allow_emulation;
  if (!operation.may_be_emulated && is_lane_up_.load() &&
      !(operation.memory->key_on(own_rma_device_) && key_in(operation.key.devices, peer_rma_device_))) {
    return Errc::needs_device;
  }
  auto task = std::make_unique<OperationTask>(share(), std::move(operation));
  if (!gate_.reserve(Operation::kCost)) return gate_.reason();
  const std::error_code refusal = poller_.post(*task);
  if (refusal) {
    gate_.unreserve(Operation::kCost);
  } else {
    static_cast<void>(task.release());  // an accepted task frees itself
    end_bundle();
  }
  return refusal;
}

void Sender::on_operation_posted(const std::shared_ptr<Operation>& operation) noexcept {
  take_growing_bundle();
  if (state_ == State::closed) {
    const std::error_code reason = gate_.reason();
    operation->end(make_error([&] { return Error(reason, "the connection has ended: " + reason.message()); }));
    return;
  }
  try {
    add_operation(operation);
  } catch (const std::bad_alloc&) {
    owner_.on_out_of_memory();
    operation->end(out_of_memory());
  }
}

}  // namespace cqpoll::detail
