#pragma once

// This header is private. It defines an operation, which is an action with a completion handler, and the base of the
// I/O objects that start operations.
#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/associated_allocator.hpp>
#include <boost/asio/associated_cancellation_slot.hpp>
#include <boost/asio/associated_executor.hpp>
#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/recycling_allocator.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <memory>
#include <optional>

#include "cqpoll/detail/asio_actions.h"

namespace cqpoll::detail {

class PendingOperations;

class AsyncOperation {
 public:
  // Frees the operation and then calls the handler. Call this on the I/O object's executor.
  virtual void complete() = 0;
  // Frees the operation and destroys the handler without calling it.
  virtual void abandon() noexcept = 0;
  virtual Action& action() noexcept = 0;

  AsyncOperation* next = nullptr;  // the link of an OperationQueue
  // The address of the handler in the operation's cancellation slot, if there is a slot. It is only compared.
  const void* cancellation_key = nullptr;
  // The operation counts as outstanding work on the I/O object's executor. `context_work` is used for the plain
  // executor of an io_context, and `other_work` for any other executor.
  std::optional<boost::asio::executor_work_guard<boost::asio::io_context::executor_type>> context_work;
  boost::asio::any_io_executor other_work;
  // Only an operation that waits with a deadline has a timer. Freeing the operation cancels the timer's wait.
  std::unique_ptr<boost::asio::steady_timer> timer;
  // Storage for the operation's node in an io_context's queue, so that a poller can post the completion without an
  // allocation.
  alignas(std::max_align_t) std::array<std::byte, 64> queue_node{};

 protected:
  ~AsyncOperation() = default;
};

// An operation with a given action and handler. Its memory comes from the handler's associated allocator.
template <class SomeAction, class Handler>
class HandlerOperation final : public AsyncOperation {
 public:
  static HandlerOperation& make(SomeAction&& action, Handler&& handler) {
    Allocator allocator = allocator_of(handler);
    const auto free = [&](HandlerOperation* memory) { Traits::deallocate(allocator, memory, 1); };
    std::unique_ptr<HandlerOperation, decltype(free)> memory(Traits::allocate(allocator, 1), free);
    new (memory.get()) HandlerOperation(std::move(action), std::move(handler));
    return *memory.release();
  }

  void complete() override {
    auto outcome = action_.outcome();
    [[maybe_unused]] const Work work = std::move(work_);
    Handler handler = take_handler_and_free();
    if constexpr (kHasExecutor) {
      const Allocator allocator = allocator_of(handler);
      boost::asio::dispatch(work.get_executor(),
                            boost::asio::bind_allocator(
                                allocator, [handler = std::move(handler), outcome = std::move(outcome)]() mutable {
                                  std::apply(std::move(handler), std::move(outcome));
                                }));
    } else {
      std::apply(std::move(handler), std::move(outcome));
    }
  }
  void abandon() noexcept override { take_handler_and_free(); }
  Action& action() noexcept override { return action_; }

 private:
  using Executor = boost::asio::associated_executor_t<Handler>;
  // Which executor a plain function has depends on Boost's version.
  static constexpr bool kHasExecutor = !std::is_same_v<Executor, boost::asio::associated_executor_t<void (*)()>>;
  using Work = std::conditional_t<kHasExecutor, boost::asio::executor_work_guard<Executor>, Executor>;
  using Associated = boost::asio::associated_allocator_t<Handler>;
  static constexpr bool kHasAllocator = !std::is_same_v<Associated, std::allocator<void>>;
  using Proto = std::conditional_t<kHasAllocator, Associated, boost::asio::recycling_allocator<void>>;
  using Allocator = typename std::allocator_traits<Proto>::template rebind_alloc<HandlerOperation>;
  using Traits = std::allocator_traits<Allocator>;

  HandlerOperation(SomeAction&& action, Handler&& handler)
      : action_(std::move(action)),
        work_(boost::asio::get_associated_executor(handler)),
        handler_(std::move(handler)) {}

  static Allocator allocator_of(const Handler& handler) {
    if constexpr (kHasAllocator) {
      return Allocator(boost::asio::get_associated_allocator(handler));
    } else {
      return Allocator();
    }
  }

