#include "transport/adapters/grpc/listener.h"

#include <grpc/impl/channel_arg_names.h>

#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/adapters/grpc/addresses.h"
#include "transport/adapters/grpc/endpoint.h"
#include "transport/adapters/stream/inherited.h"

namespace cqpoll::detail {
namespace {

// Hands new connections to gRPC's server. Everything that may yet accept a connection shares the acceptor, so its
// destructor is the moment to tell the server that no more will come. Any thread may call.
class GrpcAcceptor : public std::enable_shared_from_this<GrpcAcceptor> {
 public:
  GrpcAcceptor(std::shared_ptr<GrpcContext> shared, EventEngine::Listener::AcceptCallback on_accept,
               std::unique_ptr<MemoryAllocatorFactory> allocators)
      : context(std::move(shared)), on_accept_(std::move(on_accept)), allocators_(std::move(allocators)) {}
  ~GrpcAcceptor() {
    if (!on_shutdown_) return;
    context->native->Run([done = std::move(on_shutdown_), on_accept = std::move(on_accept_),
                          allocators = std::move(allocators_)]() mutable { done(absl::OkStatus()); });
  }

  void report_shutdown_to(StatusCallback on_shutdown) { on_shutdown_ = std::move(on_shutdown); }
  MemoryAllocator make_allocator(absl::string_view name) { return allocators_->CreateMemoryAllocator(name); }
  void accept_now(std::unique_ptr<EventEngine::Endpoint> endpoint, MemoryAllocator allocator) {
    on_accept_(std::move(endpoint), std::move(allocator));
  }

  // A cqpoll listener accepts from the moment that it is bound, so early connections wait here for start().
  void accept_on_pool(std::unique_ptr<EventEngine::Endpoint> endpoint) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(endpoint));
    if (has_started_) hand_over_waiting();
  }
  void start() {
    const std::lock_guard lock(mutex_);
    has_started_ = true;
    hand_over_waiting();
  }

  const std::shared_ptr<GrpcContext> context;

 private:
  void hand_over_waiting() {
    for (std::unique_ptr<EventEngine::Endpoint>& each : std::exchange(waiting_, {})) {
      context->native->Run([self = shared_from_this(), endpoint = std::move(each)]() mutable {
        MemoryAllocator allocator = self->make_allocator(uri_of(endpoint->GetPeerAddress()));
        self->accept_now(std::move(endpoint), std::move(allocator));
      });
    }
  }

  EventEngine::Listener::AcceptCallback on_accept_;
  StatusCallback on_shutdown_;
  std::unique_ptr<MemoryAllocatorFactory> allocators_;

  std::mutex mutex_;  // guards the members below
  std::vector<std::unique_ptr<EventEngine::Endpoint>> waiting_;
  bool has_started_ = false;
};

// Lends the server's one allocator factory to gRPC's own listener.
class SharedAllocators final : public MemoryAllocatorFactory {
 public:
  explicit SharedAllocators(std::shared_ptr<GrpcAcceptor> acceptor) : acceptor_(std::move(acceptor)) {}
  MemoryAllocator CreateMemoryAllocator(absl::string_view name) override { return acceptor_->make_allocator(name); }

 private:
  const std::shared_ptr<GrpcAcceptor> acceptor_;
};

Handlers accept_cqpoll_client(const std::shared_ptr<GrpcAcceptor>& acceptor, const Connection& connection) {
  if (!acceptor || !is_ip(parse_address(connection.peer_address()))) {
    connection.abort();
    return {};
  }
  const auto pipe = make_uninherited<Pipe>();
  Handlers handlers = pipe->handlers();
  pipe->on_open(connection);
  acceptor->accept_on_pool(make_endpoint(acceptor->context, pipe, {}));
  return handlers;
}

void accept_plain_client(const std::shared_ptr<GrpcAcceptor>& acceptor, const std::shared_ptr<PlainSocket>& socket) {
  Monitor::Lock held = socket->lock();
  if (!acceptor || !socket->has_opened()) return;
  held.unlock();
  acceptor->accept_on_pool(make_endpoint(acceptor->context, socket, {}, "the client does not speak cqpoll"));
}

