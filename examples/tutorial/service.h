#pragma once

// A request-reply service that computes its replies on worker threads. docs/tutorial.md explains it step by step.
#include <cqpoll/transport.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "worker_pool.h"

namespace tutorial {

// Turns a request into its reply. It runs on several worker threads at once. It may block, but must not throw.
using Compute = std::function<std::string(const std::string& request)>;

struct ServiceOptions {
  std::size_t workers = 2;
  std::size_t max_pending = 64;  // a client is paused when this many of its requests are unanswered
};

class Session;

// Answers each connection's requests in order. Use a Service from one thread, and never from a cqpoll handler.
class Service {
 public:
  Service(const cqpoll::Transport& transport, std::string_view address, Compute compute,
          const ServiceOptions& options = {});
  // Aborts the connections that are still open. Call stop() first for a clean shutdown.
  ~Service();

  std::string address() const { return listener_.address(); }

  // Stops accepting connections and requests. Each connection closes once its accepted requests are answered.
  void begin_stop();
  // Calls begin_stop() and waits until every connection has closed. After `grace`, it aborts the remaining connections
  // and returns false.
  bool stop(std::chrono::milliseconds grace);

 private:
  cqpoll::Handlers on_accept(cqpoll::Connection& connection);
  void on_close(const std::shared_ptr<Session>& session);

  const Compute compute_;
  const ServiceOptions options_;
  WorkerPool workers_;

  std::mutex mutex_;  // guards sessions_
  std::condition_variable session_closed_;
  std::set<std::shared_ptr<Session>> sessions_;

  cqpoll::Listener listener_;  // last, because on_accept() may run as soon as the listener exists
};

}  // namespace tutorial
