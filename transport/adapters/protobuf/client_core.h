#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <random>
#include <string>

#include "cqpoll/process.h"
#include "cqpoll/protobuf.h"
#include "cqpoll/timer.h"
#include "transport/adapters/protobuf/call_table.h"

namespace cqpoll::detail {

// The state of an rpc::Channel: its calls (client_core.cc) and its connection (client_core_connection.cc). The channel
// and the connection's handlers share ownership. Any thread may call. No application code runs under the lock, so a
// `done` may start another call or destroy the channel.
class ClientCore : public std::enable_shared_from_this<ClientCore> {
 public:
  // Throws Error for a bad option.
  ClientCore(const Transport& transport, std::string address, rpc::ChannelOptions options);

  // Starts an attempt to connect. If the attempt cannot start, this fails the waiting calls and throws Error.
  void connect();
  // The completion's `done` runs exactly once, possibly inside this call.
  void start_call(std::string_view method, const google::protobuf::Message& request, const CallCompletion& completion);
  // Does nothing if the call has ended.
  void cancel(std::uint64_t id);
  // Cancels all calls and drops the connection for good.
  void close() noexcept;
  ConnectionInfo info() const;
  // Stores the error in the call's controller and runs `done`. Call this without the lock.
  static void fail(const CallCompletion& completion, const Error& error, bool may_have_run) noexcept;

 private:
  using Call = CallTable::Call;
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  enum class State : std::uint8_t {
    idle,         // there is no connection, and the next call will start an attempt
    backing_off,  // calls are waiting, and a timer will start the next attempt
    connecting,
    open,
    closed,  // the channel has been destroyed
  };

  std::chrono::milliseconds timeout_of(const CallCompletion& completion) const;

  // These need the lock.
  bool bind_controller(const Call& call);
  void withdraw(Call& call, CallTable::List& failing) noexcept;
  std::error_code send(Call& call) noexcept;
  void arm_deadline_timer(Clock::time_point deadline);

  // These release the lock that they are given, and then run the `done` of each call that failed.
  void send_waiting(Lock lock);
  void fail_withdrawn(Lock lock, CallTable::List& failing, const Error& error) noexcept;
  template <class Predicate>
  void fail_calls(Lock lock, const Error& error, Predicate should_fail) noexcept {
    CallTable::List failing;
    for (Call& call : calls_) {
      if (call.is_live && should_fail(call)) withdraw(call, failing);
    }
    fail_withdrawn(std::move(lock), failing, error);
  }

  // These take the lock themselves.
  void connect_after_backoff() noexcept;
  void on_open(const Connection& connection);
  void on_message(const Connection& connection, const Message& message);
  void on_close(const Error& error, std::uint64_t attempt) noexcept;
  void on_deadline(Clock::time_point deadline);

  const Transport transport_;
  const std::string address_;
  const rpc::ChannelOptions options_;
  const ForkGeneration generation_;
  // These are made ahead, so that calls can fail when there is no memory.
  const Error cancelled_{Errc::cancelled, "the call was cancelled"};
  const Error timed_out_{Errc::timed_out, address_ + " did not reply by the call's deadline"};
  const Error closed_{Errc::closed, address_ + " closed the connection before it replied"};
  const Error too_large_{Errc::message_too_large, "the request is above either side's max_message_size"};
  const Error scope_closed_{Errc::stopped, "the channel's scope has closed"};
  const Error out_of_memory_{std::make_error_code(std::errc::not_enough_memory), "the process is out of memory"};

  mutable std::mutex mutex_;  // guards the remaining members
  // The number of pollers in fail_withdrawn() that are running the `done` of calls that have left the table. close()
  // waits for them, so that no `done` is running once the channel has been destroyed.
  int pollers_failing_calls_ = 0;
  std::condition_variable has_failed_calls_;
  State state_ = State::connecting;
  std::uint64_t attempts_ = 0;  // also the number of the latest attempt, by which late events are recognised
  Connection connection_;
  CallTable calls_;
  CallTable::List unsent_;  // the calls that wait for a connection or for room in its send queue
  std::chrono::milliseconds backoff_;
  Clock::time_point next_attempt_;
  Clock::time_point armed_deadline_ = Clock::time_point::max();
  // The timers' handlers hold only weak pointers, so destroying this object cancels both timers.
  TimerHandle backoff_timer_;
  TimerHandle deadline_timer_;  // expires at `armed_deadline_`
  std::minstd_rand random_{std::random_device()()};
};

}  // namespace cqpoll::detail
