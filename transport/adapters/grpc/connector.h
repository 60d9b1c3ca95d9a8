#pragma once

#include <memory>
#include <string>

#include "transport/adapters/grpc/context.h"

namespace cqpoll::detail {

// Connects with cqpoll. If the server turns out not to speak cqpoll and plain gRPC is allowed, it connects again with a
// plain socket. `on_connect` is called once, on gRPC's pool, when the attempt has ended or `timeout` has passed. Any
// thread may call.
void connect_for_grpc(const std::shared_ptr<GrpcContext>& context, const ResolvedAddress& address, std::string target,
                      EventEngine::Duration timeout, EventEngine::OnConnectCallback on_connect);

}  // namespace cqpoll::detail
