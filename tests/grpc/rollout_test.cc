// Fleets in which only some processes have moved.
#include "cqpoll/scope.h"
#include "tests/grpc/grpc_hosts.h"

namespace cqpoll::test {
namespace {

struct GrpcRollout : GrpcTest {
  MirrorService service;
};

TEST_F(GrpcRollout, OnePortServesMovedAndPlainClients) {
  const GrpcHost server_host({.allow_plain = true});
  const GrpcHost client_host;
  const TestServer server(&server_host.engine, service);
  Mirror::Stub moved(channel_to(&client_host.engine, server.address()));
  Mirror::Stub plain(channel_to(nullptr, server.address()));
  for (const std::size_t size : {0, 64, 20'000, 20'000'000}) {
    EXPECT_TRUE(is_ok(echo(moved, random_text(size / 10, 1))));
    EXPECT_TRUE(is_ok(echo(plain, random_text(size, 2))));
  }
  EXPECT_EQ(backends_of(server_host.engine), backend_name() + " plain ");
  EXPECT_EQ(server_host.engine.connections().at(1).info.local_address, server.address());
}

TEST_F(GrpcRollout, MovedClientReachesAPlainServerAndMovesWhenTheServerDoes) {
  const GrpcHost host({.allow_plain = true});
  const TestServer plain(nullptr, service);
  Mirror::Stub stub(channel_to(&host.engine, plain.address()));
  EXPECT_TRUE(is_ok(echo(stub, random_text(20'000'000, 3))));
  const GrpcConnection connection = host.engine.connections().at(0);
  EXPECT_EQ(connection.info.backend, "plain");
  EXPECT_NE(connection.info.fallback_reason.find("cqpoll"), std::string::npos) << connection.info.fallback_reason;

  plain.server->Shutdown();
  MirrorService again;
  const GrpcHost server_host;
  const TestServer moved(&server_host.engine, again, {plain.address()});
  EXPECT_TRUE(is_ok(echo_when_ready(stub)));
  EXPECT_TRUE(comes_true([&] { return backends_of(host.engine) == backend_name() + " "; }));
}

TEST_F(GrpcRollout, TransportThatRequiresRdmaRefusesPlainPeersAndTcp) {
  const GrpcHost strict(AsGiven{{.backends = {Backend::verbs, Backend::urma}}});
  const GrpcHost on_tcp(AsGiven{{.backend = Backend::tcp}});
  MirrorService second;
  MirrorService third;
  const TestServer strict_server(&strict.engine, service);
  const TestServer plain_server(nullptr, second);
  const TestServer tcp_server(&on_tcp.engine, third);
  const auto call = [](const GrpcEngine* engine, const TestServer& server) {
    Mirror::Stub stub(channel_to(engine, server.address()));
    return echo(stub);
  };
  EXPECT_TRUE(is_ok(call(&strict.engine, strict_server)));
  EXPECT_TRUE(fails(call(&strict.engine, plain_server), grpc::UNAVAILABLE, "set GrpcOptions::allow_plain"));
  EXPECT_TRUE(fails(call(&strict.engine, tcp_server), grpc::UNAVAILABLE, "requires RDMA"));
  EXPECT_TRUE(fails(call(&on_tcp.engine, strict_server), grpc::UNAVAILABLE, "requires RDMA"));
  EXPECT_TRUE(fails(call(nullptr, strict_server), grpc::UNAVAILABLE));
  EXPECT_TRUE(is_ok(call(&on_tcp.engine, plain_server)));
  EXPECT_TRUE(is_ok(call(nullptr, tcp_server)));
}

TEST_F(GrpcRollout, ChosenTargetsAreLeftToGrpc) {
  const TestServer plain(nullptr, service);
  const GrpcHost host(
      {.allow_plain = false, .leave_to_grpc = [](const std::string& target) { return target.starts_with("ipv4:"); }});
  Mirror::Stub left(channel_to(&host.engine, "ipv4:" + plain.address()));
  Mirror::Stub taken(channel_to(&host.engine, plain.address()));
  EXPECT_TRUE(is_ok(echo(left)));
  EXPECT_TRUE(fails(echo(taken), grpc::UNAVAILABLE, "allow_plain"));
}

TEST_F(GrpcRollout, EngineServesPlainClientsAfterTheScopeInWhichItWasMade) {
  const Host host(Waiting::event);
  const GrpcEngine engine = with_scope([&] { return GrpcEngine(host.transport, {.allow_plain = true}); });
  const TestServer server(&engine, service);
  Mirror::Stub plain(channel_to(nullptr, server.address()));
  EXPECT_TRUE(is_ok(echo(plain)));
  EXPECT_TRUE(is_ok(echo(plain)));
}

TEST_F(GrpcRollout, OtherCqpollProgramsAreToldApart) {
  const GrpcHost host({.allow_plain = true});
  const TestServer server(&host.engine, service);
  EXPECT_TRUE(says(error_of([&] { static_cast<void>(host.transport.connect(server.address(), {})); }), Errc::refused,
                   "this port serves gRPC"));
  const Listener other = host.echo();
  Mirror::Stub stub(channel_to(&host.engine, other.address()));
  EXPECT_TRUE(fails(echo(stub), grpc::UNAVAILABLE, "is a cqpoll program, but not a gRPC server"));
}

TEST_F(GrpcRollout, DefaultEngineMovesServersAndChannelsThatNameNone) {
  namespace experimental = grpc_event_engine::experimental;
  const GrpcHost host;
  experimental::SetDefaultEventEngine(host.engine);
  {
    const TestServer server(nullptr, service);
    Mirror::Stub stub(channel_to(nullptr, server.address()));
    EXPECT_TRUE(is_ok(echo(stub)));
    EXPECT_EQ(backends_of(host.engine), backend_name() + " " + backend_name() + " ");

    const GrpcHost later;  // which must find gRPC's own engine behind the default one
    Mirror::Stub other(channel_to(&later.engine, server.address()));
    EXPECT_TRUE(is_ok(echo(other)));
    EXPECT_EQ(backends_of(later.engine), backend_name() + " ");
  }
  experimental::SetDefaultEventEngine(nullptr);
}

}  // namespace
}  // namespace cqpoll::test
