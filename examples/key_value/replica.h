#pragma once

#include <cqpoll/prometheus.h>
#include <cqpoll/protobuf.h>
#include <prometheus/text_serializer.h>

#include <chrono>
#include <string>

#include "examples/key_value/store.h"
#include "examples/tutorial/worker_pool.h"

namespace example {

// One server of the store. It answers cqpoll's clients and brpc's on the same port.
class Replica {
 public:
  Replica(const cqpoll::Transport& transport, const std::string& address)
      : server_(transport, address, {&store_}, [this](std::function<void()> task) { submit(std::move(task)); },
                {.max_total_calls = 10'000, .max_total_bytes = std::size_t{2} << 30}) {}

  std::string address() const { return server_.address(); }

  void leave() {
    if (const cqpoll::Error unfinished = server_.drain(std::chrono::seconds(10))) throw cqpoll::Error(unfinished);
  }

  std::string metrics_page() const {
    // For prometheus::Exposer::RegisterCollectable(), which must not use it once the server has gone.
    const cqpoll::MethodCollector collector([this] { return server_.stats(); });
    return prometheus::TextSerializer().Serialize(collector.Collect());
  }

 private:
  using Clock = std::chrono::steady_clock;

  // A call that has had to wait this long is better served by another replica.
  void submit(std::function<void()> task) {
    workers_.submit([task = std::move(task), latest = Clock::now() + std::chrono::seconds(2)] {
      Clock::now() <= latest ? task() : cqpoll::rpc::shed(task);
    });
  }

  Store store_;
  tutorial::WorkerPool workers_{2};
  cqpoll::rpc::Server server_;  // last, so that it is destroyed before what its calls use
};

}  // namespace example
