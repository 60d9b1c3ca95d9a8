// A channel to one server: its calls, deadlines, limits and reconnection.
#include <google/protobuf/descriptor.pb.h>

#include "tests/adapters/protobuf/fixture.h"

namespace cqpoll::test {
namespace {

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

}  // namespace
}  // namespace cqpoll::test
