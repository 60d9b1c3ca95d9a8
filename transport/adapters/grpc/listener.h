#pragma once

#include <memory>

#include "transport/adapters/grpc/context.h"

namespace cqpoll::detail {

// Makes a listener whose IP addresses serve both cqpoll clients and, if they are allowed, plain gRPC clients. Its other
// addresses are left to gRPC's own engine. The arguments are those of EventEngine::CreateListener(). Any thread may
// call.
absl::StatusOr<std::unique_ptr<EventEngine::Listener>> make_grpc_listener(
    std::shared_ptr<GrpcContext> context, EventEngine::Listener::AcceptCallback on_accept, StatusCallback on_shutdown,
    const EndpointConfig& config, std::unique_ptr<MemoryAllocatorFactory> allocators);

}  // namespace cqpoll::detail
