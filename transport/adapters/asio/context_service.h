#pragma once

#include <atomic>
#include <boost/asio/execution_context.hpp>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "transport/adapters/asio/operation_queue.h"
#include "transport/adapters/stream/inherited.h"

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
    explicit PostGuard(ContextService& service) : count_(service.state().post_guards) { ++count_; }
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
  std::shared_ptr<ContextPoller> poller();
  // Throws Error if the context already has a running poller.
  void set_poller(const std::shared_ptr<ContextPoller>& poller);

  void add(OperationOwner& owner);
  void remove(OperationOwner& owner);
  bool is_shut_down() const { return is_shut_down_.load(); }

 private:
  struct State {
    const ForkGeneration generation;
    std::mutex mutex;  // guards the next two members; take it before any monitor's lock
    std::unordered_set<OperationOwner*> owners;
    std::weak_ptr<ContextPoller> poller;
    std::atomic<int> post_guards{0};
  };

  void shutdown() override;
  // A forked child that goes on using the context starts afresh, and leaves the parent's objects alone.
  State& state();

  const std::shared_ptr<State> first_state_ = make_uninherited<State>();
  std::atomic<State*> state_{first_state_.get()};
  std::atomic<bool> is_shut_down_{false};
};

}  // namespace cqpoll::detail
