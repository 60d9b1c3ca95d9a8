// How channels find, keep and lose their connections.
#include <unistd.h>

#include <set>
#include <thread>

#include "tests/grpc/grpc_hosts.h"

namespace cqpoll::test {
namespace {

using namespace std::chrono_literals;

struct GrpcChannels : GrpcTest, MovedPair {};

void forbid_port_sharing(grpc::ServerBuilder& builder) { builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0); }

TEST_F(GrpcChannels, NameIsResolvedAndEachSideFindsItsConnectionByThePeer) {
  MirrorService named;
  Mailbox<std::string> clients;
  named.on_echo = [&](grpc::ServerContext& context, const std::string&) { clients.put(context.peer()); };
  const TestServer other(&server_host.engine, named, {"localhost:0"});
  const std::string target = "dns:///localhost:" + std::to_string(other.port);
  Mirror::Stub caller(channel_to(&client_host.engine, target));
  PatientContext context;
  ASSERT_TRUE(is_ok(echo(caller, "hello", context)));

  const auto find = [](const GrpcEngine& engine, const std::string& peer) {
    for (const GrpcConnection& each : engine.connections()) {
      if (each.peer == peer) return each.target + " over " + each.info.backend;
    }
    return "no " + peer;
  };
  EXPECT_EQ(find(client_host.engine, context.peer()), target + " over " + backend_name());
  EXPECT_EQ(find(server_host.engine, clients.take()), " over " + backend_name());
}

TEST_F(GrpcChannels, WildcardPortServesBothFamilies) {
  MirrorService everywhere;
  const TestServer other(&server_host.engine, everywhere, {"0.0.0.0:0"});
  std::vector<std::string> hosts{"127.0.0.1:"};
  if (!error_of([&] { static_cast<void>(client_host.transport.listen("[::1]:0", [](Connection&, Message) {})); })) {
    hosts.emplace_back("[::1]:");
  }
  for (const std::string& host : hosts) {
    const GrpcHost caller_host;
    Mirror::Stub caller(channel_to(&caller_host.engine, host + std::to_string(other.port)));
    PatientContext context;
    ASSERT_TRUE(is_ok(echo(caller, "hello", context))) << host;
    EXPECT_EQ(caller_host.engine.connections().at(0).peer, context.peer());
  }
}

TEST_F(GrpcChannels, ServersShareAPortUnlessOneForbidsIt) {
  for (const std::string host : {"127.0.0.1:", "0.0.0.0:"}) {
    MirrorService refused;
    const ServerSettings exclusive{.address = host + std::to_string(server.port), .adjust = forbid_port_sharing};
    EXPECT_EQ(TestServer(&server_host.engine, refused, exclusive).server, nullptr);
  }
  MirrorService second;
  const TestServer successor(&server_host.engine, second, {server.address()});
  ASSERT_NE(successor.server, nullptr);
  server.server->Shutdown();
  EXPECT_TRUE(is_ok(echo(stub)));
}

TEST_F(GrpcChannels, RoundRobinUsesEveryReplicaAndGoesOnWithoutOne) {
  MirrorService second;
  const TestServer replica(&server_host.engine, second);
  grpc::ChannelArguments arguments = test_arguments();
  arguments.SetLoadBalancingPolicyName("round_robin");
  Mirror::Stub caller(channel_to(&client_host.engine, "ipv4:" + server.address() + "," + replica.address(), arguments));
  const auto peers_of_ten_calls = [&] {
    std::set<std::string> peers;
    for (int i = 0; i < 10; ++i) {
      PatientContext context;
      peers.insert(echo(caller, "hello", context).ok() ? context.peer() : "failed");
    }
    return peers;
  };
  const std::set both{"ipv4:" + server.address(), "ipv4:" + replica.address()};
  EXPECT_TRUE(comes_true([&] { return peers_of_ten_calls() == both; }));
  replica.server->Shutdown();
  EXPECT_TRUE(comes_true([&] { return peers_of_ten_calls() == std::set{"ipv4:" + server.address()}; }));
}

TEST_F(GrpcChannels, ChannelReconnectsToANewServerOnThePortThatShutdownHasFreed) {
  ASSERT_TRUE(is_ok(echo(stub)));
  server.server->Shutdown();
  EXPECT_TRUE(fails(echo(stub), grpc::UNAVAILABLE));
  MirrorService again;
  const TestServer restarted(&server_host.engine, again, {.address = server.address(), .adjust = forbid_port_sharing});
  ASSERT_NE(restarted.server, nullptr);
  EXPECT_TRUE(is_ok(echo_when_ready(stub)));
  EXPECT_TRUE(comes_true([&] { return backends_of(client_host.engine) == backend_name() + " "; }));
}

TEST_F(GrpcChannels, GracefulShutdownLetsCallsFinishWithAllTheirBytes) {
  Signal has_begun;
  Signal may_reply;
  service.on_echo = [&](grpc::ServerContext&, const std::string&) {
    has_begun.raise();
    may_reply.wait();
  };
  const std::jthread caller([&] { EXPECT_TRUE(is_ok(echo(stub, random_text(3'000'000, 6)))); });
  has_begun.wait();
  const std::jthread closer([&] { server.server->Shutdown(); });
  EXPECT_TRUE(comes_true([&] { return channel->GetState(false) != GRPC_CHANNEL_READY; }));
  may_reply.raise();
}

TEST_F(GrpcChannels, KeepaliveFindsAStuckPeerLongBeforeThePeerTimeout) {
  MovedPair pair({.peer_timeout = 1h});
  MirrorService pinged;
  const TestServer tolerant(&pair.server_host.engine, pinged, {.adjust = [](grpc::ServerBuilder& builder) {
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  }});
  grpc::ChannelArguments arguments = test_arguments();
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 100);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 1000);
  arguments.SetInt("grpc.http2.ping_timeout_ms", 1000);
  Mirror::Stub caller(channel_to(&pair.client_host.engine, tolerant.address(), arguments));
  const OpenCall call(caller);
  const Blockade stuck(pair.server_host.runtime.group().pollers().front());
  EXPECT_TRUE(fails(call.await_end(), grpc::UNAVAILABLE, "timeout"));
}

TEST_F(GrpcChannels, UnixAddressesStayWithGrpc) {
  const std::string address = "unix-abstract:cqpoll-test-" + std::to_string(::getpid());
  MirrorService local;
  const TestServer other(&server_host.engine, local, {address});
  Mirror::Stub caller(channel_to(&client_host.engine, address));
  EXPECT_TRUE(is_ok(echo(caller, random_text(300'000, 7))));
  EXPECT_EQ(backends_of(client_host.engine) + backends_of(server_host.engine), "");
}

}  // namespace
}  // namespace cqpoll::test
