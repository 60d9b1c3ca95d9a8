#pragma once

// gRPC 1.80 or later on cqpoll. Services, stubs and credentials stay as they are:
//
//   const cqpoll::GrpcEngine engine;
//   builder.SetEventEngine(engine);                                              // a server
//   grpc::CreateCustomChannel(target, credentials, engine.channel_arguments());  // a client
#include <grpc/event_engine/event_engine.h>
#include <grpcpp/support/channel_arguments.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cqpoll/transport.h"

namespace cqpoll {

namespace detail {
class GrpcEventEngine;
}  // namespace detail

struct GrpcOptions {
  // Whether to talk plain gRPC, on a TCP socket, with peers that do not use cqpoll. If empty, Transport::allows_tcp()
  // decides, so a transport that requires RDMA refuses such peers.
  std::optional<bool> allow_plain;
  // Whether gRPC decrypts and parses received bytes on the poller, and goes on there with a write that had to wait.
  // That saves a thread's wake-up each time. Handlers and reactions never run on a poller, but if this is true, tracers
  // and an AuthMetadataProcessor that says it does not block may.
  bool read_on_pollers = true;
  // Returns true for a channel that gRPC is to connect by itself, whatever `allow_plain` says. It is given the target
  // as GrpcConnection has it, on any thread, and must not block or throw.
  std::function<bool(const std::string& target)> leave_to_grpc{};
};

struct GrpcConnection {
  std::string target;  // the channel's target as a URI, such as "dns:///host:50051"; empty on a server
  std::string peer;    // as ClientContext::peer() and ServerContext::peer() give it, such as "ipv4:10.0.0.7:50051"
  // If the peer talks plain gRPC, the back end is "plain", and there is only the fallback reason and the local address.
  ConnectionInfo info;
};

// Makes the connections of gRPC's servers and channels with cqpoll, apart from those to a Unix or vsock address,
// through an HTTP proxy, or chosen by GrpcOptions::leave_to_grpc. Copies share the engine, and the servers and channels
// that were given it keep it alive. Every call is safe on any thread.
//
// gRPC aborts if it is given a descriptor for a server or a channel that has this engine. docs/grpc.md lists those
// calls.
class GrpcEngine {
 public:
  // The first constructor starts a runtime and a transport of the engine's own, with the default options. Both throw
  // Error.
  GrpcEngine();
  explicit GrpcEngine(const Transport& transport, const GrpcOptions& options = {});

  // There is no move, so no GrpcEngine is ever empty.
  GrpcEngine(const GrpcEngine&) = default;
  GrpcEngine& operator=(const GrpcEngine&) = default;

  // For ServerBuilder::SetEventEngine() and SetDefaultEventEngine(). ShutdownDefaultEventEngine() waits until every
  // copy of the GrpcEngine has been destroyed. NOLINTNEXTLINE(google-explicit-constructor)
  operator std::shared_ptr<grpc_event_engine::experimental::EventEngine>() const;
  // Returns `arguments` with the engine added, for CreateCustomChannel().
  grpc::ChannelArguments channel_arguments(grpc::ChannelArguments arguments = {}) const;

  // The connections that gRPC is using now, the oldest first. The result is empty in a forked child.
  std::vector<GrpcConnection> connections() const;

 private:
  std::shared_ptr<detail::GrpcEventEngine> engine_;
};

}  // namespace cqpoll