// gRPC makes one call at a time.
class GrpcListener final : public EventEngine::Listener {
 public:
  GrpcListener(std::shared_ptr<GrpcAcceptor> acceptor, std::unique_ptr<EventEngine::Listener> native, bool reuse_port)
      : acceptor_(std::move(acceptor)), native_(std::move(native)), reuse_port_(reuse_port) {}

  // Closing a cqpoll listener waits for the pollers, which may be waiting for a lock that the caller holds. So the pool
  // closes the listeners, and the ports are free by the time that the server hears of the shutdown.
  ~GrpcListener() override {
    acceptor_->context->native->Run([acceptor = acceptor_, listeners = std::move(listeners_)] {
      for (const cqpoll::Listener& listener : listeners) listener.close();
    });
  }

  absl::StatusOr<int> Bind(const ResolvedAddress& address) override {
    if (!is_ip(address)) return native_->Bind(address);
    try {
      return is_wildcard(address) ? listen_everywhere(port_of(address)) : listen(host_and_port_of(address));
    } catch (const Error& error) {
      return unavailable(error.what());
    }
  }

  absl::Status Start() override {
    acceptor_->start();
    return native_->Start();
  }

 private:
  // Returns the port, or throws Error. The hooks may outlive the listener, so they must not own the acceptor.
  int listen(const std::string& address) {
    const GrpcContext& context = *acceptor_->context;
    const std::weak_ptr<GrpcAcceptor> acceptor = acceptor_;
    ListenOptions options{.data = std::string(kGrpcHelloData), .reuse_port = reuse_port_};
    options.screen = [](const std::string& /*peer*/, std::string_view data) -> std::optional<std::string> {
      if (data == kGrpcHelloData) return std::nullopt;
      return "this port serves gRPC; connect with a cqpoll::GrpcEngine";
    };
    if (context.plain_sockets) {
      options.on_foreign = [acceptor, watcher = context.plain_sockets->watcher()](OpenSocket socket) {
        accept_plain_client(acceptor.lock(), PlainSocket::adopt(watcher, std::move(socket)));
      };
    }
    const auto on_accept = [acceptor](Connection& client) { return accept_cqpoll_client(acceptor.lock(), client); };
    listeners_.push_back(context.transport.listen(address, on_accept, std::move(options)));
    return port_of(parse_address(listeners_.back().address()));
  }

  // One of the two binds is enough: the IPv6 socket usually takes IPv4 clients too, and a host may lack IPv6. But if
  // the IPv6 port is taken, we give up, because some of our clients would reach the other server.
  int listen_everywhere(int port) {
    const std::size_t bound_before = listeners_.size();
    for (const std::string host : {"[::]:", "0.0.0.0:"}) {
      try {
        port = listen(host + std::to_string(port));
      } catch (const Error& error) {
        const bool is_final = host != "[::]:" || error.code() == std::errc::address_in_use;
        if (is_final && listeners_.size() == bound_before) throw;
      }
    }
    return port;
  }

  const std::shared_ptr<GrpcAcceptor> acceptor_;
  const std::unique_ptr<EventEngine::Listener> native_;
  const bool reuse_port_;
  std::vector<cqpoll::Listener> listeners_;
};

}  // namespace

// gRPC's own listener is made even if no address will need it, because `config` is gone by the time of Bind().
absl::StatusOr<std::unique_ptr<EventEngine::Listener>> make_grpc_listener(
    std::shared_ptr<GrpcContext> context, EventEngine::Listener::AcceptCallback on_accept, StatusCallback on_shutdown,
    const EndpointConfig& config, std::unique_ptr<MemoryAllocatorFactory> allocators) {
  const auto acceptor = std::make_shared<GrpcAcceptor>(std::move(context), std::move(on_accept), std::move(allocators));
  auto native = acceptor->context->native->CreateListener(
      [acceptor](std::unique_ptr<EventEngine::Endpoint> endpoint, MemoryAllocator allocator) {
        acceptor->accept_now(std::move(endpoint), std::move(allocator));
      },
      [](const absl::Status& /*outcome*/) {}, config, std::make_unique<SharedAllocators>(acceptor));
  if (!native.ok()) return native.status();
  acceptor->report_shutdown_to(std::move(on_shutdown));
  const bool reuse_port = config.GetInt(GRPC_ARG_ALLOW_REUSEPORT).value_or(1) != 0;
  return std::make_unique<GrpcListener>(acceptor, std::move(*native), reuse_port);
}

}  // namespace cqpoll::detail
