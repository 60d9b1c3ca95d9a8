#include "runtime/poller_loop.h"

#include <poll.h>
#include <sched.h>

#include <chrono>

namespace cqpoll::detail {
namespace {

// Decides when an idle poller has spun for long enough. It reads the clock only now and then, and never while busy.
class SpinBudget {
 public:
  SpinBudget(std::chrono::microseconds length, bool turns_are_slow)
      : length_(length), stride_(turns_are_slow ? 0 : 63) {}

  void refill() { idle_turns_ = 0; }

  bool is_spent() {
    if (length_.count() == 0) return true;
    if ((++idle_turns_ & stride_) != 0) return false;
    const auto now = std::chrono::steady_clock::now();
    if (idle_turns_ == stride_ + 1) since_ = now;
    return std::chrono::duration_cast<std::chrono::microseconds>(now - since_) >= length_;
  }

 private:
  const std::chrono::microseconds length_;
  const std::uint64_t stride_;
  std::uint64_t idle_turns_ = 0;
  std::chrono::steady_clock::time_point since_;
};

void sleep(PollerCore& poller) {
  pollfd wait{poller.descriptor(), POLLIN, 0};
  poller.meter().fall_asleep();
  ::poll(&wait, 1, -1);
  poller.meter().wake_up();
}

}  // namespace

void drive(PollerCore& poller, const PollerGroupOptions& options, std::size_t index, bool yield) noexcept {
  const auto& on_idle = options.hooks.on_idle;
  const bool may_sleep = !options.poller.use_polling;
  SpinBudget spin(options.spin_for, yield || on_idle);
  poller.meter().start();
  for (;;) {
    const bool is_idle = poller.poll_once() == 0;
    poller.meter().note_turn(is_idle);
    if (!is_idle) {
      spin.refill();
      continue;
    }
    if (poller.state() == RunState::stopped) return;
    if (on_idle) on_idle(index);
    if (may_sleep && spin.is_spent()) {
      poller.prepare_to_sleep() ? sleep(poller) : spin.refill();
    } else if (yield) {
      ::sched_yield();
    }
  }
}

}  // namespace cqpoll::detail
