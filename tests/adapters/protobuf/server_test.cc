// A server: its executor, its limits for each connection, and its end.
#include <sys/wait.h>

#include "tests/adapters/protobuf/fixture.h"
#include "tests/support/lull.h"

namespace cqpoll::test {
namespace {

TEST_F(Rpc, ControllerOutlastsTheCallbackThatIsToldOfACancellation) {
  struct Finisher final : Closure {
    void Run() override {
      request.done->Run();
      was_cancelled.put(request.controller->IsCanceled());
    }
    Puppet::Request request{};
    Mailbox<bool> was_cancelled;
  } finisher;
  serve();
  rpc::Channel channel = connect();
  Call call(channel, "wait");
  finisher.request = service.waiting.take();
  finisher.request.controller->NotifyOnCancel(&finisher);
  call.controller.StartCancel();
  EXPECT_TRUE(finisher.was_cancelled.take());
}

TEST_F(Rpc, CallbackAfterTheReplyStillKnowsACallerThatHasLeft) {
  struct Reader final : Closure {
    void Run() override { read(); }
    std::function<void()> read;
  } reader;
  serve();
  auto channel = std::make_unique<rpc::Channel>(client_host.transport, address,
                                                rpc::ChannelOptions{.connect = {.data = std::string(100, 'x')}});
  Call call(*channel, "wait");
  const Puppet::Request request = service.waiting.take();
  reader.read = [&] {
    EXPECT_FALSE(call.outcome());
    channel.reset();
    EXPECT_TRUE(comes_true([&] { return server_host.transport.stats().connections.empty(); }));
    server_host.runtime.group().pollers()[0].synchronize();
    EXPECT_EQ(request.controller->peer_data(), std::string(100, 'x'));
  };
  request.controller->NotifyOnCancel(&reader);
  request.done->Run();
}

TEST_F(Rpc, ServerHoldsOnlySoManyBytesForAConnection) {
  serve(by_hand(), {.max_bytes = 1000});
  rpc::Channel channel = connect();
  for (int round = 0; round < 2; ++round) {
    Call large(channel, std::string(2000, 'x'));
    EXPECT_TRUE(says(Call(channel, "x").outcome(), Errc::would_block, "max_bytes"));
    tasks.take()();
    EXPECT_FALSE(large.outcome());
  }
}

TEST_F(Rpc, HandlersWaitWhileMaxBytesOfRepliesAreUnread) {
  serve(by_hand(), {.max_bytes = 3 * kLargeReply});
  rpc::Channel channel = connect();
  std::deque<Call> calls;
  std::vector<std::function<void()>> taken;
  while (calls.size() < 40) calls.emplace_back(channel, "large");
  while (taken.size() < 40) taken.push_back(tasks.take());
  Blockade client_reads_nothing(client_host.runtime.group().pollers()[0]);
  for (const auto& task : taken) task();
  EXPECT_LT(service.calls, 10);

  client_reads_nothing.release();
  while (service.calls < 40) tasks.take()();
  for (Call& call : calls) EXPECT_EQ(call.reply().size(), kLargeReply + 5);
}

TEST_F(Rpc, LateRepliesBeyondMaxBytesAreReplacedWithAnError) {
  serve(rpc::kInline, {.max_bytes = 3 * kLargeReply});
  rpc::Channel channel = connect();
  std::deque<Call> calls;
  std::vector<Puppet::Request> taken;
  while (calls.size() < 40) calls.emplace_back(channel, "wait");
  while (taken.size() < 40) taken.push_back(service.waiting.take());
  Blockade client_reads_nothing(client_host.runtime.group().pollers()[0]);
  for (const Puppet::Request& request : taken) {
    request.response->mutable_text()->resize(kLargeReply);
    request.done->Run();
  }
  client_reads_nothing.release();
  EXPECT_FALSE(calls.front().outcome());
  calls.pop_front();
  for (Call& call : calls) call.done.signal.wait();
  EXPECT_TRUE(says(calls.back().controller.error(), Errc::would_block, "max_bytes"));
  EXPECT_TRUE(calls.back().controller.may_have_run());
  EXPECT_GT(std::ranges::count_if(calls, [](const Call& call) { return call.controller.Failed(); }), 30);
}

TEST_F(Rpc, RepliesArriveThoughTheServersProgramEndsAtOnce) {
  std::optional<Host> brief(std::in_place, Waiting::event, TransportOptions{.send_queue_bytes = 100'000});
  server.emplace(brief->transport, address, std::vector<google::protobuf::Service*>{&service}, by_hand());
  address = server->address();
  rpc::Channel channel = connect();
  std::deque<Call> calls;
  std::vector<std::function<void()>> taken;
  while (calls.size() < 10) calls.emplace_back(channel, "large");
  while (taken.size() < 10) taken.push_back(tasks.take());
  Blockade most_replies_wait(client_host.runtime.group().pollers()[0]);
  for (const auto& task : std::exchange(taken, {})) task();
  server.reset();
  most_replies_wait.release();
  brief.reset();
  for (Call& call : calls) EXPECT_EQ(call.reply().size(), kLargeReply + 5);
}

TEST_F(Rpc, ReplyOfAHandlerThatTheDestructorWaitsForIsDelivered) {
  serve(by_hand());
  rpc::Channel channel = connect();
  Raise is_destroying;
  Call witness(channel, "wait");
  tasks.take()();
  const Puppet::Request request = service.waiting.take();
  request.controller->NotifyOnCancel(&is_destroying);
  Call running(channel, "block");
  const std::jthread executor(tasks.take());
  service.entered.wait();
  const std::jthread destroyer([&] { server.reset(); });
  is_destroying.signal.wait();
  service.released.raise();
  EXPECT_EQ(running.reply(), "block");
  EXPECT_TRUE(witness.outcome());
  request.done->Run();
}

TEST_F(Rpc, ExitInAHandlerDoesNotWaitForThatHandler) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  struct Quitter final : example::Echoing {
    void Echo(google::protobuf::RpcController* /*controller*/, const Text* /*request*/, Text* /*response*/,
              Closure* done) override {
      done->Run();
      std::exit(3);
    }
  };
  const auto serve_one_call = [&](const rpc::Executor& executor) {
    static Quitter quitter;
    static const rpc::Server of_the_process(server_host.transport, kAnyPort, {&quitter}, executor);
    rpc::Channel channel(client_host.transport, of_the_process.address());
    const Call call(channel, "quit");
    Signal().wait();
  };
  const rpc::Executor on_a_thread = [](std::function<void()> task) { std::thread(std::move(task)).detach(); };
  for (const rpc::Executor& executor : {rpc::Executor(rpc::kInline), on_a_thread}) {
    EXPECT_EXIT(serve_one_call(executor), testing::ExitedWithCode(3), "");
  }
}

// The child inherits a running handler, a waiting call and a queued task, and none of the threads.
TEST_F(Rpc, ForkedChildDestroysTheServerAndTheChannelWithoutWaitingOrCalling) {
  serve(by_hand());
  auto channel = std::make_unique<rpc::Channel>(client_host.transport, address);
  Call running(*channel, "block");
  const std::jthread executor(tasks.take());
  service.entered.wait();
  Call queued(*channel, "x");
  std::function<void()> task = tasks.take();
  std::optional<Lull> lull(std::in_place, std::initializer_list<const Host*>{&client_host, &server_host});

  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(kPatience.count());
    const bool is_refused = Call(*channel, "x").outcome().code() == Errc::forked;
    task = nullptr;
    server.reset();
    channel.reset();
    ::_exit(is_refused && !running.done.signal.is_raised() && !queued.done.signal.is_raised() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  service.released.raise();
  lull.reset();
  task();
  EXPECT_EQ(running.reply(), "block");
  EXPECT_EQ(queued.reply(), "x");
}

TEST_F(Rpc, CallThatExpiresOrIsDroppedInTheExecutorNeverRuns) {
  serve(by_hand());
  rpc::Channel channel = connect();
  Call cancelled(channel, "a");
  const std::function<void()> late = tasks.take();
  cancelled.controller.StartCancel();
  Call dropped(channel, "b");
  tasks.take();
  EXPECT_TRUE(says(dropped.outcome(), Errc::closed, "executor has dropped"));
  EXPECT_FALSE(dropped.controller.may_have_run());
  late();

  Call orphan(channel, "c");
  const std::function<void()> after_the_end = tasks.take();
  server.reset();
  after_the_end();
  EXPECT_TRUE(orphan.outcome());
  EXPECT_EQ(service.calls, 0);
}

std::string request_for(const std::string& method, const std::string& body) {
  return std::string{'\xc1', 0, static_cast<char>(method.size())} + std::string(13, '\0') + method + body;
}

TEST_F(Rpc, PeersBytesAreNotTrusted) {
  serve();
  const std::string unknown_number = request_for("", "").replace(1, 1, "\x01");
  const std::string number_out_of_turn = request_for("abc", "").replace(0, 2, "\xc7\x02");
  const std::string attachment_beyond_the_end =
      request_for("abc", std::string(8, '\0') + std::string(8, '\x01')).replace(0, 1, "\xd1");
  for (const std::string& nonsense : {std::string(), std::string(40, 'x'), request_for("abc", "").substr(0, 18),
                                      unknown_number, number_out_of_turn, attachment_beyond_the_end}) {
    Observer observer;
    const Connection raw = client_host.transport.connect(address, observer.handlers(), {.features = 1});
    raw.send(request_for("example.Echoing.Other", ""));
    EXPECT_TRUE(observer.next_text().ends_with("no method example.Echoing.Other"));
    raw.send(request_for("example.Echoing.Echo", "\x0a\x7f cut short"));
    EXPECT_TRUE(observer.next_text().ends_with("is no example.Text"));
    raw.send(nonsense);
    EXPECT_TRUE(observer.closed.take());
  }
  EXPECT_EQ(service.calls, 0);

  const Listener parrot = server_host.echo();
  rpc::Channel channel(client_host.transport, parrot.address());
  EXPECT_EQ(Call(channel, "x").outcome().code(), Errc::protocol_error);
}

// A method that runs on an executor is outside every poller callback. Both connections share the server's only poller,
// so the second call can finish only if the blocked method has left that poller free.
TEST_F(Rpc, HandlerThatBlocksOnAnExecutorHoldsUpNoOtherConnection) {
  serve(by_hand());
  rpc::Channel channel = connect();
  rpc::Channel other = connect();
  const std::array<std::jthread, 2> threads{std::jthread([&] { tasks.take()(); }),
                                            std::jthread([&] { tasks.take()(); })};
  Call blocked(channel, "block");
  service.entered.wait();
  EXPECT_FALSE(service.blocks_a_poller);
  EXPECT_EQ(Call(other, "progress").reply(), "progress");
  service.released.raise();
  EXPECT_EQ(blocked.reply(), "block");
}

TEST_F(Rpc, HandlerThatBlocksInlineIsCountedAsAStall) {
  serve();
  rpc::Channel channel = connect();
  Call blocked(channel, "block");
  EXPECT_TRUE(comes_true([&] { return server_host.transport.stats().pollers[0].stalls != 0; }));
  EXPECT_TRUE(service.blocks_a_poller);
  service.released.raise();
  EXPECT_EQ(blocked.reply(), "block");
}

}  // namespace
}  // namespace cqpoll::test
