#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "runtime/blocking_pool.h"
#include "transport/setup/socket.h"

namespace cqpoll::detail {

// Finds the addresses of "HOST:PORT". A name is looked up on a blocking thread, which does not keep this object alive.
class NameLookup {
 public:
  // Any thread may call this group.

  // Throws Error if the text is not an address. The look-up never ends if the pool refuses it.
  static std::shared_ptr<NameLookup> start(const BlockingPool& blocking, std::string_view text);
  // Returns whether the look-up has ended.
  bool wait_for(std::chrono::milliseconds timeout) const;
  // The look-up must have ended. Throws Error if it found no address.
  std::vector<SocketAddress> addresses() const;

  // Only the background poller may call this. It calls `on_end` once the look-up has ended.
  void then(std::function<void()> on_end);

 private:
  void finish(std::vector<SocketAddress> addresses, const Error& error);

  mutable std::mutex mutex_;  // guards the next four members
  mutable std::condition_variable ended_;
  bool has_ended_ = false;
  std::vector<SocketAddress> addresses_;
  Error error_;

  std::function<void()> on_end_;
};

}  // namespace cqpoll::detail
