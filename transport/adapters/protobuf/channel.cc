#include <google/protobuf/descriptor.h>

#include "transport/adapters/protobuf/caller.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::rpc {

namespace {

class Latch final : public google::protobuf::Closure, detail::Monitor {
 public:
  void Run() override { close(lock()); }
  void await() {
    Lock held = lock();
    wait(held, [this] { return is_done_; });
  }

 private:
  void close(Lock held) override {
    is_done_ = true;
    announce_change(std::move(held));
  }

  bool is_done_ = false;
};

}  // namespace

Channel::Channel(const Transport& transport, std::string address, const ChannelOptions& options)
    : caller_(std::make_shared<detail::Caller>(transport, std::move(address), options)) {
  caller_->connect();
}

// NOLINTNEXTLINE(bugprone-exception-escape): seal() refuses only a name or a body, and a cancellation has neither
Channel::~Channel() { caller_->close(); }

void Channel::CallMethod(const google::protobuf::MethodDescriptor* method, google::protobuf::RpcController* controller,
                         const google::protobuf::Message* request, google::protobuf::Message* response,
                         google::protobuf::Closure* done) {
  if (done != nullptr) return caller_->call(method->full_name(), *request, {controller, response, done});
  Latch latch;
  if (PollerHandle::is_any_current()) {
    return detail::Caller::fail(
        {controller, response, &latch},
        Error(Errc::would_deadlock, "a poller's callback cannot wait for a call; give it a `done`"), false);
  }
  caller_->call(method->full_name(), *request, {controller, response, &latch});
  latch.await();
}

ConnectionInfo Channel::info() const { return caller_->info(); }

}  // namespace cqpoll::rpc