  // The handler may own the operation's memory, so the handler must outlive the deallocation.
  Handler take_handler_and_free() noexcept {
    Allocator allocator = allocator_of(handler_);
    Handler handler = std::move(handler_);
    this->~HandlerOperation();
    Traits::deallocate(allocator, this, 1);
    return handler;
  }

  SomeAction action_;
  Work work_;
  Handler handler_;
};

// What a stream and an acceptor have in common.
class IoObject {
 public:
  using executor_type = boost::asio::any_io_executor;
  using Deadline = std::chrono::steady_clock::time_point;

  bool is_open() const noexcept;
  // Pending operations end with operation_aborted.
  void cancel() noexcept;                                  // NOLINT(bugprone-exception-escape)
  void cancel(boost::system::error_code& error) noexcept;  // NOLINT(bugprone-exception-escape)
  // Cancels pending operations as cancel() does, and closes the object. A stream still delivers what was written.
  void close() noexcept;                                  // NOLINT(bugprone-exception-escape)
  void close(boost::system::error_code& error) noexcept;  // NOLINT(bugprone-exception-escape)

 protected:
  IoObject(executor_type executor, const Transport& transport)
      : executor_(std::move(executor)), transport_(transport) {}
  IoObject(IoObject&& other) noexcept : IoObject(other.executor_, std::move(other)) {}
  IoObject(executor_type executor, IoObject&& other) noexcept;
  IoObject& operator=(IoObject&& other) noexcept;
  ~IoObject() { close(); }  // NOLINT(bugprone-exception-escape)

  // `Executor` must be the type with which the object was made.
  template <class Executor>
  Executor executor_as() const noexcept {
    if constexpr (std::is_base_of_v<executor_type, Executor>) {
      return executor_;
    } else {
      return *executor_.target<Executor>();
    }
  }
  void set_deadline(Deadline deadline) noexcept { deadline_ = deadline; }
  const Transport& transport() const { return transport_; }
  // Returns the stream's Pipe or the acceptor's AcceptQueue, or null if refusal() has an error.
  Monitor* monitor() const;
  // Says whether the object is closed, or was opened by the parent of this process.
  boost::system::error_code refusal() const;
  void open(std::shared_ptr<Monitor> monitor);

  // Blocks until the action has ended. If `error` is null, a failure is thrown as boost::system::system_error.
  void perform(Action& action, boost::system::error_code* error);

  template <class Signature, class SomeAction, class Token>
  auto launch(SomeAction&& action, Token&& token) {
    return boost::asio::async_initiate<Token, Signature>(Initiation{this}, token, std::forward<SomeAction>(action));
  }

 private:
  struct Initiation {
    // Tokens such as cancel_after make their timers with this executor.
    using executor_type = IoObject::executor_type;
    executor_type get_executor() const noexcept { return object->executor_; }

    template <class Handler, class SomeAction>
    void operator()(Handler handler, SomeAction action) const {
      action.begin(*object);
      const auto slot = boost::asio::get_associated_cancellation_slot(handler);
      object->start(HandlerOperation<SomeAction, Handler>::make(std::move(action), std::move(handler)), slot);
    }

    IoObject* object;
  };

  // The handler that an operation installs in its cancellation slot. An operation consumes no data until it ends, so
  // every type of cancellation is honoured.
  struct CancellationHandler {
    explicit CancellationHandler(std::weak_ptr<PendingOperations> of) : pending(std::move(of)) {}
    void operator()(boost::asio::cancellation_type type) const;

    std::weak_ptr<PendingOperations> pending;
  };

  template <class Slot>
  void start(AsyncOperation& operation, Slot slot) {
    if (slot.is_connected()) operation.cancellation_key = &slot.template emplace<CancellationHandler>(pending_);
    start(operation);
  }
  void start(AsyncOperation& operation);

  executor_type executor_;
  Transport transport_;
  std::shared_ptr<PendingOperations> pending_;  // null after close()
  Deadline deadline_ = Deadline::max();
};

}  // namespace cqpoll::detail
