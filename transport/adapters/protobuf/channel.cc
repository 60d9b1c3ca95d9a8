#include <memory>
#include <utility>

#include "transport/adapters/protobuf/client_core.h"
#include "transport/adapters/stream/inherited.h"
#include "transport/adapters/stream/monitor.h"

namespace cqpoll::rpc {

namespace {

// The `done` of a blocking call. It is a Monitor so that the waiting thread spins briefly before it sleeps.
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
    notify_change(std::move(held));
  }

  bool is_done_ = false;
};

}  // namespace

Channel::Channel(const Transport& transport, std::string address, const ChannelOptions& options)
    : core_(detail::make_uninherited<detail::ClientCore>(transport, std::vector{std::move(address)}, options,
                                                         detail::ClientCore::Reconnect::for_a_call)) {
  core_->start();
}

Channel::Channel(const Transport& transport, const Replicas& replicas, const ChannelOptions& options)
    : core_(detail::make_uninherited<detail::ClientCore>(transport, replicas.addresses, options,
                                                         detail::ClientCore::Reconnect::in_background)) {
  core_->start();
}

Channel::~Channel() { core_->close(); }

void Channel::CallMethod(const google::protobuf::MethodDescriptor* method, google::protobuf::RpcController* controller,
                         const google::protobuf::Message* request, google::protobuf::Message* response,
                         google::protobuf::Closure* done) {
  if (done != nullptr) {
    core_->start_call(*method, *request, {controller, response, done});
    return;
  }
  Latch latch;
  if (PollerHandle::is_any_current()) {
    const Error error(Errc::would_deadlock, "a poller's callback cannot wait for a call; give it a `done`");
    detail::ClientCore::fail({controller, response, &latch}, error, false);
    return;
  }
  core_->start_call(*method, *request, {controller, response, &latch});
  latch.await();
}

ConnectionInfo Channel::info() const { return core_->info(); }

std::vector<std::string> Channel::healthy_replicas() const { return core_->healthy_replicas(); }

}  // namespace cqpoll::rpc
