#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace cqpoll::detail {

// The credits that one side owes its peer. The window starts small, and doubles each time that half of it is owed at
// once. The poller's alone.
class Window {
 public:
  void open(std::uint32_t first, std::uint32_t most) {
    most_ = most;
    widen(std::min(first, most));
  }

  // The peer has sent a packet with frames. If this returns true, call the three below.
  bool take() { return ++owed_ >= attention_at_; }
  bool is_overdrawn() const { return owed_ + withheld_ > size_; }
  // Credits that are owed for growth are not use, so it grows at most once between two grants.
  std::uint32_t wanted_growth() const { return is_paused_ || has_grown_ ? 0 : std::min(size_, most_ - size_); }
  void widen(std::uint32_t by) {
    size_ += by;
    owed_ += by;
    has_grown_ = has_grown_ || by != 0;
    settle();
  }

  void set_paused(bool paused) {
    is_paused_ = paused;
    settle();
  }

  bool owes_any() const { return owed_ != 0; }
  bool is_grant_due() const { return owed_ >= grant_at_; }
  std::uint16_t grant() {
    has_grown_ = false;
    return static_cast<std::uint16_t>(std::exchange(owed_, 0));
  }

 private:
  void settle() {
    (is_paused_ ? withheld_ : owed_) += std::exchange(is_paused_ ? owed_ : withheld_, 0);
    grant_at_ = std::max((size_ + 1) / 2, 1U);
    attention_at_ = is_paused_ ? 0 : size_ < most_ ? grant_at_ : size_ + 1;
  }

  std::uint32_t owed_ = 0;
  std::uint32_t attention_at_ = 0;
  std::uint32_t grant_at_ = 1;
  std::uint32_t size_ = 0;
  std::uint32_t most_ = 0;
  std::uint32_t withheld_ = 0;
  bool is_paused_ = false;
  bool has_grown_ = false;
};

}  // namespace cqpoll::detail
