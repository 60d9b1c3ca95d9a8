// Tests on machines that are small, unlike each other, or set up badly.
#include <algorithm>
#include <fstream>
#include <set>

#include "tests/support/machine.h"

namespace cqpoll::test {
namespace {

TEST(Machines, BestGidWinsWithItsReasonAndCanBeOverridden) {
  for (const auto& [table, expected] :
       {std::pair{"gid 0 = fe80::1\ngid 1 = 10.0.0.7", "GID 1 = ::ffff:10.0.0.7 (the best in the table: routable"},
        {"gid 0 = fe80::1\ngid 1 = 169.254.0.9\ngid 2 = 2001:db8::7", "GID 2"},
        {"gid 0 = 198.51.100.7\ngid 1 = 127.0.0.1", "an address of this host"},
        {"gid 0 = 10.0.0.7 v1\ngid 1 = 10.0.0.7 v2", "GID 1"},
        {"gid 0 = fe80::1\ngid 9 = 10.0.0.7", "GID 9"},
        {"link_layer = infiniband", "routes by LID"}}) {
    const Machine machine(std::string("[device a]\n[port 1]\n") + table);
    const Host host(Waiting::event);
    EXPECT_PRED2(has, host.transport.explain(), expected);
    EXPECT_TRUE(echoes(host, host.echo().address()));
    EXPECT_PRED2(has, Transport(host.runtime, {.device = "a:1:0"}).explain(), "(as asked), GID 0");
  }
}

TEST(Machines, PeersWithDifferentMtusUseTheSmaller) {
  const Machine machine("[device big]\n[device small]\n[port 1]\nmtu = 1024");
  const Host big(Waiting::event, {.device = "big"});
  const Host small(Waiting::event, {.device = "small"});
  EXPECT_TRUE(echoes(big, small.echo().address()));
  EXPECT_TRUE(echoes(small, big.echo().address()));
}

TEST(Machines, EachDeviceThatIsPassedOverHasItsReason) {
  const Machine machine(
      "[device a]\nopenable = no\n[device b]\n[port 1]\nstate = down\n[device c]\n[port 1]\nstate = down\n[port 2]");
  const std::string lines = Host(Waiting::event).transport.explain();
  for (const char* part : {"using c port 2", "a: ibv_open_device failed", "b: port 1 is not active"})
    EXPECT_PRED2(has, lines, part);
}

TEST(Machines, ConnectionsSpreadOverDevicesAndPollersAndKeepToTheirSubnet) {
  const Machine machine("[device a]\n[port 1]\ngid 0 = 10.0.1.1\n[device b]\n[port 1]\ngid 0 = 10.0.2.1");
  Observer observer;
  const Host server(Waiting::event, {.device = "all"}, 2);
  const Host client(Waiting::event, {.device = "b, a"}, 3);
  const Listener listener = server.listen(observer);
  std::set<std::string> devices;
  std::vector<Connection> connections;
  for (int i = 0; i < 4; ++i) {
    const std::string device = connections.emplace_back(client.transport.connect(listener.address(), {})).info().device;
    EXPECT_EQ(observer.opened.take().info().device, device);
    devices.insert(device);
  }
  EXPECT_EQ(devices.size(), 2);
  Mailbox<bool> shares_a_poller;
  connections[0].poller().post([&] { shares_a_poller.put(connections[1].poller().is_current()); });
  EXPECT_FALSE(shares_a_poller.take());
}

TEST(Machines, PollersPreferTheCpusNearTheDevice) {
  const int far_end = PollerGroup({.pollers = 2}).cpus().back();
  const std::filesystem::path sysfs = testing::TempDir() + "cqpoll-sysfs-" + std::to_string(::getpid());
  std::filesystem::create_directories(sysfs / "device");
  std::ofstream(sysfs / "device/local_cpulist") << far_end << '\n';
  const Machine machine("[device a]\nsysfs_path = " + sysfs.string());
  const std::vector<int> near = cpus_near_device({});
  std::filesystem::remove_all(sysfs);
  EXPECT_EQ(near, std::vector{far_end});
  EXPECT_PRED2(has, PollerGroup({.preferred_cpus = near}).explain(), "preferring " + std::to_string(far_end));
  EXPECT_TRUE(cpus_near_device({}).empty());
}

TEST(Machines, MeanestDeviceCarriesAnyMessageAndOperation) {
  for (const char* limits : {"max_srq = 0\nmax_qp_wr = 8", "max_sge = 1\nmax_inline = 0\nmax_message = 200",
                             "max_rd_atomic = 0\nmax_srq_wr = 1"}) {
    const Machine machine(std::string("[device a]\n") + limits);
    std::string near(30'000, 'n');
    std::string far = random_text(near.size(), 1);
    Mailbox<Error> outcome;
    const Host host(Waiting::event);
    const Listener listener = host.echo();
    EXPECT_TRUE(echoes(host, listener.address(), 30'000)) << limits;
    const Memory memory = host.transport.register_memory(std::as_writable_bytes(std::span(near)));
    const Exposure exposure = host.transport.expose(std::as_writable_bytes(std::span(far)), Access::read);
    const Connection connection = host.transport.connect(listener.address(), {});
    connection.read(exposure.key(), 0, memory, std::as_writable_bytes(std::span(near)),
                    [&](const Error& error) { outcome.put(error); });
    EXPECT_FALSE(outcome.take());
    EXPECT_TRUE(near == far);
  }
}

TEST(Machines, DeviceWithUselesslyShortQueuesIsRefused) {
  const Machine machine("[device a]\nmax_cqe = 4");
  EXPECT_TRUE(says(error_of([] { const Host host(Waiting::event); }), Errc::no_device, "queues are too short"));
}

TEST(Machines, SmallCompletionQueuesNeverOverrunAndAnErrorFailsOnlyItsOwn) {
  Machine machine("[device a]\nmax_cqe = 256");
  Observer observer;
  const Host server(Waiting::event, {.peer_timeout = std::chrono::hours(1)});
  const Host client(Waiting::event, {.peer_timeout = std::chrono::hours(1)});
  const Listener listener = server.echo();
  std::vector<Connection> connections;
  for (int i = 0; i < 20; ++i) connections.push_back(client.transport.connect(listener.address(), observer.handlers()));
  {
    const Blockade paused(connections[0].poller());
    for (const Connection& connection : connections) connection.send(random_text(600'000, 1));
  }
  for (int i = 0; i < 20; ++i) observer.messages.take();

  const Blockade only_the_client_polls(server.runtime.group().pollers()[0]);
  machine.fabric.inject("fail:poll_cq");
  connections[0].poller().synchronize();
  EXPECT_EQ(observer.closed.take().code(), Errc::device_failure);
  connections[0].poller().synchronize();
  EXPECT_GE(std::ranges::count_if(connections, &Connection::is_open), 18);
  for (const Connection& connection : connections) connection.abort();  // the flushes all come at once
  for (int i = 1; i < 20; ++i) observer.closed.take();
}

// The windows are opened first. Then nothing completes, so each link has as many requests as it may when all flush.
TEST(Machines, ManyLinksShareACompletionQueueThatDoesNotOverrunWhenAllAreBusy) {
  constexpr int kLinks = 30;
  Machine machine("[device a]");
  Observer observer;
  const TransportOptions options{.buffer_size = 512, .peer_timeout = std::chrono::hours(1)};
  const Host server(Waiting::event, options);
  const Host client(Waiting::event, options);
  const Listener listener = server.listen(observer);
  std::vector<Connection> connections(kLinks);
  for (Connection& each : connections) each = client.transport.connect(listener.address(), observer.handlers());
  Observer at_bystander;
  const Connection bystander = client.transport.connect(listener.address(), at_bystander.handlers());
  EXPECT_EQ(machine.fabric.live().cqs, 2U);
  for (const Connection& each : connections) {
    each.send(random_text(300'000, 1));
    observer.messages.take();
  }

  machine.fabric.inject("delay:1000s");
  for (const Connection& each : connections) each.send(random_text(300'000, 2));
  for (int turn = 0; turn < 100; ++turn) connections[0].poller().synchronize();
  machine.fabric.hold(mock::Completions::all);
  const std::uint64_t posts = machine.fabric.calls("post_send");
  {
    const Blockade no_hang_up_yet(server.runtime.background());
    for (const Connection& each : connections) each.abort();
    // Each link posts a marker behind the requests that it has flushed.
    EXPECT_TRUE(comes_true([&] { return machine.fabric.calls("post_send") >= posts + kLinks; }));
  }
  machine.fabric.release();
  for (int i = 0; i < 2 * kLinks; ++i) observer.closed.take();
  machine.fabric.heal();
  bystander.send("an overrun would have failed this link too");
  bystander.close();
  EXPECT_STREQ(at_bystander.closed.take().what(), "no error");
}

TEST(Machines, QueuePairThatCannotBeMadeFailsOnlyThatConnect) {
  Machine machine("[device a]");
  Traffic traffic(Waiting::event);
  for (const char* nth : {"1", "2"}) {  // the client's queue pair, then the server's
    machine.fabric.inject(std::string("fail:create_qp,nth=") + nth);
    EXPECT_PRED2(has, error_of([&] { return traffic.client.transport.connect(traffic.listener.address(), {}); }).what(),
                 "ibv_create_qp failed");
    EXPECT_TRUE(echoes(traffic.client, traffic.listener.address()));
  }
  traffic.expect_progress();
}

TEST(Machines, RefusedPeerCostsTheServerNoDeviceResource) {
  Machine machine("[device a]");
  Observer observer;
  const Host host(Waiting::event);
  const Listener listener = host.listen(observer, {.screen = [](auto&&...) { return "no"; }});
  EXPECT_EQ(error_of([&] { return host.transport.connect(listener.address(), {}); }).code(), Errc::refused);
  EXPECT_EQ(machine.fabric.calls("create_qp"), 1U) << "only the client makes a queue pair";
}

TEST(Machines, TinyLockedMemoryLimitIsNamedWithTheNeedAndTheRemedy) {
  Machine machine("[device a]");
  machine.fabric.inject("memlock:64K");
  const std::string line = error_of([] { Host host(Waiting::event); }).what();
  for (const char* part : {"KiB more locked memory", "limit", "ulimit -l"}) EXPECT_PRED2(has, line, part);
}

// Fails the nth call of `verb` while a host starts, connects to itself and echoes. Expects that connection on
// `backend`. Returns false if all of that takes fewer than `nth` calls, so that nothing failed.
bool expect_recovery_from_failed_call(const std::string& verb, int nth, std::string_view backend) {
  SCOPED_TRACE(verb + ", call " + std::to_string(nth));
  Machine machine("[device a]");
  machine.fabric.inject("fail:" + verb + ",nth=" + std::to_string(nth));
  Observer observer;
  const Host host(AsGiven{});  // the default options allow a fallback to TCP
  const Listener listener = host.echo();
  const Connection connection = host.transport.connect(listener.address(), observer.handlers());
  connection.send(random_text(100, 1));
  EXPECT_TRUE(observer.next_text() == random_text(100, 1));

  const bool has_fired = machine.fabric.unfired_faults().empty();
  if (!has_fired) machine.fabric.heal();  // or the fault could fire during the teardown
  const ConnectionInfo info = connection.info();
  EXPECT_EQ(info.backend, has_fired ? backend : "verbs");
  if (info.backend == "tcp") {
    EXPECT_PRED2(has, info.fallback_reason, "ibv_" + verb + " failed");
  }
  EXPECT_EQ(host.transport.connect(listener.address(), {}).info().backend, "verbs") << "on the next connection";
  return has_fired;
}

TEST(Machines, EachCreationMayFailAndLeavesNothingBehind) {
  // The transport makes a shared object again when a connection needs it, so that connection still gets the device.
  // A connection whose own queue pair cannot be set up falls back to TCP.
  for (const auto& [verb, backend] : {std::pair{"open_device", "verbs"},
                                      {"alloc_pd", "verbs"},
                                      {"reg_mr", "verbs"},
                                      {"create_comp_channel", "verbs"},
                                      {"create_cq", "verbs"},
                                      {"create_srq", "verbs"},
                                      {"post_srq_recv", "verbs"},
                                      {"create_qp", "tcp"},
                                      {"modify_qp", "tcp"}}) {
    int failed_calls = 0;
    while (expect_recovery_from_failed_call(verb, failed_calls + 1, backend)) ASSERT_LT(++failed_calls, 100) << verb;
    EXPECT_GT(failed_calls, 0) << "no fault fired in " << verb;
  }
}

TEST(Machines, EveryPairingOfBackEndsWorksOrSaysWhyNot) {
  const Machine machine("[device a]");
  for (const Backend ours : {Backend::verbs, Backend::automatic, Backend::tcp}) {
    for (const Backend theirs : {Backend::verbs, Backend::automatic, Backend::tcp}) {
      const Host server(AsGiven{{.backend = theirs}});
      const Host client(AsGiven{{.backend = ours}});
      const Listener listener = server.echo();
      const auto either_is = [&](Backend backend) { return ours == backend || theirs == backend; };
      if (either_is(Backend::verbs) && either_is(Backend::tcp)) {
        EXPECT_TRUE(says(error_of([&] { return client.transport.connect(listener.address(), {}); }), Errc::refused,
                         "requires RDMA"));
        continue;
      }
      const ConnectionInfo info = client.transport.connect(listener.address(), {}).info();
      EXPECT_EQ(info.backend, either_is(Backend::tcp) ? "tcp" : "verbs");
      EXPECT_EQ(has(info.fallback_reason, "TCP only"), ours == Backend::automatic && theirs == Backend::tcp);
      EXPECT_TRUE(echoes(client, listener.address()));
    }
  }
}

TEST(Machines, PathThatDoesNotWorkFallsBackWithNothingLostUnlessItIsRequired) {
  // The first fault cuts both directions, the second cuts only the reply, and the third stalls without any error.
  for (const char* fault : {"blackhole", "blackhole,nth=2", "delay:1000s"}) {
    Machine machine("[device a]");
    Observer observer;
    const AsGiven options{{.peer_timeout = std::chrono::milliseconds(1500)}};
    const Host server(options);
    const Host client(options);
    const Listener listener = server.echo();
    machine.fabric.inject(fault);
    const Connection connection = client.transport.start_connect(listener.address(), observer.handlers());
    connection.send("early");
    EXPECT_EQ(observer.next_text(), "early") << fault;
    EXPECT_PRED2(has, connection.info().fallback_reason, "the RDMA path does not work");
    const Host strict(Waiting::event, {.peer_timeout = std::chrono::milliseconds(200)});
    EXPECT_TRUE(error_of([&] { return strict.transport.connect(listener.address(), {}); }));
  }
}

TEST(Machines, WithNoUsableDeviceItStartsOnTcpAndSaysWhy) {
  const Machine machine("[device a]\nopenable = no");
  const Host host(AsGiven{});
  const Listener listener = host.echo();
  EXPECT_EQ(host.transport.backend(), "tcp");
  EXPECT_PRED2(has, host.transport.connect(listener.address(), {}).info().fallback_reason, "a: ibv_open_device failed");
}

}  // namespace
}  // namespace cqpoll::test
