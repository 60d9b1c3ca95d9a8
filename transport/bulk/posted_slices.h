#pragma once

#include <vector>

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
  std::size_t unacknowledged() const { return unacknowledged_; }
  std::uint64_t unacknowledged_bytes() const { return unacknowledged_bytes_; }
  bool has_unacknowledged_read() const {
    return std::ranges::any_of(in_flight(), [](const Entry& each) { return each.slice.batch->is_read(); });
  }
  bool holds_up_failed_batch() const {
    return std::ranges::any_of(in_flight(), [](const Entry& each) { return !!each.slice.batch->error(); });
  }

  // Call the first before a slice is taken from its batch. It throws std::bad_alloc.
  void make_room() {
    if (entries_.size() == entries_.capacity())
      entries_.reserve(std::max(2 * entries_.size(), 4 * RmaChain::kMaxOutstanding));
  }
  void push(const Slice& slice, std::uint32_t last_request) noexcept {
    entries_.push_back({slice, last_request, pings_ + 1});
    ++unacknowledged_;
    unacknowledged_bytes_ += slice.range.bytes;
  }
  void on_sent(std::uint32_t request) noexcept {
    for (; unacknowledged_ != 0 && is_at_or_before(in_flight().front().last_request, request); --unacknowledged_) {
      unacknowledged_bytes_ -= in_flight().front().slice.range.bytes;
    }
  }

  // One receipt serves many slices, until a batch has nothing else to wait for.
  bool wants_receipt() const {
    if (!may_need_receipts_ || pings_ != pongs_) return false;
    const bool has_many = entries_.size() - unacknowledged_ >= RmaChain::kMaxOutstanding;
    return std::ranges::any_of(entries_, [&](const Entry& each) {
      return awaits_receipt(each) && (has_many || !each.slice.batch->has_slice());
    });
  }
  void on_ping() noexcept { ++pings_; }
  void on_pong() noexcept { pongs_ = pings_; }

  // Removes each slice that is done, and calls `take` with it.
  template <class Take>
  void take_done(Take take) noexcept {
    const auto end = entries_.end() - static_cast<std::ptrdiff_t>(unacknowledged_);
    const auto is_taken = [&](const Entry& each) {
      if (awaits_receipt(each)) return false;
      take(each.slice);
      return true;
    };
    entries_.erase(std::remove_if(entries_.begin(), end, is_taken), end);
  }

  // The remaining calls are for a lane that has failed.

  // Returns null if no slice has that request, or a later one.
  BatchRun* batch_of(std::uint32_t request) const {
    const auto found = std::ranges::find_if(
        entries_, [request](const Entry& each) { return is_at_or_before(request, each.last_request); });
    return found != entries_.end() ? found->slice.batch : nullptr;
  }
  BatchRun* oldest_unacknowledged() const { return unacknowledged_ != 0 ? in_flight().front().slice.batch : nullptr; }
  // Removes each slice for which `take` returns true. No slice counts as done from then on.
  template <class Take>
  void take_lost(Take take) noexcept {
    std::erase_if(entries_, [&](const Entry& each) { return take(each.slice); });
    unacknowledged_ = entries_.size();
  }

 private:
  struct Entry {
    Slice slice;
    std::uint32_t last_request;
    std::uint32_t next_ping;  // the number of the first ping behind it
  };

  std::span<const Entry> in_flight() const { return std::span(entries_).last(unacknowledged_); }
  bool awaits_receipt(const Entry& entry) const {
    const BatchRun& batch = *entry.slice.batch;
    return may_need_receipts_ && !batch.is_read() && batch.batch.notice && !batch.error() &&
           !is_at_or_before(entry.next_ping, pongs_);
  }

  const bool may_need_receipts_;
  std::vector<Entry> entries_;
  std::size_t unacknowledged_ = 0;  // these are the newest
  std::uint64_t unacknowledged_bytes_ = 0;
  std::uint32_t pings_ = 0;
  std::uint32_t pongs_ = 0;
};

}  // namespace cqpoll::detail
