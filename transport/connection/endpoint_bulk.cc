// How an endpoint takes batches, and what it does for its rails.
#include "transport/connection/endpoint.h"

namespace cqpoll::detail {

// It runs even at exit, as the tasks of messages do.
class Endpoint::BatchTask final : public LingeringTask {
 public:
  BatchTask(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<QueuedBatch> batch)
      : endpoint_(std::move(endpoint)), batch_(std::move(batch)) {}

  void run() noexcept override {
    const std::unique_ptr<BatchTask> self(this);
    endpoint_->shard_.run_marked_busy([this] { endpoint_->on_batch_posted(batch_); });
  }

 private:
  const std::shared_ptr<Endpoint> endpoint_;
  const std::shared_ptr<QueuedBatch> batch_;
};

std::error_code Endpoint::start_batch(BatchRun::Transfer transfer, Batch&& batch, Connection::Done done) {
  const Sender::Limit limit = batch.beyond_limit ? Sender::Limit::ignored : Sender::Limit::applies;
  if (const std::error_code refusal = sender_.refusal_for(batch.notice ? batch.notice->size() : 0, limit))
    return refusal;
  const auto queued = std::make_shared<QueuedBatch>(std::move(transfer), std::move(batch), std::move(done));
  auto task = std::make_unique<BatchTask>(share(), queued);
  SendGate& gate = sender_.gate();
  const std::size_t cost = queued->cost();
  const bool is_reserved = gate.reserve(cost);
  const std::error_code refusal = is_reserved ? poller().post(*task) : gate.reason();
  if (!refusal) {
    static_cast<void>(task.release());
    return {};  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): an accepted task frees itself
  }
  if (is_reserved) gate.unreserve(cost);
  batch = std::move(queued->batch);
  return refusal;
}

void Endpoint::on_batch_posted(const std::shared_ptr<QueuedBatch>& batch) noexcept {
  const std::size_t cost = batch->cost();
  if (state_ != State::closed && !batches_) {
    unless_out_of_memory(
        [this] { batches_ = std::make_unique<BatchQueue>(*this, shard_, sender_, record_, context_->options); });
  }
  if (state_ != State::closed && batches_) {
    batches_->add(batch);
  } else {
    batch->fail(state_ == State::closed ? error_for_unfinished() : out_of_memory());
    batch->end();
  }
  sender_.gate().unreserve(cost);
  shard_.schedule_transmit(*this);
}

RailSet& Endpoint::rails() {
  if (!rails_) {
    RailSet::Observer& observer = *this;
    rails_ = std::make_unique<RailSet>(shard_, *this, observer, *context_->link_maker, context_->options, lane_);
    record_.watch_rails(rails_->records());
  }
  return *rails_;
}

void Endpoint::advance_batches() {
  if (state_ != State::open || batches_->empty()) return;
  const bool may_have_rails = lane_->config().takes_notes && lane_->limits().rma_bytes != 0;
  batches_->advance({*lane_, may_have_rails ? &rails() : nullptr, has_bulk_peer()});
}

void Endpoint::on_pong() noexcept {
  if (rails_) rails_->on_message_pong();
  sender_.on_pong();
}

Violation Endpoint::on_note(std::string_view bytes) { return state_ == State::open ? rails().on_note(bytes) : nullptr; }

void Endpoint::on_check() noexcept {
  if (batches_) batches_->check();
}

// The answer to the peer's end of stream may have been lost with the earlier lane. A second one does no harm.
bool Endpoint::on_message_lane_replaced(std::shared_ptr<Lane> lane) noexcept {
  lane->take_over(*lane_);
  lane_ = std::move(lane);
  if (close_.has_peer_ended()) answer_peer_end();
  apply_pause();
  shard_.schedule_transmit(*this);
  return sender_.replace_lane(*lane_);
}

}  // namespace cqpoll::detail
