#pragma once

#include <cqpoll/transport.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

namespace tutorial {

// A blocking client for the tutorial's program and tests. It keeps each reply until receive() takes it.
class Client {
 public:
  static constexpr std::chrono::seconds kTimeout{60};

  // A client that starts paused takes no reply until connection().resume() is called.
  enum class Start { reading, paused };

  Client(const cqpoll::Transport& transport, std::string_view address, Start start = Start::reading)
      : connection_(transport.connect(address, handlers(start))) {}

  const cqpoll::Connection& connection() const { return connection_; }

  // Throws if the request is refused, which includes would_block: receive replies before you fill the send queue.
  void send(std::string_view request) const {
    if (const std::error_code refusal = connection_.send(request)) throw std::system_error(refusal);
  }

  // Returns the next reply, or nothing after a graceful close. Throws if the connection failed, or after kTimeout.
  std::optional<std::string> receive() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kTimeout, [this] { return !replies_.empty() || outcome_.has_value(); })) {
      throw std::runtime_error("the server did not reply in time");
    }
    if (replies_.empty()) {
      if (outcome_.has_value() && *outcome_) throw cqpoll::Error(*outcome_);
      return std::nullopt;
    }
    std::string reply = std::move(replies_.front());
    replies_.pop_front();
    return reply;
  }

 private:
  cqpoll::Handlers handlers(Start start) {
    cqpoll::Handlers made;
    if (start == Start::paused) made.on_open = [](cqpoll::Connection& connection) { connection.pause(); };
    made.on_message = [this](cqpoll::Connection&, const cqpoll::Message& reply) {
      const std::lock_guard lock(mutex_);
      replies_.push_back(reply.to_string());
      changed_.notify_all();
    };
    made.on_close = [this](cqpoll::Connection&, const cqpoll::Error& error) {
      const std::lock_guard lock(mutex_);
      outcome_ = error;
      changed_.notify_all();
    };
    return made;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> replies_;
  std::optional<cqpoll::Error> outcome_;
  const cqpoll::Connection connection_;  // last, so that the handlers stop before the other members are destroyed
};

}  // namespace tutorial
