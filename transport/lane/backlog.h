#pragma once

#include <algorithm>
#include <boost/intrusive/slist.hpp>
#include <cstring>
#include <memory>

#include "transport/memory/block.h"

namespace cqpoll::detail {

// The frames that have arrived on one lane and wait to be delivered, packet by packet. The peer's credits bound their
// number. The list lives in pool blocks, so it allocates nothing and keeps nothing once it is empty.
class Backlog {
 public:
  struct Entry : boost::intrusive::slist_base_hook<> {
    BlockRef storage;  // holds this entry
    BlockRef bytes;
    Piece frames;  // what is left of the packet
    bool withholds_credit = false;
  };

  Backlog() = default;
  Backlog(const Backlog&) = delete;
  ~Backlog() { clear(); }

  bool empty() const { return entries_.empty(); }
  Entry& front() { return entries_.front(); }

  // Copies the frames, unless they have a block and fill enough of it. Throws std::bad_alloc.
  void push(Piece frames, bool withholds_credit) {
    const bool keeps_block = frames.block != nullptr && frames.size >= frames.block->capacity / 4;
    BlockRef bytes = keeps_block ? share(frames.block) : BlockRef(allocate_block(frames.size));
    if (!keeps_block) {
      std::memcpy(bytes->data, frames.data, frames.size);
      frames = {bytes.get(), bytes->data, frames.size};
    }
    BlockRef storage(allocate_block(sizeof(Entry)));
    std::byte* place = storage->data;
    entries_.push_back(*new (place) Entry{{}, std::move(storage), std::move(bytes), frames, withholds_credit});
  }

  void pop() noexcept {
    Entry& entry = front();
    entries_.pop_front();
    const BlockRef storage = std::move(entry.storage);
    std::destroy_at(&entry);
  }

  // Puts the entries of another lane's backlog first. That lane's credits have ended with it, and the last entries
  // withhold up to `credits` of this lane's in their place. Returns how many.
  std::uint32_t take_over(Backlog& earlier, std::uint32_t credits) noexcept {
    const std::size_t count = earlier.entries_.size();
    std::size_t left = count;
    for (Entry& entry : earlier.entries_) entry.withholds_credit = left-- <= credits;
    if (count != 0) entries_.splice(entries_.begin(), earlier.entries_);
    return static_cast<std::uint32_t>(std::min<std::size_t>(count, credits));
  }

  void clear() noexcept {
    while (!empty()) pop();
  }

 private:
  boost::intrusive::slist<Entry, boost::intrusive::cache_last<true>, boost::intrusive::constant_time_size<false>>
      entries_;
};

}  // namespace cqpoll::detail
