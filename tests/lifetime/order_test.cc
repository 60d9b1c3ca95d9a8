// Destroying things in any order, and from awkward places, while the process goes on.
#include <algorithm>
#include <numeric>

#include "cqpoll/scope.h"
#include "tests/runtime/counting_source.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

using Order = OnMockInEveryMode;
IN_EVERY_WAITING_MODE(Order);

void echo(Connection& peer, Message message) { peer.send(std::move(message)); }

TEST_P(Order, AnyAtAllLeavesNothingBehind) {
  std::array<std::size_t, 5> order{};
  std::iota(order.begin(), order.end(), 0);
  int round = 0;
  do {
    if (++round % 4 != 0 && !is_exhaustive()) continue;
    std::optional<Runtime> runtime(RuntimeOptions{{group_options(GetParam())}});
    std::optional<Transport> transport(*runtime);
    Listener listener = transport->listen(kAnyPort, echo);
    Connection connection = transport->connect(listener.address(), {.on_message = echo});
    Registration registration = runtime->group().pollers()[0].add(std::make_shared<CountingSource>());
    const Message message(random_text(20'000, 2));
    connection.send(message.share());

    const std::array<std::function<void()>, 5> destroy{[&] { runtime.reset(); }, [&] { transport.reset(); },
                                                       [&] { listener = {}; }, [&] { connection = {}; },
                                                       [&] { registration = {}; }};
    for (const std::size_t next : order) std::thread(destroy[next]).join();
    ASSERT_TRUE(comes_true([&] { return fabric.live() == mock::LiveObjects{}; })) << testing::PrintToString(order);
    EXPECT_EQ(message.to_string(), random_text(20'000, 2));
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST_P(Order, StopFlushesEveryQueuePairAndTheLastOwnerFreesIt) {
  std::optional<Peers> peers(GetParam());
  const std::size_t contexts_of_one_host = fabric.live().contexts / 2;
  fabric.inject("delay:1000s");
  const std::uint64_t posts = fabric.calls("post_send");
  ASSERT_FALSE(peers->client.send(random_text(100'000, 3)));
  ASSERT_TRUE(comes_true([&] { return fabric.calls("post_send") > posts; }));
  const std::uint64_t changes = fabric.calls("modify_qp");
  ASSERT_FALSE(peers->client_host.runtime.stop());
  EXPECT_GT(fabric.calls("modify_qp"), changes);
  ASSERT_FALSE(peers->at_client.closed.empty());
  EXPECT_EQ(peers->at_client.closed.take().code(), Errc::stopped);

  peers->server_host.runtime.stop();
  const Connection last = peers->client;
  peers.reset();
  EXPECT_EQ(fabric.live().contexts, contexts_of_one_host);
}

TEST_P(Order, StopDoesNotWaitForEverForADeviceThatNeverFlushes) {
  Peers peers(GetParam());
  fabric.hold(mock::Completions::all);
  EXPECT_FALSE(peers.client_host.runtime.stop());
  EXPECT_EQ(peers.at_client.closed.take().code(), Errc::stopped);
  fabric.release();
}

TEST_P(Order, HandlerMayCloseAndDestroyItsConnectionAndStopItsRuntimeInMidBatch) {
  Signal done;
  std::optional<Host> host(GetParam());
  Listener listener = host->transport.listen(kAnyPort, [](Connection& peer, const Message&) {
    for (int i = 0; i < 20; ++i) peer.send(random_text(9000, 4));
  });
  int calls = 0;
  Connection connection;
  const auto end_everything = [&](Connection& own, const Message&) {
    ++calls;
    own.close();
    connection = {};
    listener = {};
    EXPECT_FALSE(host->runtime.stop());
    host.reset();
    done.raise();
  };
  connection = host->transport.connect(listener.address(), {.on_message = end_everything});
  const PollerHandle poller = connection.poller();
  poller.post([&] { connection.send("go"); });
  done.wait();
  EXPECT_TRUE(poller.synchronize());
  EXPECT_EQ(calls, 1);
}

TEST_P(Order, ThreadLocalsMayHoldEverything) {
  std::thread([&] {
    thread_local Message message;
    thread_local Connection connection;
    thread_local Host host(GetParam());
    thread_local const Listener listener = host.echo();
    connection = host.transport.connect(listener.address(), {});
    message.append("kept");
    EXPECT_FALSE(connection.send(message.share()));
  }).join();
}

TEST_P(Order, OneRuntimeComesAndGoesWhileAnotherLosesNothing) {
  Traffic steady(GetParam());
  for (int round = 0; round < (is_exhaustive() ? 100 : 15); ++round) {
    Observer observer;
    const Host host(GetParam());
    const Connection connection = host.transport.connect(steady.listener.address(), observer.handlers());
    connection.send("brief");
    ASSERT_EQ(observer.next_text(), "brief");
  }
  steady.expect_progress();
}

TEST_P(Order, NinePollersOnTwoCpusRunTasksAndStop) {
  PollerGroupOptions options = group_options(GetParam());
  options.pollers = 9;
  options.yield = false;
  options.cpus = PollerGroup({.pollers = 2}).cpus();
  PollerGroup group(options);
  Signal ran;
  for (const PollerHandle& poller : group.pollers()) poller.post([&] { ran.raise(); });
  for (std::size_t i = 0; i < options.pollers; ++i) ran.wait();
  EXPECT_FALSE(group.stop());
}

TEST_P(Order, ScopeClosesWhatWasOpenedInItAndLetsOutWhatIsReturned) {
  Observer kept;
  Observer closed;
  Observer at_server;
  const Host host(GetParam());
  const Listener server = host.listen(at_server);
  Listener inner_listener;
  Connection inner;
  const Connection returned = with_scope([&] {
    inner_listener = Transport(host.runtime).listen(kAnyPort, echo);
    inner = host.transport.connect(server.address(), closed.handlers());
    inner.send("parting words");
    return host.transport.connect(server.address(), kept.handlers());
  });

  EXPECT_FALSE(inner_listener.is_open());
  EXPECT_EQ(inner.send("late"), Errc::closed);
  EXPECT_EQ(at_server.next_text(), "parting words");
  EXPECT_FALSE(at_server.closed.take());
  EXPECT_TRUE(closed.closed.empty());
  EXPECT_FALSE(returned.send("still open"));
  EXPECT_EQ(at_server.next_text(), "still open");
}

TEST_P(Order, ScopeKeepsAnAdoptedHandleUntilItEnds) {
  const Host host(GetParam());
  ResourceScope scope;
  const std::string address = scope.adopt(host.echo())->address();
  const std::weak_ptr<Connection> connection = scope.adopt(host.transport.connect(address, {}));
  EXPECT_TRUE(connection.lock()->is_open());
  connection.lock()->close();
  EXPECT_TRUE(comes_true([&] { return connection.expired(); }));
  scope.close();
  EXPECT_EQ(error_of([&] { return host.transport.connect(address, {}); }).code(), std::errc::connection_refused);
}

TEST_P(Order, TransportOutlivesTheScopeThatItWasOpenedIn) {
  Observer observer;
  const auto host = with_scope([&] { return std::make_unique<Host>(GetParam()); });
  const Listener listener = host->echo();
  const Connection connection = host->transport.connect(listener.address(), observer.handlers());
  connection.send("hello");
  EXPECT_EQ(observer.next_text(), "hello");
}

}  // namespace
}  // namespace cqpoll::test
