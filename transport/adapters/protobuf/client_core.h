#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "cqpoll/process.h"
#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/call_table.h"
#include "transport/adapters/protobuf/method_numbers.h"
#include "transport/adapters/protobuf/replica.h"

namespace cqpoll::detail {

// The state of an rpc::Channel: its calls and its replicas. The channel and the connections' handlers share ownership.
// Any thread may call. No `done` runs under the lock, so a `done` may start another call or destroy the channel.
class ClientCore : public std::enable_shared_from_this<ClientCore> {
 public:
  enum class Reconnect : std::uint8_t { for_a_call, in_background };

  // Throws Error for a bad option.
  ClientCore(const Transport& transport, const std::vector<std::string>& addresses, rpc::ChannelOptions options,
             Reconnect reconnect);

  // Starts the first attempt to connect to each replica. If one cannot start, this closes the channel and throws.
  void start();
  // The completion's `done` runs exactly once, possibly inside this call.
  void start_call(const google::protobuf::MethodDescriptor& method, const google::protobuf::Message& request,
                  const CallCompletion& completion);
  // Does nothing if the call has ended.
  void cancel(std::uint64_t id);
  // Cancels all calls and drops the connections for good.
  void close() noexcept;
  ConnectionInfo info() const;
  std::vector<std::string> healthy_replicas() const;
  // Stores the error in the call's controller and runs `done`. Call this without the lock.
  static void fail(const CallCompletion& completion, const Error& error, bool may_have_run,
                   std::int32_t application_code = 0) noexcept;

 private:
  using Call = CallTable::Call;
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  // client_core.cc: how calls start and end. The first three need the lock.
  bool bind_controller(const Call& call);
  void withdraw(Call& call, CallTable::List& failing) noexcept;
  void arm_deadline_timer(Clock::time_point deadline);
  std::chrono::milliseconds timeout_of(const CallCompletion& completion) const;
  void on_deadline(Clock::time_point deadline);
  void on_message(Replica& replica, const Connection& connection, Message&& message);
  void complete(const CallCompletion& completion, Header& header, Message&& message) const;
  // These two release the lock that they are given, and then run the `done` of each call that failed. A call that has a
  // `refusal` of its own fails with that, if `error` is null.
  void fail_withdrawn(Lock lock, CallTable::List& failing, const Error* error) noexcept;
  template <class Predicate>
  void fail_calls(Lock lock, const Error& error, Predicate should_fail) noexcept {
    CallTable::List failing;
    for (Call& call : calls_) {
      if (call.is_live && should_fail(call)) withdraw(call, failing);
    }
    fail_withdrawn(std::move(lock), failing, &error);
  }

  // client_core_routing.cc: which replica gets a call. All need the lock, and the last releases it.
  const Error* route(Call& call, std::chrono::milliseconds time_left) noexcept;
  Replica* choose_replica(const Call& call, ReplicaSet full);
  const Error* why_not_waiting(const Call& call) const;
  std::error_code send(Call& call, Replica& replica, std::chrono::milliseconds time_left) noexcept;
  Message prepare_for_method(const Call& call, Replica& replica);
  static void take_off_replica(Call& call) noexcept;
  static void begin_draining(Replica& replica) noexcept;
  bool queue_for_retry(Call& call, const Replica& replica, const Header& refusal) noexcept;
  void send_waiting(Lock lock) noexcept;

  // client_core_connection.cc: how replicas are connected. These take the lock themselves.
  void connect(Replica& replica);
  void connect_after_backoff(Replica& replica) noexcept;
  void on_open(Replica& replica, const Connection& connection);
  void on_writable(Replica& replica);
  void on_close(Replica& replica, const Error& error, std::uint64_t attempt) noexcept;

  // client_core_health.cc: how a silent replica is found. All but the last need the lock.
  static void note_heard(Replica& replica) noexcept;
  void note_request(Replica& replica) noexcept;
  void send_probe(Replica& replica) noexcept;
  void schedule_check(Replica& replica) noexcept;
  void check(Replica& replica, std::uint64_t attempt) noexcept;

  const Transport transport_;
  const rpc::ChannelOptions options_;
  const Reconnect reconnect_;
  const Codec& request_codec_;
  const bool checks_health_;  // on cqpoll's wire, the transport alone is quick enough for a single server
  const ForkGeneration generation_;
  const std::vector<std::unique_ptr<Replica>> replicas_;
  MethodNumbers method_numbers_;
  // These are made ahead, so that calls can fail when there is no memory.
  const Error cancelled_{Errc::cancelled, "the call was cancelled"};
  const Error timed_out_;
  const Error draining_;
  const Error too_large_{Errc::message_too_large, "the request is above either side's max_message_size"};
  const Error too_old_{Errc::protocol_error,
                       "the server's release of cqpoll takes no attachment and no metadata; upgrade the server"};
  const Error scope_closed_{Errc::stopped, "the channel's scope has closed"};
  const Error out_of_memory_{std::make_error_code(std::errc::not_enough_memory), "the process is out of memory"};

  mutable std::mutex mutex_;  // guards the remaining members, and the replicas
  // The number of pollers in fail_withdrawn() that are running the `done` of calls that have left the table. close()
  // waits for them, so that no `done` is running once the channel has been destroyed.
  int pollers_failing_calls_ = 0;
  std::condition_variable has_failed_calls_;
  bool is_closed_ = false;
  bool must_reconnect_ = false;  // a replica is idle, and it falls to the next call to plan its next attempt
  CallTable calls_;
  PerStream<CallTable::List> unsent_;  // the calls that wait for a connection or for room in its send queue
  std::size_t last_chosen_ = 0;        // among replicas that are equally busy, the next after this one is chosen
  Error unavailable_{Errc::unavailable, "no replica is up"};  // it names the latest failure
  Clock::time_point armed_deadline_ = Clock::time_point::max();
  TimerHandle deadline_timer_;  // expires at `armed_deadline_`, and holds only a weak pointer
  std::minstd_rand random_{std::random_device()()};
};

}  // namespace cqpoll::detail
