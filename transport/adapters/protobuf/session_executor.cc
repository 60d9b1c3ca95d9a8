// How a session's calls wait in the executor, and wait for their client to read earlier replies.
#include <new>
#include <utility>

#include "transport/adapters/protobuf/session.h"

namespace cqpoll::detail {

// A call that waits in the executor's queue. The executor may destroy a task without running it, so the destructor
// refuses a call whose handler has not run.
class Session::QueuedCall {
 public:
  explicit QueuedCall(Call& call) : session_(call.session->shared_from_this()), call_(&call) {}
  QueuedCall(const QueuedCall&) = delete;
  ~QueuedCall() {
    const bool is_stopping = session_->dispatcher_->is_closed();
    withdraw(is_stopping ? kStopping : Failure{Status::dropped, "the server's executor has dropped the call"});
  }

  void run() {
    if (call_ == nullptr || session_->dispatcher_->is_inherited()) return;
    const Dispatcher::Entry entry(session_->dispatcher_);
    if (!entry) {
      withdraw(kStopping);
    } else if (call_->controller.IsCanceled()) {
      withdraw({Status::expired, "the call expired before its turn came"});
    } else if (Call& call = *std::exchange(call_, nullptr); !session_->defer_if_full(call)) {
      run_handler(call);
    }
  }

  // Does nothing if the call has been passed on.
  void withdraw(const Failure& refusal) noexcept {
    if (call_ == nullptr) return;
    session_->resume_deferred();
    refuse(*std::exchange(call_, nullptr), refusal);
  }

 private:
  const std::shared_ptr<Session> session_;
  Call* call_;  // null once the call has been passed on
};

// It has a name so that shed() can find it inside a std::function.
struct Session::ExecutorTask {
  void operator()() const { queued->run(); }

  std::shared_ptr<QueuedCall> queued;
};

void Session::shed(const std::function<void()>& task) {
  const auto* own = task.target<ExecutorTask>();
  if (own == nullptr)
    throw Error(Errc::invalid_option, "shed() takes only a task that a server has given to its executor");
  own->queued->withdraw({Status::overloaded, "the server's executor has shed the call"});
}

void Session::execute(Call& call) {
  ExecutorTask task;
  try {
    task.queued = std::make_shared<QueuedCall>(call);
  } catch (const std::bad_alloc&) {
    resume_deferred();
    refuse(call, kOutOfMemory);
    return;
  }
  dispatcher_->executor(std::move(task));
}

// Returns true if the call has to wait. Otherwise the next call that waits may follow this one to the executor.
bool Session::defer_if_full(Call& call) {
  std::unique_lock lock(mutex_);
  if (has_too_many_replies()) {
    deferred_.push_back(call);
    return true;
  }
  const bool has_deferred = !deferred_.empty();
  lock.unlock();
  if (has_deferred) resume_deferred();
  return false;
}

// The executor may be called only on the poller.
void Session::resume_deferred() noexcept {
  if (dispatcher_->is_inherited()) return;
  const std::lock_guard lock(mutex_);
  if (deferred_.empty()) return;
  try {
    replies_.connection().poller().post([self = shared_from_this()] { self->execute_next_deferred(); });
  } catch (const std::bad_alloc&) {
    replies_.connection().abort();
  }
}

// The calls go back to the executor one by one, each when the previous one has begun. If they all went at once, most of
// them would only be deferred again.
void Session::execute_next_deferred() {
  std::unique_lock lock(mutex_);
  if (deferred_.empty() || has_too_many_replies() || dispatcher_->is_closed()) return;
  Call& call = deferred_.front();
  deferred_.pop_front();
  lock.unlock();
  execute(call);
}

}  // namespace cqpoll::detail

void cqpoll::rpc::shed(const std::function<void()>& task) { detail::Session::shed(task); }
