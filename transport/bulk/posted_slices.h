#pragma once

#include "transport/bulk/batch_run.h"

namespace cqpoll::detail {

// The slices that have been posted on one lane and have not gone back to their batches, the oldest first. Only the
// lane's poller may call it.
//
// A NIC may acknowledge a write before the bytes have reached its host's memory, and a notice through another NIC could
// pass them. So where that can happen, a slice needs a receipt too: the pong for a ping that was posted behind it.
class PostedSlices {
 public:
  explicit PostedSlices(bool may_need_receipts) : may_need_receipts_(may_need_receipts) {}

  bool empty() const { return entries_.empty(); }
  std::size_t unacknowledged() const { return entries_.size() - acknowledged_; }
  std::uint64_t unacknowledged_bytes() const { return unacknowledged_bytes_; }
  bool has_unacknowledged_read() const {
    return any_from(acknowledged_, [](const BatchRun& batch) { return batch.is_read(); });
  }
  bool holds_up_failed_batch() const {
    return any_from(acknowledged_, [](const BatchRun& batch) { return static_cast<bool>(batch.error()); });
  }

  // Call the first before a slice is taken from its batch. It throws std::bad_alloc.
  void make_room() { entries_.reserve(std::max(entries_.size() + 1, 4 * RmaChain::kMaxOutstanding)); }
  void push(const Slice& slice, std::uint32_t last_request) noexcept {
    entries_.push({slice, last_request});
    unacknowledged_bytes_ += slice.range.bytes;
  }
  void on_sent(std::uint32_t request) noexcept {
    while (unacknowledged() != 0 && is_at_or_before(entries_[acknowledged_].last_request, request)) {
      unacknowledged_bytes_ -= entries_[acknowledged_++].slice.range.bytes;
    }
  }

  // One receipt serves many slices, until a batch has nothing else to wait for.
  bool wants_receipt() const {
    if (!may_need_receipts_ || pinged_ != confirmed_) return false;
    const bool has_many = entries_.size() - confirmed_ >= RmaChain::kMaxOutstanding;
    return any_from(confirmed_,
                    [&](const BatchRun& batch) { return needs_receipt(batch) && (has_many || !batch.has_slice()); });
  }
  void on_ping() noexcept { pinged_ = entries_.size(); }
  void on_pong() noexcept { confirmed_ = pinged_; }

  // Returns nothing unless the oldest slice is done.
  std::optional<Slice> take_done() noexcept {
    if (acknowledged_ == 0 || (confirmed_ == 0 && needs_receipt(*entries_.front().slice.batch))) return std::nullopt;
    for (std::size_t* count : {&acknowledged_, &pinged_, &confirmed_}) *count -= std::min<std::size_t>(*count, 1);
    return take_oldest();
  }

  // The remaining calls are for a lane that has failed.

  // Returns null if no slice has that request, or a later one.
  BatchRun* batch_of(std::uint32_t request) const {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      if (is_at_or_before(request, entries_[index].last_request)) return entries_[index].slice.batch;
    }
    return nullptr;
  }
  BatchRun* oldest_unacknowledged() const {
    return unacknowledged() != 0 ? entries_[acknowledged_].slice.batch : nullptr;
  }
  // Removes each slice for which `take` returns true. No slice counts as done from then on.
  template <class Take>
  void take_lost(Take take) noexcept {
    acknowledged_ = pinged_ = confirmed_ = 0;
    for (std::size_t left = entries_.size(); left != 0; --left) {
      if (const Slice slice = take_oldest(); !take(slice)) entries_.push({slice, 0});
    }
  }

 private:
  struct Entry {
    Slice slice;
    std::uint32_t last_request;
  };

  bool needs_receipt(const BatchRun& batch) const {
    return may_need_receipts_ && !batch.is_read() && batch.batch.notice && !batch.error();
  }
  template <class Predicate>
  bool any_from(std::size_t index, Predicate holds) const {
    while (index < entries_.size() && !holds(*entries_[index].slice.batch)) ++index;
    return index < entries_.size();
  }
  Slice take_oldest() noexcept {
    const Slice slice = entries_.front().slice;
    entries_.pop();
    return slice;
  }

  const bool may_need_receipts_;
  Ring<Entry> entries_;
  // Each of these counts the oldest entries.
  std::size_t acknowledged_ = 0;
  std::size_t pinged_ = 0;
  std::size_t confirmed_ = 0;
  std::uint64_t unacknowledged_bytes_ = 0;
};

}  // namespace cqpoll::detail
