#include "transport/adapters/grpc/connector.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "transport/adapters/grpc/addresses.h"
#include "transport/adapters/grpc/endpoint.h"

namespace cqpoll::detail {
namespace {

// Runs `then` on the pool once the stream has opened or ended, or the deadline has passed. The timer owns the watch,
// and the stream's lock guards it.
template <class Stream>
class OpeningWatch final : public Monitor::Observer, public std::enable_shared_from_this<OpeningWatch<Stream>> {
 public:
  OpeningWatch(std::shared_ptr<EventEngine> pool, std::shared_ptr<Stream> stream, absl::AnyInvocable<void()> then)
      : pool_(std::move(pool)), stream_(std::move(stream)), then_(std::move(then)) {}

  void start(Monitor::Deadline deadline) {
    Monitor::Lock held = stream_->lock();
    timer_ = pool_->RunAfter(deadline - Monitor::Deadline::clock::now(),
                             [self = this->shared_from_this()] { self->finish(self->stream_->lock()); });
    stream_->observe(this);
    on_change(std::move(held));
  }

 private:
  void on_change(Monitor::Lock lock) override {
    if (stream_->has_opened() || stream_->has_ended()) finish(std::move(lock));
  }

  void finish(Monitor::Lock lock) {
    if (!then_) return;
    const auto self = this->shared_from_this();
    stream_->observe(nullptr);
    absl::AnyInvocable<void()> then = std::exchange(then_, nullptr);
    lock.unlock();
    pool_->Cancel(timer_);
    pool_->Run(std::move(then));
  }

  const std::shared_ptr<EventEngine> pool_;
  const std::shared_ptr<Stream> stream_;
  absl::AnyInvocable<void()> then_;
  EventEngine::TaskHandle timer_ = EventEngine::TaskHandle::kInvalid;
};

// A plain server answers our hello with its HTTP/2 settings, and a TLS server hangs up. Any other failure, such as a
// refusal or silence, would only be repeated with a plain socket.
bool suggests_plain_server(const Error& failure) {
  return failure.code() == Errc::protocol_error || failure.code() == Errc::peer_lost;
}

// One step runs at a time, and the step that is waiting owns the connector.
class GrpcConnector : public std::enable_shared_from_this<GrpcConnector> {
 public:
  GrpcConnector(std::shared_ptr<GrpcContext> context, const ResolvedAddress& address, std::string target,
                EventEngine::Duration timeout, EventEngine::OnConnectCallback on_connect)
      : context_(std::move(context)),
        address_(address),
        target_(std::move(target)),
        deadline_(Monitor::Deadline::clock::now() + std::min<EventEngine::Duration>(timeout, std::chrono::days(1))),
        on_connect_(std::move(on_connect)) {}

  void start() {
    const ConnectOptions options{.data = std::string(kGrpcHelloData)};
    await_opening(Pipe::connect(context_->transport, host_and_port_of(address_), options), &GrpcConnector::on_pipe);
  }

 private:
  template <class Stream>
  void await_opening(const std::shared_ptr<Stream>& stream,
                     void (GrpcConnector::*step)(const std::shared_ptr<Stream>&)) {
    auto then = [self = shared_from_this(), stream, step] { (self.get()->*step)(stream); };
    std::make_shared<OpeningWatch<Stream>>(context_->native, stream, std::move(then))->start(deadline_);
  }

  void on_pipe(const std::shared_ptr<Pipe>& pipe) {
    Monitor::Lock held = pipe->lock();
    if (pipe->has_opened() && pipe->info().peer_data == kGrpcHelloData) {
      held.unlock();
      on_connect_(make_endpoint(context_, pipe, target_));
      return;
    }
    const bool has_opened = pipe->has_opened();
    const Error failure = pipe->failure();
    pipe->close(std::move(held));
    if (has_opened) {
      on_connect_(unavailable(host_and_port_of(address_) + " is a cqpoll program, but not a gRPC server"));
    } else if (!failure) {
      on_connect_(timed_out());
    } else if (!suggests_plain_server(failure)) {
      on_connect_(unavailable(failure.what()));
    } else if (!context_->plain_sockets) {
      on_connect_(unavailable(failure.what() + std::string("; to reach a plain gRPC server, set "
                                                           "GrpcOptions::allow_plain")));
    } else {
      why_plain_ = failure.what();
      await_opening(PlainSocket::connect(context_->plain_sockets->watcher(), address_), &GrpcConnector::on_socket);
    }
  }

  void on_socket(const std::shared_ptr<PlainSocket>& socket) {
    Monitor::Lock held = socket->lock();
    if (socket->has_opened()) {
      held.unlock();
      on_connect_(make_endpoint(context_, socket, target_, why_plain_));
      return;
    }
    const absl::Status failure = socket->has_ended() ? socket->failure() : timed_out();
    socket->close(std::move(held));
    on_connect_(failure);
  }

  absl::Status timed_out() const {
    return absl::DeadlineExceededError("cqpoll: connection to " + host_and_port_of(address_) + " timed out");
  }

  const std::shared_ptr<GrpcContext> context_;
  const ResolvedAddress address_;
  const std::string target_;
  const Monitor::Deadline deadline_;
  EventEngine::OnConnectCallback on_connect_;
  std::string why_plain_;
};

}  // namespace

// The attempt starts on the pool, because Pipe::connect() waits for the poller if the connection fails at once, and the
// poller may want a lock that our caller holds.
void connect_for_grpc(const std::shared_ptr<GrpcContext>& context, const ResolvedAddress& address, std::string target,
                      EventEngine::Duration timeout, EventEngine::OnConnectCallback on_connect) {
  auto connector = std::make_shared<GrpcConnector>(context, address, std::move(target), timeout, std::move(on_connect));
  context->native->Run([connector = std::move(connector)] { connector->start(); });
}

}  // namespace cqpoll::detail
