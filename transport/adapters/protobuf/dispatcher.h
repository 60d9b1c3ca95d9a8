#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cqpoll/process.h"
#include "cqpoll/protobuf.h"

namespace cqpoll::detail {

// What a server's sessions need in order to call handlers: the methods, the executor, the limits, and a gate that
// counts the running handlers. The sessions share ownership, because a call may outlive the server. Any thread may
// call.
class Dispatcher {
 public:
  struct Method {
    google::protobuf::Service* service;
    const google::protobuf::MethodDescriptor* descriptor;
  };

  // Throws Error for a bad option, or for a service that is null or is given twice.
  Dispatcher(const std::vector<google::protobuf::Service*>& services, rpc::Executor handler_executor,
             const rpc::ServerOptions& options);

  // Returns null if the server has no method with this full name.
  const Method* find(std::string_view name) const;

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
  bool is_closed() const { return is_closed_.load(); }
  void close();
  // After close(), blocks until every handler that entered on another thread has left. At exit a handler may be waiting
  // for something that will never come, so the wait is then bounded.
  void await_handlers();

  const rpc::Executor executor;  // empty if handlers run on the poller
  const std::size_t max_calls;
  const std::size_t max_bytes;

 private:
  const ForkGeneration generation_;
  std::unordered_map<std::string_view, Method> methods_;  // never changes after construction
  std::atomic<bool> is_closed_{false};                    // written under the lock
  std::mutex mutex_;
  std::condition_variable has_left_;
  std::size_t running_ = 0;
};

}  // namespace cqpoll::detail
