#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "cqpoll/transport.h"
#include "transport/adapters/grpc/connection_table.h"
#include "transport/adapters/grpc/grpc_types.h"
#include "transport/adapters/grpc/socket_watcher.h"

namespace cqpoll::detail {

// Both sides' hellos carry this, so that a cqpoll program of another kind is refused before it gets any HTTP/2. It ends
// the hello with a blank line, because a plain server that also speaks HTTP/1 says nothing until it has read one.
inline constexpr std::string_view kGrpcHelloData = "grpc\r\n\r\n";

// What an engine shares with its listeners, connectors and endpoints, each of which may outlive it. Any thread may use
// the context, and may be the one that destroys it.
struct GrpcContext {
  GrpcContext(std::shared_ptr<EventEngine> of_grpc, std::unique_ptr<Runtime> runtime, const Transport& carrier,
              const GrpcOptions& given)
      : native(std::move(of_grpc)),
        own_runtime(std::move(runtime)),
        transport(carrier),
        options(given),
        plain_sockets(given.allow_plain.value_or(carrier.allows_tcp())
                          ? std::make_unique<SocketWatcherThread>(carrier, native)
                          : nullptr) {}

  // gRPC's own engine, which has the thread pool, the timers and the resolver.
  const std::shared_ptr<EventEngine> native;
  const std::unique_ptr<Runtime> own_runtime;  // null if the transport is the user's
  const Transport transport;
  const GrpcOptions options;
  const std::unique_ptr<SocketWatcherThread> plain_sockets;  // null unless plain gRPC is allowed
  GrpcConnectionTable connections;
};

}  // namespace cqpoll::detail
