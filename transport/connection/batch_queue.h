#pragma once

#include <boost/intrusive/list.hpp>
#include <stop_token>

#include "transport/bulk/rail_set.h"
#include "transport/connection/emulated_slices.h"
#include "transport/connection/sender.h"

namespace cqpoll::detail {

// A batch from the user's call until its `done`.
class QueuedBatch final : public BatchRun {
 public:
  // Any thread.
  QueuedBatch(Transfer transfer, Batch&& given, Connection::Done done);
  // What it counts against TransportOptions::send_queue_bytes.
  std::size_t cost() const { return cost_; }
  // Calls `done`. It is for a batch that no queue has.
  void end() noexcept { call_done(done_, error()); }

 private:
  friend class BatchQueue;
  using Clock = std::chrono::steady_clock;
  using Hook = boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

  Connection::Done done_;
  const std::size_t cost_;
  const Clock::time_point called_at_;  // only if the batch has a timeout
  std::shared_ptr<QueuedBatch> self_;  // while a queue has the batch
  Hook member_hook_;
  Hook waiting_hook_;
  ShardTimer deadline_;
  std::optional<std::stop_callback<std::function<void()>>> on_cancel_;
  bool was_emulated_ = false;
  bool was_withdrawn_ = false;
};

// The unfinished batches of one connection. They take turns, slice by slice. A slice goes to a rail if the devices can
// carry it, and otherwise to the peer's poller. A peer of the first release has neither, and gets an Operation for each
// piece. Only the connection's poller may call this class.
class BatchQueue {
 public:
  // What the connection has to offer now. `rails` is null if its back end has none.
  struct Carriers {
    const Lane& message_lane;
    RailSet* rails;
    bool has_bulk_peer;
  };

  // This object must be a part of `connection`, as must the other arguments or outlive it.
  BatchQueue(LaneOwner& connection, Shard& shard, Sender& sender, ConnectionRecord& record,
             const TransportOptions& options)
      : connection_(connection), shard_(shard), sender_(sender), record_(record), options_(options) {}

  bool empty() const { return all_.empty(); }
  bool awaits_reply() const { return emulated_.awaits_reply(); }
  std::uint32_t slices_done() const { return slices_done_; }
  bool has_progressed_since_last_call() {
    return std::exchange(slices_done_at_last_call_, slices_done_) != slices_done_;
  }

  // The calls of this group may call the users' `done`.

  void add(const std::shared_ptr<QueuedBatch>& batch) noexcept;
  // Starts a bounded number of slices, and ends the batches that are over. Throws std::bad_alloc.
  void advance(const Carriers& carriers);
  void cancel_waiting() noexcept;
  // The connection has ended. Each batch ends as soon as no device has a slice of it.
  void close(const Error& error) noexcept;
  void on_slice_done(const Slice& slice) noexcept;
  void on_slice_lost(const Slice& slice) noexcept;

  Violation on_reply(Message reply);
  // Call it for each check of the rails.
  void check() noexcept;
  // No rail can be made any more, because the runtime is stopping.
  void stop_waiting_for_rails() noexcept;

 private:
  template <QueuedBatch::Hook QueuedBatch::*hook>
  using List = boost::intrusive::list<QueuedBatch, boost::intrusive::member_hook<QueuedBatch, QueuedBatch::Hook, hook>,
                                      boost::intrusive::constant_time_size<false>>;
  using Waiting = List<&QueuedBatch::waiting_hook_>;

  void watch_for_ending(const std::shared_ptr<QueuedBatch>& batch);
  void fail(QueuedBatch& batch, const Error& error) noexcept;
  void review(QueuedBatch& batch) noexcept;
  void withdraw_slices(QueuedBatch& batch) noexcept;
  void fail_others_with_key_of(const QueuedBatch& denied) noexcept;
  void end_finished() noexcept;
  void send_notice(QueuedBatch& batch) noexcept;

  // batch_queue_routes.cc
  void route(QueuedBatch& batch, const Carriers& carriers);
  bool may_use_rails(const QueuedBatch& batch, const Carriers& carriers) const;
  bool must_wait(const QueuedBatch& batch, const Carriers& carriers) const;
  template <class Start>
  void start_slices(Waiting& waiting, const Carriers& carriers, Start start);
  bool start_on_rail(QueuedBatch& batch, const Carriers& carriers);
  bool start_emulated(QueuedBatch& batch);
  bool start_operation(QueuedBatch& batch);

  LaneOwner& connection_;
  Shard& shard_;
  Sender& sender_;
  ConnectionRecord& record_;
  const TransportOptions& options_;

  List<&QueuedBatch::member_hook_> all_;
  std::size_t cost_ = 0;
  // A batch is in at most one of these. It is in none while all that is left of it is in flight.
  Waiting unrouted_;
  Waiting for_rails_;
  Waiting for_emulation_;
  Waiting for_operations_;
  Waiting finished_;

  EmulatedSlices emulated_;
  std::size_t operations_out_ = 0;
  std::uint32_t slices_done_ = 0;
  std::uint32_t slices_done_at_last_call_ = 0;
  bool lacks_rail_ = false;  // for the first of `for_rails_`
  std::chrono::nanoseconds time_without_rail_{};
  bool is_stopping_ = false;
  bool is_closed_ = false;
};

}  // namespace cqpoll::detail
