// Overload, the drain, and a channel that finds its way around both and around failures.
#include "tests/adapters/protobuf/fixture.h"

namespace cqpoll::test {
namespace {

// A server with a process of its own, as it were.
struct Node {
  explicit Node(const rpc::ServerOptions& options = {}) { start(options); }
  void start(const rpc::ServerOptions& options = {}) {
    server.emplace(host.transport, address, std::vector<google::protobuf::Service*>{&service}, rpc::kInline, options);
    address = server->address();
  }
  PollerHandle poller() const { return host.runtime.group().pollers()[0]; }

  Puppet service;
  Host host{Waiting::event};
  std::string address = kAnyPort;
  std::optional<rpc::Server> server;
};

struct Replicas : Rpc, testing::WithParamInterface<Wire> {
  std::unique_ptr<rpc::Channel> connect_to(const std::vector<std::string>& addresses,
                                           rpc::ChannelOptions options = {.probe_interval = kPatience}) const {
    options.connect.wire = GetParam();
    auto channel = std::make_unique<rpc::Channel>(client_host.transport, rpc::Replicas{addresses}, options);
    EXPECT_TRUE(has_healthy(*channel, addresses));
    return channel;
  }
  static bool has_healthy(const rpc::Channel& channel, const std::vector<std::string>& addresses) {
    return comes_true([&] { return channel.healthy_replicas() == addresses; });
  }
};
ON_EACH_WIRE(Replicas);

TEST_P(Replicas, LimitsOfTheWholeServerSpanItsConnections) {
  for (const rpc::ServerOptions& options : {rpc::ServerOptions{.max_total_calls = 1}, {.max_total_bytes = 10'000}}) {
    Node node(options);
    const auto one = connect_to({node.address});
    const auto other = connect_to({node.address});
    for (int round = 0; round < 2; ++round) {
      Call held(*one, "wait", {Message(std::string(10'000, 'x'))});
      const Puppet::Request request = node.service.waiting.take();
      Call refused(*other, "x");
      EXPECT_TRUE(says(refused.outcome(), Errc::overloaded, "max_total_calls"));
      EXPECT_FALSE(refused.controller.may_have_run());
      request.done->Run();
      EXPECT_FALSE(held.outcome());
      EXPECT_EQ(Call(*other, "x").reply(), "x");
    }
  }
}

TEST_P(Replicas, ExecutorShedsACall) {
  serve(by_hand());
  const auto channel = connect_to({address});
  Call call(*channel, "x");
  const std::function<void()> task = tasks.take();
  EXPECT_EQ(error_of([&] { rpc::shed([task] { task(); }); }).code(), Errc::invalid_option);
  rpc::shed(task);
  task();
  EXPECT_TRUE(says(call.outcome(), Errc::overloaded, "shed"));
  EXPECT_TRUE(!call.controller.may_have_run() && service.calls == 0);
}

TEST_P(Replicas, RefusedCallGoesToEachReplicaOnceWithItsAttachment) {
  serve(by_hand());
  Node other({.max_total_calls = 1});
  const auto channel = connect_to({address, other.address});
  const auto filler = connect_to({other.address});
  const std::string value = random_text(100'000, 1);
  for (int shed = 0; shed < 2;) {
    Call call(*channel, "x", {Message(value)});
    ASSERT_TRUE(comes_true([&] { return call.done.signal.is_raised() || !tasks.empty(); }));
    if (!tasks.empty()) rpc::shed(tasks.take()), ++shed;
    EXPECT_EQ(call.reply(), "x");
    EXPECT_TRUE(call.controller.response_attachment().to_string() == value);
  }

  Call held(*filler, "wait");
  const Puppet::Request request = other.service.waiting.take();
  Call refused(*channel, "x");
  rpc::shed(tasks.take());
  EXPECT_EQ(refused.outcome().code(), Errc::overloaded);
  EXPECT_TRUE(!refused.controller.may_have_run() && tasks.empty());
  request.done->Run();
  EXPECT_FALSE(held.outcome());
}

TEST_P(Replicas, CallThatMayHaveRunIsNeverRepeated) {
  std::array<Node, 2> nodes;
  const auto channel = connect_to({nodes[0].address, nodes[1].address});
  std::array<Call, 2> calls{Call(*channel, "wait"), Call(*channel, "wait")};
  const Puppet::Request lost = nodes[0].service.waiting.take();
  const Puppet::Request failed = nodes[1].service.waiting.take();
  nodes[0].host.runtime.stop();
  failed.controller->fail(2004, "this is brpc's code for a refusal");
  failed.done->Run();
  for (Call& call : calls) EXPECT_TRUE(call.outcome() && call.controller.may_have_run());
  EXPECT_EQ(nodes[0].service.calls + nodes[1].service.calls, 2);
  lost.done->Run();
}

TEST_P(Replicas, CallFailsAtOnceWhileNoneIsUpAndTheChannelReconnectsByItself) {
  Node node;
  const auto channel = connect_to({node.address}, {.longest_backoff = milliseconds(20)});
  for (int round = 0; round < 2; ++round) {
    node.server.reset();
    ASSERT_TRUE(has_healthy(*channel, {}));
    Call call(*channel, "x");
    EXPECT_TRUE(call.done.signal.is_raised());
    EXPECT_TRUE(says(call.outcome(), Errc::unavailable, node.address));
    EXPECT_FALSE(call.controller.may_have_run());
    node.start();
    ASSERT_TRUE(has_healthy(*channel, {node.address}));
  }
  client_host.runtime.stop();
  EXPECT_TRUE(comes_true([&] { return Call(*channel, "x").outcome().code() == Errc::stopped; }));
}

TEST_P(Replicas, FirstCallWaitsForTheFirstAttemptsOnly) {
  Node up;
  Node down;
  down.server.reset();
  const rpc::ChannelOptions options{.connect = {.wire = GetParam()}};
  Blockade not_open_yet(up.host.runtime.background());
  rpc::Channel channel(client_host.transport, rpc::Replicas{{down.address, up.address}}, options);
  Call call(channel, "x");
  not_open_yet.release();
  EXPECT_EQ(call.reply(), "x");
  rpc::Channel hopeless(client_host.transport, rpc::Replicas{{down.address}}, options);
  EXPECT_TRUE(says(Call(hopeless, "x").outcome(), Errc::unavailable, "refused"));

  for (const auto& addresses :
       {std::vector<std::string>(), std::vector(65, up.address), std::vector<std::string>{up.address, "no port"}}) {
    EXPECT_EQ(error_of([&] { rpc::Channel(client_host.transport, rpc::Replicas{addresses}); }).code(),
              Errc::invalid_option);
  }
}

// The frozen replica's call is cancelled, so that it does not look busier than the other.
TEST_P(Replicas, FrozenReplicaIsAvoidedUntilItAnswersButASlowOneIsNot) {
  std::array<Node, 2> nodes;
  const auto channel = connect_to({nodes[0].address, nodes[1].address}, {.probe_interval = milliseconds(10)});
  Blockade frozen(nodes[0].poller());
  std::array<Call, 2> calls{Call(*channel, "wait"), Call(*channel, "wait")};
  const Puppet::Request slow = nodes[1].service.waiting.take();
  ASSERT_TRUE(has_healthy(*channel, {nodes[1].address}));
  slow.done->Run();
  ASSERT_TRUE(comes_true([&] { return calls[0].done.signal.is_raised() || calls[1].done.signal.is_raised(); }));
  for (Call& call : calls) call.controller.StartCancel();
  for (int count = 0; count < 6; ++count) {
    ASSERT_TRUE(has_healthy(*channel, {nodes[1].address}));
    EXPECT_EQ(Call(*channel, "x").reply(), "x");
  }
  frozen.release();
  nodes[0].service.waiting.take().done->Run();
  EXPECT_TRUE(has_healthy(*channel, {nodes[0].address, nodes[1].address}));
}

TEST_P(Replicas, CallWithoutADeadlineEndsIfItsServerIsFrozen) {
  Node node;
  const Host impatient(Waiting::event, {.peer_timeout = milliseconds(500)});
  rpc::Channel channel(impatient.transport, node.address, {.connect = {.timeout = kPatience, .wire = GetParam()}});
  ASSERT_TRUE(comes_true([&] { return !Call(channel, "until it is open").outcome(); }));
  const Blockade frozen(node.poller());
  EXPECT_TRUE(says(Call(channel, "x").outcome(), Errc::timed_out, "frozen"));
}

TEST_P(Replicas, DrainFinishesWhatItHasTakenAndRefusesTheRest) {
  serve(by_hand());
  const auto channel = connect_to({address});
  Call running(*channel, "wait");
  tasks.take()();
  const Puppet::Request request = service.waiting.take();
  Call queued(*channel, "large");
  const std::function<void()> task = tasks.take();

  Mailbox<Error> drained;
  const std::jthread drainer([&] { drained.put(server->drain(kPatience)); });
  ASSERT_TRUE(comes_true(
      [&] { return static_cast<bool>(error_of([&] { std::ignore = client_host.transport.connect(address, {}); })); }));
  Call late(*channel, "x");
  EXPECT_EQ(late.outcome().code(), Errc::draining);
  EXPECT_FALSE(late.controller.may_have_run());
  EXPECT_TRUE(channel->healthy_replicas().empty());

  task();
  EXPECT_EQ(queued.reply().size(), kLargeReply + 5);
  EXPECT_TRUE(drained.empty() && !request.controller->IsCanceled());
  request.controller->response_attachment() = Message(random_text(2 << 20, 1));
  request.done->Run();
  EXPECT_FALSE(drained.take());
  server_host.runtime.stop();
  EXPECT_FALSE(running.outcome());
  EXPECT_TRUE(running.controller.response_attachment().to_string() == random_text(2 << 20, 1));
}

TEST_P(Replicas, DrainThatRunsOutOfTimeCancelsTheRest) {
  Node node;
  const auto channel = connect_to({node.address});
  Call call(*channel, "wait");
  const Puppet::Request request = node.service.waiting.take();
  Mailbox<Error> in_a_callback;
  node.poller().post([&] { in_a_callback.put(node.server->drain(kPatience)); });
  EXPECT_EQ(in_a_callback.take().code(), Errc::would_deadlock);
  EXPECT_TRUE(says(node.server->drain(milliseconds(20)), Errc::timed_out, "1 calls unfinished"));
  EXPECT_TRUE(request.controller->IsCanceled());
  EXPECT_TRUE(call.outcome() && call.controller.may_have_run());
  request.done->Run();
}

TEST_P(Replicas, RollingRestartUnderLoadFailsNoCallAndRepeatsNone) {
  std::array<Node, 2> nodes;
  const std::vector addresses{nodes[0].address, nodes[1].address};
  const auto channel = connect_to(addresses, {.longest_backoff = milliseconds(20)});
  std::atomic<int> answered{0};
  const auto keep_calling = [&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++answered) ASSERT_EQ(Call(*channel, "x").reply(), "x");
  };
  {
    const std::array<std::jthread, 2> callers{std::jthread(keep_calling), std::jthread(keep_calling)};
    for (Node& node : nodes) {
      EXPECT_TRUE(comes_true([&, before = node.service.calls.load()] { return node.service.calls > before + 10; }));
      EXPECT_FALSE(node.server->drain(kPatience));
      node.start();
      EXPECT_TRUE(has_healthy(*channel, addresses));
    }
  }
  EXPECT_EQ(nodes[0].service.calls + nodes[1].service.calls, answered);
}

}  // namespace
}  // namespace cqpoll::test
