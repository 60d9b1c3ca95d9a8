#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>

#include "cqpoll/poller.h"

namespace cqpoll::test {

// A count of completions with the rules of a completion queue: arming is one-shot, and only what comes after it raises
// an event. Set the hooks before adding it to a poller.
class CountingSource final : public Source {
 public:
  ~CountingSource() override { ::close(fd_); }

  void complete(std::size_t count = 1) {
    waiting_ += count;
    if (armed_.exchange(false)) ::eventfd_write(fd_, 1);
  }

  std::size_t drain(std::size_t budget) noexcept override {
    ++drains;
    const std::size_t count = std::min(budget, waiting_.load());
    waiting_ -= count;
    if (count != 0 && on_completions) on_completions(count);
    return count;
  }
  int descriptor() const noexcept override { return has_descriptor ? fd_ : -1; }
  bool arm() noexcept override {
    ++arms;
    if (before_arming) before_arming();
    armed_ = true;
    return true;
  }
  void consume_events() noexcept override {
    eventfd_t count = 0;
    ::eventfd_read(fd_, &count);
  }
  void on_stop() noexcept override { ++stops; }

  std::function<void(std::size_t)> on_completions;
  std::function<void()> before_arming;
  bool has_descriptor = true;
  std::atomic<std::size_t> drains{0};
  std::atomic<std::size_t> arms{0};
  std::atomic<int> stops{0};

 private:
  const int fd_ = ::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  std::atomic<std::size_t> waiting_{0};
  std::atomic<bool> armed_{false};
};

}  // namespace cqpoll::test
