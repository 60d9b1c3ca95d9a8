#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "cqpoll/process.h"
#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/method_table.h"
#include "transport/adapters/protobuf/server_load.h"

namespace cqpoll::detail {

// What a server's sessions need in order to call handlers: the methods, the executor, the limits, and a gate that
// counts the running handlers. The sessions share ownership, because a call may outlive the server. Any thread may
// call.
class Dispatcher {
 public:
  // While the server drains, it takes no new call, but still begins the handlers of the calls that it has taken.
  enum class Phase : std::uint8_t { serving, draining, closed };

  // Throws Error for a bad option, or for a service that is null or is given twice.
  Dispatcher(const std::vector<google::protobuf::Service*>& services, rpc::Executor handler_executor,
             const rpc::ServerOptions& options);

  // Hold one of these around a handler that runs on the executor. After close() it converts to false, and the handler
  // must not run.
  class Entry {
   public:
    explicit Entry(const std::shared_ptr<Dispatcher>& dispatcher);
    Entry(const Entry&) = delete;
    ~Entry();
    explicit operator bool() const { return dispatcher_ != nullptr; }

   private:
    friend Dispatcher;
    std::shared_ptr<Dispatcher> dispatcher_;  // shared, because the handler may destroy all its other owners
    const Entry* outer_;                      // on this thread
  };

  bool is_inherited() const { return generation_.is_inherited(); }
  Phase phase() const { return phase_.load(); }
  bool is_closed() const { return phase() == Phase::closed; }
  void begin_drain();
  void close();
  // After close(), blocks until every handler that entered on another thread has left. At exit a handler may be waiting
  // for something that will never come, so the wait is then bounded.
  void await_handlers();

  const rpc::Executor executor;  // empty if handlers run on the poller
  const std::size_t max_calls;
  const std::size_t max_bytes;
  MethodTable methods;
  ServerLoad load;

 private:
  const ForkGeneration generation_;
  std::atomic<Phase> phase_{Phase::serving};  // written under the lock
  std::mutex mutex_;
  std::condition_variable has_left_;
  std::size_t running_ = 0;
};

}  // namespace cqpoll::detail
