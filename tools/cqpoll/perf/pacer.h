#pragma once

#include <sys/timerfd.h>
#include <unistd.h>

#include "cqpoll/poller.h"
#include "runtime/system.h"

namespace cqpoll::tool {

// A fixed schedule on a poller. It offers each moment, in order, from when that has come until it is taken.
class Pacer final : public Source {
 public:
  using Clock = std::chrono::steady_clock;
  using Interval = std::chrono::duration<double, std::nano>;

  // `take` returns false if it cannot now. What changes that must wake the poller.
  Pacer(Clock::time_point start, Interval interval, std::function<bool(Clock::time_point due)> take)
      : start_(start), interval_(interval), take_(std::move(take)) {}

  std::size_t drain(std::size_t budget) noexcept override {
    const Clock::time_point now = Clock::now();
    std::size_t count = 0;
    is_refused_ = false;
    for (; count < budget && due() <= now && !(is_refused_ = !take_(due())); ++count) ++taken_;
    return count;
  }
  int descriptor() const noexcept override { return alarm_.get(); }
  // Setting the alarm also silences it.
  bool arm() noexcept override {
    const auto at = is_refused_ ? 0 : std::chrono::nanoseconds(due().time_since_epoch()).count();
    const itimerspec setting{.it_value = {at / 1'000'000'000, at % 1'000'000'000}};
    return ::timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr) == 0;
  }

 private:
  Clock::time_point due() const { return start_ + std::chrono::duration_cast<Clock::duration>(interval_ * taken_); }

  const Clock::time_point start_;
  const Interval interval_;
  const std::function<bool(Clock::time_point)> take_;
  const detail::UniqueFd alarm_{::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create"};
  std::uint64_t taken_ = 0;
  bool is_refused_ = false;
};

}  // namespace cqpoll::tool
