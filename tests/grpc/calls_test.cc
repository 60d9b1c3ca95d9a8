// gRPC's APIs and kinds of call, between a server and a client that have both moved.
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/health_check_service_interface.h>

#include <atomic>
#include <thread>

#include "tests/grpc/grpc_hosts.h"
#include "tests/support/yields.h"

namespace cqpoll::test {
namespace {

using namespace std::chrono_literals;

struct GrpcCalls : GrpcTest, MovedPair {};

TEST_F(GrpcCalls, UnaryCallsOfEverySizeComeBackWholeOnTheBackEndUnderTest) {
  for (const std::size_t size : {0, 1, 64, 2047, 2048, 8192, 70'000, 262'144, 5'000'000}) {
    EXPECT_TRUE(is_ok(echo(stub, random_text(size, 1)))) << size;
  }
  EXPECT_EQ(backends_of(client_host.engine), backend_name() + " ");
  EXPECT_EQ(backends_of(server_host.engine), backend_name() + " ");
}

TEST_F(GrpcCalls, AllThreeKindsOfStreamKeepTheirOrder) {
  const std::string whole = random_text(300'000, 2);
  PatientContext splitting;
  PatientContext joining;
  Text joined;
  const auto parts = stub.Split(&splitting, text_of(whole));
  const auto joiner = stub.Join(&joining, &joined);
  const OpenCall both_ways(stub);
  for (Text part; parts->Read(&part);) ASSERT_TRUE(both_ways.echoes(part.text()) && joiner->Write(part));
  joiner->WritesDone();
  both_ways.stream->WritesDone();
  EXPECT_TRUE(is_ok(parts->Finish()));
  EXPECT_TRUE(is_ok(joiner->Finish()));
  EXPECT_TRUE(is_ok(both_ways.await_end()));
  EXPECT_TRUE(joined.text() == whole);
}

TEST_F(GrpcCalls, ManyThreadsShareOneConnection) {
  std::vector<std::jthread> callers;
  for (std::uint32_t seed = 0; seed < 6; ++seed) {
    callers.emplace_back([&, seed] {
      for (std::size_t size = 1; size < 1'000'000; size *= 2) EXPECT_TRUE(is_ok(echo(stub, random_text(size, seed))));
    });
  }
}

TEST_F(GrpcCalls, MetadataTravelsBothWays) {
  const std::string binary = random_text(3000, 3);
  service.on_echo = [](grpc::ServerContext& context, const std::string&) {
    const grpc::string_ref value = context.client_metadata().find("sent-bin")->second;
    context.AddInitialMetadata("first-bin", {value.data(), value.size()});
    context.AddTrailingMetadata("last", "goodbye");
  };
  PatientContext context;
  context.AddMetadata("sent-bin", binary);
  ASSERT_TRUE(is_ok(echo(stub, "hello", context)));
  EXPECT_TRUE(context.GetServerInitialMetadata().find("first-bin")->second == binary);
  EXPECT_EQ(context.GetServerTrailingMetadata().find("last")->second, "goodbye");
}

TEST_F(GrpcCalls, DeadlineEndsACallAndTheConnectionGoesOn) {
  ASSERT_TRUE(is_ok(echo(stub)));
  const std::string before = client_host.engine.connections().at(0).info.local_address;
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + 50ms);
  const auto stream = stub.EchoEach(&context);
  Text never;
  EXPECT_FALSE(stream->Read(&never));
  EXPECT_TRUE(fails(stream->Finish(), grpc::DEADLINE_EXCEEDED));
  EXPECT_TRUE(is_ok(echo(stub)));
  EXPECT_EQ(client_host.engine.connections().at(0).info.local_address, before);
}

TEST_F(GrpcCalls, CancellationReachesTheHandler) {
  PatientContext context;
  Mailbox<bool> has_noticed;
  service.on_echo = [&](grpc::ServerContext& served, const std::string&) {
    context.TryCancel();
    has_noticed.put(comes_true([&] { return served.IsCancelled(); }));
  };
  EXPECT_TRUE(fails(echo(stub, "hello", context), grpc::CANCELLED));
  EXPECT_TRUE(has_noticed.take());
  server.server->Shutdown();
}

class CallbackMirror final : public Mirror::CallbackService {
 public:
  std::atomic<int> reactions_on_pollers{0};

 private:
  struct Echoer final : grpc::ServerBidiReactor<Text, Text> {
    explicit Echoer(CallbackMirror& owner) : service(owner) { StartRead(&text); }
    void OnReadDone(bool ok) override { service.note(), ok ? StartWrite(&text) : Finish(grpc::Status::OK); }
    void OnWriteDone(bool /*ok*/) override { service.note(), StartRead(&text); }
    void OnDone() override { service.note(), delete this; }

    CallbackMirror& service;
    Text text;
  };

  void note() { reactions_on_pollers += PollerHandle::is_any_current() ? 1 : 0; }

