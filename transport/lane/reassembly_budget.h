#pragma once

#include <boost/intrusive/list.hpp>
#include <cstddef>
#include <utility>

namespace cqpoll::detail {

// Limits the memory of the unfinished messages of one shard. A message's size is not known until it is complete, so
// messages that simply shared the memory could all stop short of their ends. Therefore the room for one message of the
// largest size is set aside, and goes to one claim at a time, in the order in which the claims ran out of shared room.
// Only the shard's poller may call this class.
class ReassemblyBudget {
 public:
  // One connection's unfinished message.
  class Claim : public boost::intrusive::list_base_hook<> {
   public:
    // take() is worth calling again. This must not call the budget.
    virtual void on_room() noexcept = 0;

   protected:
    ~Claim() = default;

   private:
    friend ReassemblyBudget;
    std::size_t shared_bytes_ = 0;
  };

  enum class Room { shared, set_aside, none };

  ReassemblyBudget(std::size_t limit, std::size_t max_message_size) : shared_room_(limit - max_message_size) {}

  // Raises the claim to `bytes` in all. The room that is set aside has no space for more than a message's own bytes.
  // After Room::none, the claim gets on_room().
  Room take(Claim& claim, std::size_t bytes) {
    if (holder_ == &claim) return Room::set_aside;
    if (claim.is_linked()) return Room::none;
    if (bytes <= claim.shared_bytes_ + shared_room_) {
      shared_room_ = shared_room_ + claim.shared_bytes_ - bytes;
      claim.shared_bytes_ = bytes;
      return Room::shared;
    }
    if (holder_ != nullptr) {
      waiting_.push_back(claim);
      return Room::none;
    }
    holder_ = &claim;
    return Room::set_aside;
  }

  void release(Claim& claim) noexcept {
    if (claim.is_linked()) waiting_.erase(waiting_.iterator_to(claim));
    if (holder_ == &claim) {
      holder_ = waiting_.empty() ? nullptr : &waiting_.front();
      if (holder_ != nullptr) wake_first();
    }
    if (claim.shared_bytes_ == 0) return;
    shared_room_ += std::exchange(claim.shared_bytes_, 0);
    while (!waiting_.empty()) wake_first();
  }

  // Whether other claims wait for room of which this claim holds some.
  bool is_holding_up_others(const Claim& claim) const {
    return !waiting_.empty() && (claim.shared_bytes_ != 0 || holder_ == &claim);
  }

 private:
  void wake_first() noexcept {
    Claim& claim = waiting_.front();
    waiting_.pop_front();
    claim.on_room();
  }

  std::size_t shared_room_;
  Claim* holder_ = nullptr;  // of the room that is set aside
  boost::intrusive::list<Claim> waiting_;
};

}  // namespace cqpoll::detail
