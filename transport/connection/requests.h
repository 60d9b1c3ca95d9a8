#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "runtime/lingering_source.h"
#include "runtime/poller_access.h"

namespace cqpoll::detail {

enum class Request : std::uint8_t { close = 1, release = 2, abort = 4, hang_up = 8 };

// Brings the requests that end a connection to its poller. The task is part of the connection, so a destructor can make
// a request when there is no memory. `Owner` has share(), poller() and on_request().
template <class Owner>
class Requests final : public LingeringTask {
 public:
  explicit Requests(Owner& owner) : owner_(owner) {}

  // Any thread may call these two.
  void make(Request request) noexcept {
    if (waiting_.fetch_or(static_cast<unsigned>(request)) != 0) return;
    owner_while_posted_ = owner_.share();
    if (!post_until_stopped(owner_.poller(), *this)) owner_while_posted_.reset();
  }
  // Whether the request has been made, and has not reached the owner yet.
  bool has(Request request) const noexcept { return (waiting_.load() & static_cast<unsigned>(request)) != 0; }

  void run() noexcept override {
    const std::shared_ptr<Owner> owner = std::move(owner_while_posted_);
    const unsigned taken = waiting_.exchange(0);
    for (const Request request : {Request::abort, Request::close, Request::release, Request::hang_up}) {
      if ((taken & static_cast<unsigned>(request)) != 0) owner->on_request(request);
    }
  }

 private:
  Owner& owner_;
  std::atomic<unsigned> waiting_{0};
  std::shared_ptr<Owner> owner_while_posted_;
};

}  // namespace cqpoll::detail
