#include "cqpoll/protobuf.h"

#include <google/protobuf/descriptor.pb.h>
#include <sys/wait.h>

#include "examples/echo_service.h"
#include "tests/support/lull.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

using example::Text;
using google::protobuf::Closure;
using std::chrono::milliseconds;

constexpr std::size_t kLargeReply = 200'000;

struct Raise final : Closure {
  void Run() override { signal.raise(); }
  Signal signal;
};

// Echoes a request at once, with two exceptions. The test itself answers the text "wait". The text "block" keeps the
// handler from returning until the test raises `released`. The reply to "large" is padded.
struct Puppet final : example::Echoing {
  struct Request {
    google::protobuf::RpcController* controller;
    Text* response;
    Closure* done;
  };

  void Echo(google::protobuf::RpcController* controller, const Text* request, Text* response, Closure* done) override {
    ++calls;
    if (request->text() == "wait") return waiting.put({controller, response, done});
    if (request->text() == "block") {
      blocks_a_poller = PollerHandle::is_any_current();
      entered.raise();
      released.wait();
    }
    if (request->text() == "large") response->mutable_text()->resize(kLargeReply);
    response->mutable_text()->append(request->text());
    done->Run();
  }

  Mailbox<Request> waiting;
  Signal entered;
  Signal released;
  std::atomic<bool> blocks_a_poller{false};
  std::atomic<int> calls{0};
};

struct Call {
  Call(rpc::Channel& channel, const std::string& text, std::optional<milliseconds> timeout = {}) {
    Text request;
    request.set_text(text);
    if (timeout) controller.set_timeout(*timeout);
    example::Echoing::Stub(&channel).Echo(&controller, &request, &response, &done);
  }
  Error outcome() {
    done.signal.wait();
    return controller.error();
  }
  std::string reply() {
    const Error error = outcome();
    return error ? error.what() : response.text();
  }

  rpc::Controller controller;
  Text response;
  Raise done;
};

struct Rpc : OnMock {
  void serve(rpc::Executor executor = rpc::kInline, const rpc::ServerOptions& options = {}) {
    server.emplace(server_host.transport, address, std::vector<google::protobuf::Service*>{&service},
                   std::move(executor), options);
    address = server->address();
  }
  rpc::Channel connect(const rpc::ChannelOptions& options = {}) const {
    return {client_host.transport, address, options};
  }
  rpc::Executor by_hand() {
    return [this](std::function<void()> task) { tasks.put(std::move(task)); };
  }

