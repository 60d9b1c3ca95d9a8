// How batches begin and end.
#include "transport/connection/batch_queue.h"

namespace cqpoll::detail {
namespace {

Error cancellation() noexcept {
  return make_error([] { return Error(Errc::cancelled, "the batch was cancelled"); });
}

Error missed_deadline() noexcept {
  return make_error([] { return Error(Errc::timed_out, "the batch did not end within its timeout"); });
}

}  // namespace

QueuedBatch::QueuedBatch(Transfer transfer, Batch&& given, Connection::Done done)
    : BatchRun(std::move(transfer), std::move(given)),
      done_(std::move(done)),
      cost_(sizeof(QueuedBatch) + batch.pieces.pieces().size_bytes() + (batch.notice ? batch.notice->footprint() : 0)),
      called_at_(batch.timeout ? Clock::now() : Clock::time_point()) {}

void BatchQueue::add(const std::shared_ptr<QueuedBatch>& batch) noexcept {
  batch->self_ = batch;
  all_.push_back(*batch);
  sender_.set_cost_of_batches(cost_ += batch->cost());
  if (!unless_out_of_memory([&] { watch_for_ending(batch); })) batch->fail(out_of_memory());
  review(*batch);
  if (batch->error()) end_finished();
}

// The deadline's timer and the cancellation's task hold the batch weakly, because it may end before they run.
void BatchQueue::watch_for_ending(const std::shared_ptr<QueuedBatch>& batch) {
  const auto ending = [this, weak = std::weak_ptr(batch)](Error (*make)() noexcept) {
    return [this, weak, make] {
      const std::shared_ptr<QueuedBatch> unfinished = weak.lock();
      if (!unfinished || !unfinished->self_) return;
      fail(*unfinished, make());
      end_finished();
    };
  };
  if (const std::optional<std::chrono::nanoseconds> timeout = batch->batch.timeout) {
    constexpr std::chrono::nanoseconds kLongest = std::chrono::years(1);
    const auto left = std::clamp(*timeout, {}, kLongest) - (QueuedBatch::Clock::now() - batch->called_at_);
    if (left.count() <= 0) return batch->fail(missed_deadline());
    batch->deadline_ = shard_.start_timer(left, ending(missed_deadline));
  }
  const std::stop_token& cancel = batch->batch.cancel;
  if (cancel.stop_requested()) return batch->fail(cancellation());
  if (!cancel.stop_possible()) return;
  batch->on_cancel_.emplace(cancel, [shard = shard_.shared_from_this(), task = ending(cancellation)] {
    unless_out_of_memory([&] { shard->post_until_stopped(task); });
  });
}

void BatchQueue::fail(QueuedBatch& batch, const Error& error) noexcept {
  batch.fail(error);
  review(batch);
}

// Puts the batch into the list in which it belongs now.
void BatchQueue::review(QueuedBatch& batch) noexcept {
  if (batch.error() && !std::exchange(batch.was_withdrawn_, true)) {
    withdraw_slices(batch);
    if (batch.error().code() == Errc::access_denied && !is_closed_) fail_others_with_key_of(batch);
  }
  if (!batch.has_slice()) {
    batch.waiting_hook_.unlink();
    if (!batch.has_slices_out()) finished_.push_back(batch);
  } else if (!batch.waiting_hook_.is_linked()) {
    unrouted_.push_back(batch);
  }
  shard_.schedule_transmit(connection_);
}

void BatchQueue::withdraw_slices(QueuedBatch& batch) noexcept {
  emulated_.abandon(batch);
  for (std::size_t left = operations_out_ != 0 ? sender_.rma()->withdraw(batch) : 0; left != 0; --left) {
    --operations_out_;
    batch.on_slice_lost({});
  }
}

// Each of them would otherwise end a lane to learn the same.
void BatchQueue::fail_others_with_key_of(const QueuedBatch& denied) noexcept {
  for (QueuedBatch& other : all_) {
    const bool is_under_way = !other.error() && (other.has_slice() || other.has_slices_out());
    if (!is_under_way || other.is_read() != denied.is_read() || other.key() != denied.key()) continue;
    other.fail(denied.error());
    other.was_withdrawn_ = true;
    withdraw_slices(other);
    review(other);
  }
}

void BatchQueue::on_slice_done(const Slice& slice) noexcept {
  auto& batch = static_cast<QueuedBatch&>(*slice.batch);
  (batch.is_read() ? record_.bytes_read : record_.bytes_written).add(slice.range.bytes);
  ++slices_done_;
  batch.on_slice_done();
  review(batch);
  if (is_closed_) end_finished();
}

void BatchQueue::on_slice_lost(const Slice& slice) noexcept {
  auto& batch = static_cast<QueuedBatch&>(*slice.batch);
  batch.on_slice_lost(slice.range);
  review(batch);
  if (is_closed_) end_finished();
}

Violation BatchQueue::on_reply(Message reply) {
  Slice done;
  const Violation violation = emulated_.on_reply(std::move(reply), done);
  if (done.batch != nullptr) on_slice_done(done);
  return violation;
}

// A `done` cannot add to the lists meanwhile, because whatever it starts arrives in a later task.
void BatchQueue::end_finished() noexcept {
  while (!finished_.empty()) {
    const std::shared_ptr<QueuedBatch> batch = std::move(finished_.front().self_);
    finished_.pop_front();
    batch->member_hook_.unlink();
    batch->deadline_ = {};
    batch->on_cancel_.reset();
    if (!batch->error()) send_notice(*batch);
    sender_.set_cost_of_batches(cost_ -= batch->cost());
    batch->end();
  }
}

void BatchQueue::send_notice(QueuedBatch& batch) noexcept {
  std::optional<Message>& notice = batch.batch.notice;
  if (!notice) return;
  if (notice->size() > sender_.gate().max_message_size()) {
    batch.fail(
        make_error([] { return Error(Errc::message_too_large, "the batch's notice is above the peer's limit"); }));
  } else if (!unless_out_of_memory([&] { sender_.push(batch.batch.notice_stream, std::move(*notice)); })) {
    batch.fail(out_of_memory());
  }
}

void BatchQueue::cancel_waiting() noexcept {
  for (QueuedBatch& batch : all_) {
    if (!batch.has_begun()) fail(batch, cancellation());
  }
  end_finished();
}

void BatchQueue::close(const Error& error) noexcept {
  is_closed_ = true;
  for (QueuedBatch& batch : all_) fail(batch, error);
  end_finished();
}

}  // namespace cqpoll::detail
