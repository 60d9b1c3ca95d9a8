// What a call carries beside its protobufs, and what a peer of the first release gets of it.
#include <google/protobuf/descriptor.pb.h>

#include "tests/adapters/protobuf/fixture.h"

namespace cqpoll::test {
namespace {

constexpr std::size_t kLargeAttachment = 3 << 20;

struct Contents : Rpc, testing::WithParamInterface<Wire> {
  rpc::Channel connect_on_wire() const { return connect({.connect = {.wire = GetParam()}}); }
};
ON_EACH_WIRE(Contents);

TEST_P(Contents, AttachmentsAndMetadataOfAnySizeGoBothWays) {
  serve();
  rpc::Channel channel = connect_on_wire();
  const rpc::Metadata metadata{{"", "no key"}, {std::string("\0\xff\n", 3), ""}, {"long", random_text(100'000, 1)}};
  std::deque<Call> calls;
  const std::array<std::size_t, 6> sizes{0, 1, 8160, 65'536, 65'537, kLargeAttachment};
  for (const std::size_t size : sizes) {
    calls.emplace_back(channel, random_text(size / 30, 2), Call::Extras{Message(random_text(size, 3)), metadata});
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    EXPECT_TRUE(calls[index].reply() == random_text(sizes[index] / 30, 2));
    EXPECT_TRUE(calls[index].controller.response_attachment().to_string() == random_text(sizes[index], 3));
    EXPECT_TRUE(calls[index].controller.response_metadata() == metadata);
  }
  EXPECT_EQ(channel.info().wire, GetParam());
  EXPECT_EQ(channel.info().backend, client_host.transport.backend());

  Call plain(channel, "the server's spare calls keep nothing");
  EXPECT_FALSE(plain.outcome());
  EXPECT_TRUE(plain.controller.response_attachment().empty() && plain.controller.response_metadata().empty());
}

TEST_P(Contents, ProtobufMayEndAnywhereNearTheEndOfAReceiveBuffer) {
  serve();
  rpc::Channel channel = connect_on_wire();
  for (std::size_t size = 16'250; size < 16'400; ++size) {
    for (const std::string attachment : {"", "twelve bytes"}) {
      Call call(channel, std::string(size, 'x'), {Message(attachment)});
      ASSERT_EQ(call.reply().size(), size);
      ASSERT_EQ(call.controller.response_attachment().to_string(), attachment);
    }
  }
}

// The bytes change after the call has begun, which a copy would have missed.
TEST_P(Contents, AttachmentIsSentFromRegisteredMemory) {
  serve();
  rpc::Channel channel = connect_on_wire();
  ASSERT_FALSE(Call(channel, "until it is open").outcome());
  std::vector<std::byte> bytes(200'000);
  const Memory memory = client_host.transport.register_memory(std::span(bytes));
  Signal released;
  Blockade sends_nothing(client_host.runtime.group().pollers()[0]);
  Call call(channel, "wait", {memory.message(bytes, [&] { released.raise(); })});
  std::ranges::fill(bytes, std::byte{'x'});
  sends_nothing.release();

  const Puppet::Request request = service.waiting.take();
  const Message& received = request.controller->request_attachment();
  EXPECT_TRUE(received.to_string() == std::string(bytes.size(), 'x'));
  request.done->Run();
  EXPECT_FALSE(call.outcome() || released.is_raised());
  call.controller.Reset();
  released.wait();
}

// A copy would have pieces of 64 KiB. The transport does copy while its pool is still growing, hence the repeats.
TEST_P(Contents, AttachmentStaysInItsReceiveBuffers) {
  if (!is_on_device()) GTEST_SKIP() << "only a device fills buffers of its own";
  serve();
  rpc::Channel channel = connect_on_wire();
  const Message value(std::string(200'000, 'x'));
  EXPECT_TRUE(comes_true([&] {
    Call call(channel, "wait", {value.share()});
    const Puppet::Request request = service.waiting.take();
    const std::size_t on_the_server = request.controller->request_attachment().piece_count();
    request.controller->response_attachment() = value.share();
    request.done->Run();
    return !call.outcome() &&
           std::min(on_the_server, call.controller.response_attachment().piece_count()) >= value.size() / 8192;
  }));
}

TEST_P(Contents, FailureHasTheHandlersCodeAndMetadataButNoAttachment) {
  serve();
  rpc::Channel channel = connect_on_wire();
  Call call(channel, "wait");
  const Puppet::Request request = service.waiting.take();
  request.controller->response_metadata()["leader"] = "elsewhere";
  request.controller->response_attachment() = Message("half a value");
  request.controller->fail(-4004, "not the leader");
  request.done->Run();
  EXPECT_TRUE(says(call.outcome(), Errc::call_failed, "not the leader"));
  EXPECT_EQ(call.controller.application_code(), -4004);
  EXPECT_EQ(call.controller.response_metadata()["leader"], "elsewhere");
  EXPECT_TRUE(call.controller.may_have_run() && call.controller.response_attachment().empty());
  call.controller.Reset();
  EXPECT_TRUE(call.controller.application_code() == 0 && call.controller.response_metadata().empty());
}

TEST_P(Contents, TooMuchMetadataFailsOnlyItsCall) {
  serve();
  rpc::Channel channel = connect_on_wire();
  rpc::Metadata most;
  while (most.size() < rpc::kMaxMetadataEntries) most[std::to_string(1000 + most.size())].resize(252);
  EXPECT_EQ(Call(channel, "x", {.metadata = most}).reply(), "x");
  most.begin()->second += 'x';
  EXPECT_TRUE(says(Call(channel, "x", {.metadata = most}).outcome(), Errc::message_too_large, "256 KiB"));

  Call call(channel, "wait");
  const Puppet::Request request = service.waiting.take();
  request.controller->response_metadata() = most;
  request.done->Run();
  EXPECT_TRUE(says(call.outcome(), Errc::call_failed, "256 KiB"));
}

TEST_P(Contents, EachMethodCountsItsCallsErrorsAndLatencies) {
  serve(by_hand());
  rpc::Channel channel = connect_on_wire();
  Call shed(channel, "x");
  rpc::shed(tasks.take());
  const auto before = std::chrono::steady_clock::now();
  Call failed(channel, "wait");
  tasks.take()();
  const Puppet::Request request = service.waiting.take();
  const auto while_running = std::chrono::steady_clock::now();
  Call fine(channel, "x");
  tasks.take()();
  fine.outcome();
  const auto least = std::chrono::steady_clock::now() - while_running;
  request.controller->SetFailed("no");
  request.done->Run();
  const auto most = std::chrono::steady_clock::now() - before;
  shed.outcome();
  failed.outcome();

  const std::vector<MethodStats> stats = server->stats();
  ASSERT_EQ(stats.size(), 2);
  EXPECT_EQ(stats[0].method, "example.Echoing.Echo");
  EXPECT_EQ(stats[0].calls, 3);
  EXPECT_EQ(stats[0].errors, (decltype(stats[0].errors){{"failed", 1}, {"overloaded", 1}}));
  EXPECT_TRUE(least <= stats[0].total_latency && stats[0].total_latency <= 2 * most);
  std::uint64_t timed = 0;
  std::chrono::microseconds bounds{};
  for (std::size_t bucket = 0; bucket < stats[0].latencies.size(); ++bucket) {
    timed += stats[0].latencies[bucket];
    bounds += std::chrono::microseconds(stats[0].latencies[bucket] << bucket);
  }
  EXPECT_EQ(timed, 2);
  EXPECT_TRUE(bounds / 2 <= stats[0].total_latency && stats[0].total_latency <= bounds);
  EXPECT_EQ(stats[1].calls, 0) << "a probe has been counted as a call of an unknown method";
}

TEST_F(Rpc, HandlerKnowsItsCaller) {
  Mailbox<std::string> screened;
  serve(rpc::kInline, {.listen = {.screen = [&](const std::string& from, std::string_view) {
                         return screened.put(from), std::nullopt;
                       }}});
  rpc::Channel channel = connect({.connect = {.data = "tenant 7"}});
  Call call(channel, "wait");
  const Puppet::Request request = service.waiting.take();
  EXPECT_EQ(request.controller->peer_data(), "tenant 7");
  EXPECT_EQ(request.controller->peer_address(), channel.info().local_address);
  EXPECT_EQ(request.controller->peer_address(), screened.take());
  request.done->Run();
  EXPECT_FALSE(call.outcome());
}

// The send queues are far smaller than one attachment.
TEST_F(Rpc, SmallCallAndItsCancellationPassLargeRequests) {
  serve();
  rpc::Channel channel = connect();
  ASSERT_FALSE(Call(channel, "until it is open").outcome());
  Blockade reads_nothing(server_host.runtime.group().pollers()[0]);
  const Message value(std::string(kLargeAttachment, 'x'));
  Call first(channel, "wait", {value.share()});
  Call second(channel, "wait", {value.share()});
  Call small(channel, "wait");
  small.controller.StartCancel();
  client_host.runtime.group().pollers()[0].synchronize();
  reads_nothing.release();
  const Puppet::Request earliest = service.waiting.take();
  EXPECT_TRUE(earliest.controller->request_attachment().empty());
  for (int count = 0; count < 2; ++count) {
    const Puppet::Request request = service.waiting.take();
    EXPECT_TRUE(earliest.controller->IsCanceled());
    request.done->Run();
  }
  earliest.done->Run();
  EXPECT_FALSE(first.outcome() || second.outcome());
}

TEST_F(Rpc, SmallCallIsTakenAndAnsweredWhileLargeRepliesWait) {
  serve();
  rpc::Channel channel = connect();
  std::deque<Call> calls;
  std::vector<Puppet::Request> taken;
  while (calls.size() < 3) calls.emplace_back(channel, "wait");
  while (taken.size() < 3) taken.push_back(service.waiting.take());
  Blockade has_two_requests(server_host.runtime.group().pollers()[0]);
  Call small(channel, "small");
  Call behind_it(channel, "behind");
  client_host.runtime.group().pollers()[0].synchronize();
  for (const Puppet::Request& request : taken) {
    request.controller->response_attachment() = Message(std::string(kLargeAttachment, 'x'));
    request.done->Run();
  }
  has_two_requests.release();
  EXPECT_FALSE(small.outcome() || behind_it.outcome());
  for (Call& call : calls) EXPECT_FALSE(call.outcome());
  EXPECT_LT(behind_it.done.place, calls[1].done.place);
}

TEST_F(Rpc, CancellationFollowsALargeRequestThatFillsTheSendQueue) {
  serve();
  rpc::Channel channel = connect();
  ASSERT_FALSE(Call(channel, "until it is open").outcome());
  Blockade reads_nothing(server_host.runtime.group().pollers()[0]);
  Call call(channel, "wait", {Message(std::string(kLargeAttachment, 'x'))});
  call.controller.StartCancel();
  reads_nothing.release();
  const Puppet::Request request = service.waiting.take();
  Raise notified;
  request.controller->NotifyOnCancel(&notified);
  notified.signal.wait();
  request.done->Run();
}

// Only the first methods get a number, and a new connection has to learn the numbers again.
TEST_F(Rpc, ManyMethodsKeepTheirNamesAcrossConnections) {
  google::protobuf::FileDescriptorProto file;
  example::Echoing::descriptor()->file()->CopyTo(&file);
  google::protobuf::ServiceDescriptorProto& larger = *file.mutable_service(0);
  for (int index = 1; index < 40; ++index) {
    *larger.add_method() = larger.method(0);
    larger.mutable_method(index)->set_name("Missing" + std::to_string(index));
  }
  google::protobuf::DescriptorPool pool;
  const google::protobuf::ServiceDescriptor& methods = *pool.BuildFile(file)->service(0);
  serve();
  rpc::Channel channel = connect();
  for (int round = 0; round < 2; ++round) {
    for (int step = 0; step < 40; ++step) {
      const auto* method = methods.method(round == 0 ? step : 39 - step);
      rpc::Controller controller;
      Text text;
      channel.CallMethod(method, &controller, &text, &text, nullptr);
      EXPECT_EQ(controller.ErrorText(),
                method->index() == 0 ? "" : "the server has no method " + std::string(method->full_name()));
    }
    EXPECT_EQ(server->stats().back().errors["no_such_method"], 39);
    server.reset();
    ASSERT_TRUE(comes_true([&] { return channel.healthy_replicas().empty(); }));
    serve();
  }
}

// A plain connection has no features, and so stands for the first release. tools/test-compatibility.sh runs the real
// one.
TEST_F(Rpc, ClientOfTheFirstReleaseGetsOnlyWhatItKnows) {
  serve(by_hand());
  Observer observer;
  const Connection old = client_host.transport.connect(address, observer.handlers());
  const auto envelope = [](char kind, Errc code, std::size_t text_size) {
    return std::string{kind, static_cast<char>(code), static_cast<char>(text_size)} + std::string(13, '\0');
  };
  const auto answer_after = [&](const std::function<void(rpc::Controller&)>& handle) {
    old.send(envelope('\xc1', {}, 20) + "example.Echoing.Echo\x0a\x04wait");
    if (!handle) return rpc::shed(tasks.take()), observer.next_text();
    tasks.take()();
    const Puppet::Request request = service.waiting.take();
    request.controller->response_metadata()["unknown"] = "to it";
    handle(*request.controller);
    request.done->Run();
    return observer.next_text();
  };
  EXPECT_EQ(answer_after([](rpc::Controller&) {}), envelope('\xc3', {}, 0));
  EXPECT_EQ(answer_after([](rpc::Controller& call) { call.fail(7, "no"); }),
            envelope('\xc4', Errc::call_failed, 2) + "no");
  EXPECT_TRUE(answer_after([](rpc::Controller& call) {
                call.response_attachment() = Message("x");
              }).ends_with("upgrade the client"));
  EXPECT_TRUE(answer_after(nullptr).starts_with(envelope('\xc5', Errc::would_block, 0).substr(0, 2)));
  EXPECT_FALSE(server->drain(kPatience));
  EXPECT_FALSE(observer.closed.take());
  EXPECT_TRUE(observer.messages.empty());
}

TEST_F(Rpc, ServerOfTheFirstReleaseGetsOnlyWhatItKnows) {
  Observer observer;
  const Listener old = server_host.listen(observer);
  rpc::Channel channel(client_host.transport, old.address());
  Call extended(channel, "x", {.metadata = {{"a", "b"}}});
  EXPECT_TRUE(says(extended.outcome(), Errc::protocol_error, "upgrade the server"));
  EXPECT_FALSE(extended.controller.may_have_run());
  Call plain(channel, "x");
  const std::string request = observer.next_text();
  EXPECT_EQ(request.substr(0, 4), std::string("\xc1\0\x14\0", 4));
  EXPECT_EQ(request.substr(16), "example.Echoing.Echo\x0a\x01x");
  plain.controller.StartCancel();
}

}  // namespace
}  // namespace cqpoll::test
