#pragma once

#include <condition_variable>
#include <deque>
#include <random>

#include "cqpoll/protobuf.h"

namespace cqpoll::detail {

// A channel's calls and its connection. Any thread. No user's code runs under its lock.
class Caller : public std::enable_shared_from_this<Caller> {
 public:
  // Who is told of a call's end.
  struct Client {
    google::protobuf::RpcController* controller = nullptr;
    google::protobuf::Message* response = nullptr;
    google::protobuf::Closure* done = nullptr;

    rpc::Controller* own_controller() const;
  };

  Caller(const Transport& transport, std::string address, rpc::ChannelOptions options);

  // Throws Error.
  void connect();
  void call(const std::string& method, const google::protobuf::Message& request, const Client& client);
  void cancel(std::uint64_t id);
  void close();
  ConnectionInfo info() const;
  static void fail(const Client& client, const Error& error, bool may_have_run);

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;
  enum class Phase : std::uint8_t { idle, backing_off, connecting, open, closed };

  struct Call {
    // The number of the slot, and above it that of its use, so that a late reply finds no call.
    std::uint64_t id = 0;
    bool is_live = false;
    bool was_sent = false;
    Client client;
    Message request;  // until it is sent
    Clock::time_point deadline;
  };
  struct Ended {
    Client client;
    bool was_sent = false;
  };

  std::chrono::milliseconds timeout_of(const Client& client) const;

  // With the lock.
  Call& add_call();
  bool bind_controller(const Call& call);
  Call* find(std::uint64_t id);
  Ended remove(Call& call);
  Ended withdraw(Call& call);
  std::error_code send(Call& call);
  void watch_deadline(Clock::time_point deadline);

  // These let go of the lock.
  void send_waiting(Lock lock);
  template <class Condition>
  void fail_calls(Lock lock, const Error& error, Condition condition);

  void connect_after_backoff();
  void on_open(const Connection& connection);
  void on_message(const Connection& connection, const Message& message);
  void on_close(const Error& error, std::uint64_t attempt);
  void on_deadline(Clock::time_point watched);

  const Transport transport_;
  const std::string address_;
  const rpc::ChannelOptions options_;

  mutable std::mutex mutex_;
  std::condition_variable has_failed_calls_;
  int pollers_failing_ = 0;  // they are telling calls that are no longer in a slot
  Phase phase_ = Phase::connecting;
  std::uint64_t attempts_ = 0;
  Connection connection_;
  std::deque<Call> slots_;
  std::vector<std::uint32_t> free_slots_;
  std::deque<std::uint64_t> unsent_;
  std::chrono::milliseconds backoff_;
  Clock::time_point next_attempt_;
  Clock::time_point watched_deadline_ = Clock::time_point::max();
  std::minstd_rand random_{std::random_device()()};
};

}  // namespace cqpoll::detail