  Puppet service;
  Mailbox<std::function<void()>> tasks;
  Host client_host{Waiting::event, {.send_queue_bytes = 100'000}};
  Host server_host{Waiting::event,
                   {.max_message_size = 4 << 20, .send_queue_bytes = 100'000, .stall_after = milliseconds(400)}};
  std::string address = kAnyPort;
  std::optional<rpc::Server> server;
};

TEST_F(Rpc, CallsOfAnySizeFromSeveralThreadsShareAConnectionAndFullQueues) {
  serve();
  rpc::Channel channel = connect();
  const auto caller = [&](std::uint32_t seed) {
    std::deque<Call> calls;
    const auto text = [&](std::size_t index) { return random_text(index == 7 ? 1 << 20 : index * index * 7, seed); };
    for (std::size_t index = 0; index < 100; ++index) calls.emplace_back(channel, text(index));
    for (std::size_t index = 0; index < 100; ++index) EXPECT_TRUE(calls[index].reply() == text(index)) << index;
  };
  const std::jthread other(caller, 1);
  caller(2);
}

TEST_F(Rpc, RepliesComeInAnyOrderAndAFailureKeepsItsText) {
  serve();
  rpc::Channel channel = connect();
  Call slow(channel, "wait");
  const Puppet::Request request = service.waiting.take();
  EXPECT_EQ(Call(channel, "quick").reply(), "quick");
  Raise notified;
  request.controller->NotifyOnCancel(&notified);
  request.controller->SetFailed(std::string(10'000, '!'));
  request.done->Run();
  EXPECT_TRUE(says(slow.outcome(), Errc::call_failed, std::string(10'000, '!')));
  EXPECT_TRUE(slow.controller.may_have_run() && notified.signal.is_raised());
  EXPECT_EQ(Call(channel, "clean").reply(), "clean");
}

TEST_F(Rpc, DeadlineOrCancellationEndsTheCallOnceAndTellsTheHandler) {
  serve();
  rpc::Channel channel = connect({.timeout = std::chrono::hours(1)});
  Call(channel, "until it is open").outcome();
  for (const bool by_deadline : {true, false}) {
    Call call(channel, "wait", by_deadline ? std::optional(milliseconds(20)) : std::nullopt);
    const Puppet::Request request = service.waiting.take();
    Raise notified;
    request.controller->NotifyOnCancel(&notified);
    if (!by_deadline) call.controller.StartCancel();
    EXPECT_EQ(call.outcome().code(), by_deadline ? Errc::timed_out : Errc::cancelled);
    notified.signal.wait();
    EXPECT_TRUE(request.controller->IsCanceled());

    Call next(channel, "wait");  // reuses the previous call's slot
    const Puppet::Request second = service.waiting.take();
    call.controller.StartCancel();
    request.response->set_text("late");
    request.done->Run();
    second.response->set_text("its own");
    second.done->Run();
    EXPECT_EQ(next.reply(), "its own");
    EXPECT_FALSE(call.done.signal.is_raised() || notified.signal.is_raised());
  }
}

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

TEST_F(Rpc, UnsentCallsThatAreCancelledLeaveTheOthersInOrder) {
  serve(by_hand());
  Blockade not_open_yet(server_host.runtime.background());
  rpc::Channel channel = connect();
  std::deque<Call> calls;
  while (calls.size() < 3000) calls.emplace_back(channel, std::to_string(calls.size()));
  for (std::size_t index = calls.size(); index-- > 0;) {
    if (index % 1000 != 1) calls[index].controller.StartCancel();
  }
  not_open_yet.release();
  for (const std::size_t index : {1U, 1001U, 2001U}) {
    tasks.take()();
    EXPECT_EQ(calls[index].reply(), std::to_string(index));
  }
  Call after_the_table_has_shrunk(channel, "x");
  tasks.take()();
  EXPECT_EQ(after_the_table_has_shrunk.reply(), "x");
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

TEST_F(Rpc, ChannelConnectsAgainButNeverRepeatsACall) {
  serve();
  rpc::Channel channel = connect({.longest_backoff = milliseconds(20)});
  Call lost(channel, "wait");
  const Puppet::Request request = service.waiting.take();
  server.reset();
  EXPECT_TRUE(lost.outcome() && lost.controller.may_have_run() && request.controller->IsCanceled());
  request.done->Run();
  for (int attempt = 0; attempt < 3; ++attempt) {
    Call refused(channel, "x");
    EXPECT_EQ(refused.outcome().code(), std::errc::connection_refused);
    EXPECT_FALSE(refused.controller.may_have_run());
  }
  serve();
  EXPECT_EQ(Call(channel, "again").reply(), "again");
  EXPECT_EQ(service.calls, 2);
}

TEST_F(Rpc, CallWaitsOutTheBackOffUnlessTheRuntimeStops) {
  std::atomic<int> attempts{0};
  serve(rpc::kInline, {.listen = {.screen = [&](auto&&...) { return ++attempts, "no"; }}});
  rpc::Channel channel = connect({.first_backoff = std::chrono::hours(1), .longest_backoff = std::chrono::hours(1)});
  EXPECT_TRUE(comes_true(
      [&] { return Call(channel, "x", milliseconds(50)).outcome().code() == Errc::timed_out && attempts != 0; }));
  EXPECT_EQ(attempts, 1);
  Call waiting(channel, "x");
  client_host.runtime.stop();
  EXPECT_EQ(waiting.outcome().code(), Errc::stopped);
  EXPECT_EQ(Call(channel, "x").outcome().code(), Errc::stopped);
  server.reset();
}

TEST_F(Rpc, LimitsFailOnlyTheCallThatExceedsThem) {
  serve(rpc::kInline, {.max_calls = 1});
  rpc::Channel channel = connect({.max_calls = 2});
  for (int open = 0; open < 2; ++open)
    EXPECT_EQ(Call(channel, std::string(5 << 20, 'x')).outcome().code(), Errc::message_too_large);
  EXPECT_EQ(Call(channel, "x", milliseconds(-1)).outcome().code(), Errc::invalid_option);
  Call large(channel, "wait");
  const Puppet::Request request = service.waiting.take();
  {
    Blockade busy(server_host.runtime.group().pollers()[0]);
    Call second(channel, "x");
    EXPECT_TRUE(says(Call(channel, "x").outcome(), Errc::would_block, "the channel has"));
    busy.release();
    EXPECT_TRUE(says(second.outcome(), Errc::would_block, "the server has"));
  }
  request.response->set_text(std::string(5 << 20, 'x'));
  request.done->Run();
  EXPECT_TRUE(says(large.outcome(), Errc::message_too_large, "the reply"));
  EXPECT_EQ(Call(channel, "fine").reply(), "fine");
  EXPECT_EQ(error_of([&] { connect({.first_backoff = {}}); }).code(), Errc::invalid_option);
}

TEST_F(Rpc, ChannelThatIsDestroyedCancelsItsCallsOnBothSides) {
  serve();
  auto channel = std::make_unique<rpc::Channel>(client_host.transport, address);
  Call call(*channel, "wait");
  const Puppet::Request request = service.waiting.take();
  Raise notified;
  request.controller->NotifyOnCancel(&notified);
  channel.reset();
  EXPECT_EQ(call.outcome().code(), Errc::cancelled);
  call.controller.StartCancel();
  notified.signal.wait();
  request.done->Run();
}

TEST_F(Rpc, WaitingCallWorksButNotInACallback) {
  serve();
  rpc::Channel channel = connect();
  const auto wait_for_call = [&] {
    rpc::Controller controller;
    Text text;
    example::Echoing::Stub(&channel).Echo(&controller, &text, &text, nullptr);
    return controller.error();
  };
  EXPECT_FALSE(wait_for_call());
  Mailbox<Error> outcome;
  client_host.runtime.background().post([&] { outcome.put(wait_for_call()); });
  EXPECT_EQ(outcome.take().code(), Errc::would_deadlock);
}

std::string request_for(const std::string& method, const std::string& body) {
  return std::string{'\xc1', 0, static_cast<char>(method.size())} + std::string(13, '\0') + method + body;
}

TEST_F(Rpc, PeersBytesAreNotTrusted) {
  serve();
  for (const std::string& nonsense : {std::string(), std::string(40, 'x'), request_for("abc", "").substr(0, 18)}) {
    Observer observer;
    const Connection raw = client_host.transport.connect(address, observer.handlers());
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

TEST_F(Rpc, MessageOfTheWrongShapeFailsOnlyItsCall) {
  serve();
  rpc::Channel channel = connect();
  const auto* method = example::Echoing::descriptor()->method(0);
  google::protobuf::UninterpretedOption::NamePart with_required_fields;
  Text text;
  rpc::Controller controller;
  channel.CallMethod(method, &controller, &with_required_fields, &text, nullptr);
  EXPECT_TRUE(says(controller.error(), Errc::invalid_option, "lacks required fields"));
  controller.Reset();
  EXPECT_FALSE(controller.Failed());
  channel.CallMethod(method, &controller, &text, &with_required_fields, nullptr);
  EXPECT_TRUE(says(controller.error(), Errc::protocol_error, "the reply is no"));
  EXPECT_TRUE(controller.may_have_run());
  EXPECT_EQ(Call(channel, "next").reply(), "next");
  EXPECT_EQ(channel.info().backend, client_host.transport.backend());
}

TEST_F(Rpc, RequestMadeBeforeTheServersLimitIsKnownFailsAlone) {
  serve();
  Blockade unanswered(server_host.runtime.background());
  rpc::Channel channel = connect();
  Call too_large(channel, std::string(4 << 20, 'x'));
  Call small(channel, "small");
  unanswered.release();
  EXPECT_EQ(too_large.outcome().code(), Errc::message_too_large);
  EXPECT_EQ(small.reply(), "small");
}

TEST_F(Rpc, ImpossibleSettingsAreRefused) {
  serve();
  EXPECT_TRUE(says(error_of([&] { connect({.max_calls = 0}); }), Errc::invalid_option, "max_calls"));
  const auto serve_twice = [&] { rpc::Server(server_host.transport, kAnyPort, {&service, &service}, rpc::kInline); };
  EXPECT_TRUE(says(error_of(serve_twice), Errc::invalid_option, "only one example.Echoing"));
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
