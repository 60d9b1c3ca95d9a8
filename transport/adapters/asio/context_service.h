#pragma once

#include <atomic>
#include <boost/asio/execution_context.hpp>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "transport/adapters/asio/operation_queue.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::detail {

class ContextPoller;

// Tracks the streams, acceptors and driver of one execution context, so that no poller touches the context after the
// context has shut down. The context owns the service. Any thread may call.
class ContextService final : public boost::asio::execution_context::service {
 public:
  using key_type = ContextService;
  static inline boost::asio::execution_context::id id;

  // An object that holds pending operations, whose handlers must be destroyed when the context shuts down.
  class OperationOwner {
   public:
    // Runs on the thread that shuts the context down, with the service's lock.
    virtual void move_all_to(OperationQueue& abandoned) = 0;

   protected:
    ~OperationOwner() = default;
  };

  // A poller holds this guard while it posts completions to the context. The context's shutdown waits for all guards.
  class PostGuard {
   public:
    explicit PostGuard(ContextService& service) : count_(service.post_guards_) { ++count_; }
    PostGuard(const PostGuard&) = delete;
    ~PostGuard() { --count_; }

   private:
    std::atomic<int>& count_;
  };

  explicit ContextService(boost::asio::execution_context& context) : service(context) {}
  // Returns the context's service, which is made on first use.
  static ContextService& of(boost::asio::execution_context& context) {
    return boost::asio::use_service<ContextService>(context);
  }

  // Returns null unless the context has a driver whose poller is running.
  std::shared_ptr<ContextPoller> poller() const;
  // Throws Error if the context already has a running poller.
  void set_poller(const std::shared_ptr<ContextPoller>& poller);

  void add(OperationOwner& owner);
  // `closed` is the pipe or accept queue that the owner has just closed. linger() will wait for it to end.
  void remove(OperationOwner& owner, const std::shared_ptr<Monitor>& closed);
  // A kernel goes on sending after a socket is closed. This waits up to a second for closed streams to do the same. In
  // a poller's callback it does not wait.
  void linger();
  bool is_shut_down() const { return is_shut_down_.load(); }

 private:
  void shutdown() override;

  mutable std::mutex mutex_;  // guards the next three members; take it before any monitor's lock
  std::unordered_set<OperationOwner*> owners_;
  std::vector<std::weak_ptr<Monitor>> closing_;
  std::weak_ptr<ContextPoller> poller_;
  std::atomic<int> post_guards_{0};
  std::atomic<bool> is_shut_down_{false};
};

}  // namespace cqpoll::detail
