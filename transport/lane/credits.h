#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

// Flow control for one lane. A packet with frames costs one credit; docs/protocol.md has the rules, and
// tests/model/credits.pml checks them.
namespace cqpoll::detail {

// The credits that the peer has granted to this side. Both totals wrap around.
struct TxCredits {
  std::uint32_t granted = 0;
  std::uint32_t spent = 0;
  std::uint32_t window = 0;  // the most credits that this side may hold; 0 until the lane is up
};

// The credits that this side owes to its peer. The window starts small, and doubles whenever half of it is owed.
class RxCredits {
 public:
  // The lane adds 1 to `owed` for each packet whose frames it delivers at once. When `owed` reaches `review_at`, the
  // lane has to ask is_overdrawn() and wanted_growth(), and then call grow().
  std::uint32_t owed = 0;
  std::uint32_t review_at = 0;

  // Until this is called, the peer has no credit.
  void open(std::uint32_t first_window, std::uint32_t max_window) {
    max_window_ = max_window;
    grow(std::min(first_window, max_window));
  }
  bool is_open() const { return window_ != 0; }

  bool is_overdrawn() const { return owed + withheld_ + paused_ > window_; }
  // Growing adds to `owed`, which would trigger more growth. So the window grows at most once for each grant.
  std::uint32_t wanted_growth() const { return has_grown_ ? 0 : std::min(window_, max_window_ - window_); }
  void grow(std::uint32_t credits) {
    window_ += credits;
    owed += credits;
    if (credits != 0) has_grown_ = true;
    grant_at_ = std::max((window_ + 1) / 2, 1U);
    review_at = window_ < max_window_ ? grant_at_ : window_ + 1;
  }

  // The credit of a packet in the backlog is withheld, and is owed only once the packet has been delivered.
  void withhold() { ++withheld_; }
  void release() {
    --withheld_;
    ++owed;
  }

  // A pause holds back what is owed at the time of the call.
  void set_paused(bool is_paused) {
    if (is_paused) {
      paused_ += std::exchange(owed, 0);
    } else {
      owed += std::exchange(paused_, 0);
    }
  }

  // Whether so much is owed that a packet must go out to grant it.
  bool is_grant_due() const { return owed >= grant_at_; }
  // Returns the credits for the header of the next packet.
  std::uint16_t grant() {
    has_grown_ = false;
    return static_cast<std::uint16_t>(std::exchange(owed, 0));
  }

 private:
  std::uint32_t grant_at_ = 1;
  std::uint32_t window_ = 0;
  std::uint32_t max_window_ = 0;
  std::uint32_t withheld_ = 0;
  std::uint32_t paused_ = 0;
  bool has_grown_ = false;  // since the last grant
};

}  // namespace cqpoll::detail