  grpc::ServerUnaryReactor* Echo(grpc::CallbackServerContext* context, const Text* request, Text* response) override {
    note();
    *response = *request;
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
  grpc::ServerBidiReactor<Text, Text>* EchoEach(grpc::CallbackServerContext* /*context*/) override {
    note();
    return new Echoer(*this);
  }
};

TEST_F(GrpcCalls, CallbackApiWorksAndRunsNoUserCodeOnAPoller) {
  CallbackMirror callbacks;
  const TestServer other(&server_host.engine, callbacks);
  Mirror::Stub caller(channel_to(&client_host.engine, other.address()));
  const OpenCall stream(caller);
  for (std::uint32_t round = 0; round < 20; ++round) {
    PatientContext context;
    const Text request = text_of(random_text(round * 5000, round));
    Text response;
    Mailbox<bool> is_done;
    caller.async()->Echo(&context, &request, &response, [&](const grpc::Status& status) {
      is_done.put(status.ok() && !PollerHandle::is_any_current());
    });
    ASSERT_TRUE(is_done.take());
    ASSERT_TRUE(response.text() == request.text() && stream.echoes(request.text()));
  }
  stream.stream->WritesDone();
  EXPECT_TRUE(is_ok(stream.await_end()));
  EXPECT_EQ(callbacks.reactions_on_pollers, 0);
}

TEST_F(GrpcCalls, CompletionQueueApiWorksOnBothSides) {
  Mirror::AsyncService requests;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  const TestServer other(&server_host.engine, requests,
                         {.adjust = [&](grpc::ServerBuilder& builder) { queue = builder.AddCompletionQueue(); }});
  void* tag = nullptr;
  bool ok = false;
  const auto next = [&] { return queue->Next(&tag, &ok) && ok; };

  Mirror::Stub caller(channel_to(&client_host.engine, other.address()));
  PatientContext context;
  Text response;
  grpc::Status status;
  const auto call = caller.AsyncEcho(&context, text_of("hello"), queue.get());
  call->Finish(&response, &status, &status);

  grpc::ServerContext served;
  Text request;
  grpc::ServerAsyncResponseWriter<Text> responder(&served);
  requests.RequestEcho(&served, &request, &responder, queue.get(), queue.get(), &request);
  EXPECT_TRUE(next() && tag == &request);
  responder.Finish(request, grpc::Status::OK, &responder);
  EXPECT_TRUE(next() && next());
  EXPECT_TRUE(is_ok(status));
  EXPECT_EQ(response.text(), "hello");
  other.shut_down_now();
  queue->Shutdown();
  EXPECT_FALSE(queue->Next(&tag, &ok));
}

// The health service's request and response fit in a Text, which keeps the fields that it does not know.
TEST_F(GrpcCalls, HealthServiceAnswers) {
  grpc::EnableDefaultHealthCheckService(true);
  MirrorService another;
  const TestServer checked(&server_host.engine, another);
  grpc::EnableDefaultHealthCheckService(false);
  const auto check = [&] {
    PatientContext context;
    const Text request;
    Text response;
    Signal is_done;
    grpc::TemplatedGenericStub<Text, Text> health(channel_to(&client_host.engine, checked.address()));
    health.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                     [&](const grpc::Status&) { is_done.raise(); });
    is_done.wait();
    return response.SerializeAsString();
  };
  EXPECT_EQ(check(), "\x08\x01");  // SERVING
  checked.server->GetHealthCheckService()->SetServingStatus(false);
  EXPECT_EQ(check(), "\x08\x02");
}

TEST_F(GrpcCalls, StreamsWriterWaitsForAReaderThatHasStopped) {
  constexpr int kMessages = 256;
  const Text megabyte = text_of(random_text(1 << 20, 4));
  grpc::ChannelArguments fixed_window = test_arguments();
  fixed_window.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  Mirror::Stub caller(channel_to(&client_host.engine, server.address(), fixed_window));
  PatientContext context;
  const auto stream = caller.EchoEach(&context);
  std::atomic<int> written{0};
  std::jthread writer([&] {
    while (written < kMessages && stream->Write(megabyte)) ++written;
  });
  // The writer is taken to be stuck once it has made no progress during many other calls on the same connection.
  for (int calls = 0, seen = 0; calls < 100; ++calls) {
    ASSERT_TRUE(is_ok(echo(caller)));
    const int now = written;
    if (std::exchange(seen, now) != now) calls = 0;
  }
  const int stuck_at = written;
  EXPECT_LT(stuck_at, kMessages);
  for (Text reply; written == stuck_at && stream->Read(&reply);) EXPECT_TRUE(reply.text() == megabyte.text());
  EXPECT_GT(written, stuck_at);
  context.TryCancel();
}

TEST_F(GrpcCalls, SpinningPollerGivesWayToTheThreadsOfGrpc) {
  const Runtime runtime({{{.pin = false}}});
  const GrpcEngine engine(Transport(runtime, on_path_under_test({})));
  const PollerHandle poller = runtime.group().pollers().front();
  Mirror::Stub caller(channel_to(&engine, server.address()));
  ASSERT_TRUE(is_ok(echo(caller)));
  const std::uint64_t before = yields_of(poller);
  EXPECT_TRUE(comes_true([&] { return yields_of(poller) > before; }));
}

}  // namespace
}  // namespace cqpoll::test
