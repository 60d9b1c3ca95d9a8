// Faults, stops, and the order of destruction. tests/tools/test_grpc_processes.py has the endings that need a process.
#include <array>
#include <optional>
#include <thread>

#include "tests/grpc/grpc_hosts.h"

namespace cqpoll::test {
namespace {

using namespace std::chrono_literals;

struct GrpcEndings : GrpcTest {};

TEST_F(GrpcEndings, DeviceFaultGivesUnavailableAndTheChannelRecovers) {
  if (!is_on_device()) GTEST_SKIP() << "these faults are a device's";
  for (const char* fault : {"status:RETRY_EXC_ERR,nth=20", "status:LOC_PROT_ERR,on=recv,nth=20", "blackhole,nth=20",
                            "fail:post_send,nth=5", "flap,nth=20,for=60s"}) {
    MovedPair pair({.peer_timeout = 2s});
    const OpenCall call(pair.stub);
    fabric.inject(fault);
    ASSERT_FALSE(call.echoes(random_text(2'000'000, 1))) << fault;
    EXPECT_TRUE(fails(call.await_end(), grpc::UNAVAILABLE)) << fault;
    // gRPC fails the calls before it gives up the connection, and would start the next call there meanwhile.
    ASSERT_TRUE(comes_true([&] { return pair.channel->GetState(false) != GRPC_CHANNEL_READY; }));
    fabric.heal();
    EXPECT_TRUE(is_ok(echo_when_ready(pair.stub, random_text(100'000, 2)))) << fault;
    pair.server.shut_down_now();
  }
}

TEST_F(GrpcEndings, FaultWhileConnectingIsRetried) {
  if (!is_on_device()) GTEST_SKIP() << "these faults are a device's";
  for (const char* fault : {"fail:create_qp", "fail:create_qp,nth=2"}) {
    MovedPair pair;
    fabric.inject(fault);
    EXPECT_TRUE(is_ok(echo_when_ready(pair.stub))) << fault;
    EXPECT_EQ(fabric.unfired_faults(), std::vector<std::string>());
    fabric.heal();
  }
}

TEST_F(GrpcEndings, StoppedRuntimeFailsCallsAndEverythingStillShutsDown) {
  for (const bool stops_server : {false, true}) {
    MovedPair pair;
    const OpenCall call(pair.stub);
    EXPECT_FALSE((stops_server ? pair.server_host : pair.client_host).runtime.stop());
    EXPECT_TRUE(fails(call.await_end(), grpc::UNAVAILABLE));
    EXPECT_TRUE(fails(echo(pair.stub), grpc::UNAVAILABLE));
  }
}

TEST_F(GrpcEndings, StoppedRuntimeEndsPlainConnectionsTooAndStartsNoServer) {
  GrpcHost host({.allow_plain = true});
  MirrorService service;
  MirrorService second;
  MirrorService third;
  const TestServer moved(&host.engine, service);
  const TestServer plain(nullptr, second);
  Mirror::Stub plain_client(channel_to(nullptr, moved.address()));
  Mirror::Stub moved_client(channel_to(&host.engine, plain.address()));
  const OpenCall incoming(plain_client);
  const OpenCall outgoing(moved_client);
  EXPECT_FALSE(host.runtime.stop());
  EXPECT_TRUE(fails(incoming.await_end(), grpc::UNAVAILABLE));
  EXPECT_TRUE(fails(outgoing.await_end(), grpc::UNAVAILABLE));
  EXPECT_TRUE(fails(echo(moved_client), grpc::UNAVAILABLE));
  EXPECT_EQ(TestServer(&host.engine, third).server, nullptr);
}

TEST_F(GrpcEndings, AnyOrderOfDestructionEndsTheCallInFlight) {
  std::array<std::size_t, 4> order{0, 1, 2, 3};
  do {
    std::optional<Runtime> runtime(RuntimeOptions{{group_options(Waiting::adaptive)}});
    std::optional<GrpcEngine> engine(
        GrpcEngine(Transport(*runtime, on_path_under_test({.linger = 100ms})), {.allow_plain = true}));
    MirrorService service;
    std::optional<TestServer> server(std::in_place, &*engine, service);
    auto stub = Mirror::NewStub(channel_to(&*engine, server->address()));
    const OpenCall call(*stub);
    const std::jthread caller([&] {
      while (call.echoes(std::string(30'000, 'x'))) {
      }
      EXPECT_FALSE(call.await_end().ok());
    });
    const std::array<std::function<void()>, 4> destroy{[&] { runtime.reset(); }, [&] { engine.reset(); },
                                                       [&] { server->shut_down_now(), server.reset(); },
                                                       [&] { stub.reset(); }};
    for (const std::size_t step : order) destroy.at(step)();
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(GrpcEndings, EngineWithItsOwnRuntimeLastsAsLongAsItsServerAndChannel) {
  MirrorService service;
  std::optional<GrpcEngine> engine(std::in_place);
  const TestServer server(&*engine, service);
  Mirror::Stub stub(channel_to(&*engine, server.address()));
  engine.reset();
  EXPECT_TRUE(is_ok(echo(stub, random_text(100'000, 3))));
  EXPECT_NE(fabric.live().qps, 0);
}

TEST_F(GrpcEndings, ShutdownRacesWithClientsThatConnect) {
  const GrpcHost host({.allow_plain = true});
  for (int round = 0; round < 20; ++round) {
    MirrorService service;
    const TestServer server(&host.engine, service);
    std::vector<std::shared_ptr<grpc::Channel>> channels;
    for (int i = 0; i < 4; ++i) {
      grpc::ChannelArguments own_connection = test_arguments();
      own_connection.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
      channels.push_back(channel_to(i % 2 == 0 ? &host.engine : nullptr, server.address(), own_connection));
      channels.back()->GetState(true);
    }
    ASSERT_TRUE(comes_true([&] { return std::ssize(host.engine.connections()) >= round % 5; }));
    server.shut_down_now();
    channels.clear();
    ASSERT_TRUE(comes_true([&] { return host.engine.connections().empty(); }));
  }
}

}  // namespace
}  // namespace cqpoll::test
