#include <grpc/impl/channel_arg_names.h>

#include <utility>

#include "cqpoll/grpc.h"
#include "transport/adapters/grpc/addresses.h"
#include "transport/adapters/grpc/connector.h"
#include "transport/adapters/grpc/context.h"
#include "transport/adapters/grpc/listener.h"
#include "transport/adapters/stream/inherited.h"

namespace cqpoll {
namespace detail {

// Takes over connecting and listening, and leaves the rest to gRPC's own engine. It offers none of that engine's
// extensions, because a server that finds the one for descriptors binds its sockets without asking the engine.
class GrpcEventEngine final : public EventEngine {
 public:
  GrpcEventEngine(std::unique_ptr<Runtime> own_runtime, const Transport& transport, const GrpcOptions& options)
      : context_(make_uninherited<GrpcContext>(find_native_engine(), std::move(own_runtime), transport, options)) {}

  std::vector<GrpcConnection> connections() const { return context_->connections.snapshot(); }

  absl::StatusOr<std::unique_ptr<Listener>> CreateListener(
      Listener::AcceptCallback on_accept, StatusCallback on_shutdown, const EndpointConfig& config,
      std::unique_ptr<MemoryAllocatorFactory> allocators) override {
    return make_grpc_listener(context_, std::move(on_accept), std::move(on_shutdown), config, std::move(allocators));
  }

  // No attempt can be cancelled, which the contract allows. Each ends by its timeout.
  ConnectionHandle Connect(OnConnectCallback on_connect, const ResolvedAddress& address, const EndpointConfig& config,
                           MemoryAllocator allocator, Duration timeout) override {
    // Only channels have a target. gRPC also connects through the engine to fetch tokens, with HTTP/1.
    const std::string target(config.GetString("grpc.server_uri").value_or(""));
    const bool is_proxy = config.GetString("grpc.http_connect_server").has_value();
    const auto& is_left = context_->options.leave_to_grpc;
    if (target.empty() || is_proxy || !is_ip(address) || (is_left && is_left(target))) {
      native().Connect(std::move(on_connect), address, config, std::move(allocator), timeout);
    } else {
      connect_for_grpc(context_, address, target, timeout, std::move(on_connect));
    }
    return ConnectionHandle::kInvalid;
  }
  bool CancelConnect(ConnectionHandle /*attempt*/) override { return false; }

  bool IsWorkerThread() override { return native().IsWorkerThread(); }
  absl::StatusOr<std::unique_ptr<DNSResolver>> GetDNSResolver(const DNSResolver::ResolverOptions& options) override {
    return native().GetDNSResolver(options);
  }
  void Run(Closure* closure) override { native().Run(closure); }
  void Run(absl::AnyInvocable<void()> closure) override { native().Run(std::move(closure)); }
  TaskHandle RunAfter(Duration delay, Closure* closure) override { return native().RunAfter(delay, closure); }
  TaskHandle RunAfter(Duration delay, absl::AnyInvocable<void()> closure) override {
    return native().RunAfter(delay, std::move(closure));
  }
  bool Cancel(TaskHandle task) override { return native().Cancel(task); }

 private:
  // The default engine may be another of ours.
  static std::shared_ptr<EventEngine> find_native_engine() {
    std::shared_ptr<EventEngine> engine = grpc_event_engine::experimental::GetDefaultEventEngine();
    const auto* ours = dynamic_cast<const GrpcEventEngine*>(engine.get());
    return ours != nullptr ? ours->context_->native : engine;
  }

  EventEngine& native() const { return *context_->native; }

  const std::shared_ptr<GrpcContext> context_;
};

}  // namespace detail

GrpcEngine::GrpcEngine() {
  auto runtime = std::make_unique<Runtime>();
  const Transport transport(*runtime);
  engine_ = std::make_shared<detail::GrpcEventEngine>(std::move(runtime), transport, GrpcOptions());
}

GrpcEngine::GrpcEngine(const Transport& transport, const GrpcOptions& options)
    : engine_(std::make_shared<detail::GrpcEventEngine>(nullptr, transport, options)) {}

GrpcEngine::operator std::shared_ptr<detail::EventEngine>() const { return engine_; }

// The arguments keep a copy of the shared pointer, which the vtable makes.
grpc::ChannelArguments GrpcEngine::channel_arguments(grpc::ChannelArguments arguments) const {
  std::shared_ptr<detail::EventEngine> engine = engine_;
  arguments.SetPointerWithVtable(GRPC_ARG_EVENT_ENGINE, &engine,
                                 grpc_event_engine::experimental::grpc_event_engine_arg_vtable());
  return arguments;
}

std::vector<GrpcConnection> GrpcEngine::connections() const { return engine_->connections(); }

}  // namespace cqpoll
