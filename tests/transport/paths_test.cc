// How a connection finds a path to its peer, and what the transport learns from it.
#include <set>

#include "tests/support/machine.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

std::string device(const std::string& name, const std::string& port_keys) {
  return "[device " + name + "]\n[port 1]\n" + port_keys + "\n";
}

// Each host has two NICs, and a NIC reaches only its own rail.
const std::string kRails =
    device("c1", "gid 0 = 10.0.1.1\nnetwork = 1") + device("c2", "gid 0 = 10.0.2.1\nnetwork = 2") +
    device("s1", "gid 0 = 10.0.1.2\nnetwork = 1") + device("s2", "gid 0 = 10.0.2.2\nnetwork = 2");
// The same on one subnet, where each NIC reaches all others.
const std::string kFlat = device("c1", "gid 0 = 10.0.0.1") + device("c2", "gid 0 = 10.0.0.2") +
                          device("s1", "gid 0 = 10.0.0.3") + device("s2", "gid 0 = 10.0.0.4");

// A silent path costs an eighth of this timeout.
// These tests count the QPs that the search for the first link makes, so no connection gets further rails.
AsGiven on(const std::string& devices, Backend backend = Backend::automatic) {
  return {{.backend = backend, .device = devices, .peer_timeout = milliseconds(4000), .max_rails = 1}};
}

ConnectionInfo connect(const Host& client, const Listener& listener, const ConnectOptions& options = {}) {
  return client.transport.connect(listener.address(), {}, options).info();
}

TEST(Paths, DefaultIsTheGidThatTheSocketUsesOnWhicheverDevice) {
  const Machine machine(device("a", "gid 0 = fe80::1") + device("b", "gid 0 = 10.0.0.1") +
                        device("c", "gid 0 = 10.0.1.1\ngid 4 = 127.0.0.1 v1\ngid 5 = 127.0.0.1"));
  const Host host(AsGiven{});
  const Listener listener = host.echo();
  EXPECT_EQ(host.transport.device(), "b") << "the first that has more than a link-local GID";
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(connect(host, listener).path,
              "from c:1:5 (GID ::ffff:127.0.0.1, RoCE v2) to 'c:1:5' (GID ::ffff:127.0.0.1, RoCE v2)");
  }
}

TEST(Paths, InfinibandThatComesFirstIsNotLeftForTheNicOfTheSocket) {
  const Machine machine(device("a", "link_layer = infiniband") + device("b", ""));
  const Host host(AsGiven{});
  EXPECT_EQ(connect(host, host.echo()).device, "a");
}

TEST(Paths, EveryDeviceAndGidIsConsideredBeforeTcp) {
  const std::string ib = "link_layer = infiniband";
  for (const auto& [machine_text, expected] :
       {std::pair{device("c1", ib) + device("c2", "") + device("s1", ""), "from c2:1:1"},
        {device("c1", "") + device("c2", ib) + device("s1", ib), "from c2:1:0"},
        {device("c1", "gid 0 = 10.0.0.1\ngid 1 = 2001:db8::1") + device("c2", "state = down") +
             device("s1", "gid 7 = 2001:db8::2"),
         "from c1:1:1"},
        {device("c1", "gid 0 = 10.0.0.1 v1\ngid 1 = 10.0.0.1") + device("c2", "state = down") +
             device("s1", "gid 0 = 10.0.0.2 v1"),
         "from c1:1:0"},
        {device("c1", "network = 1\n[port 2]") + device("c2", "state = down") + device("s1", ""), "from c1:2:1"}}) {
    const Machine machine(machine_text);
    for (const Backend backend : {Backend::automatic, Backend::verbs}) {
      Observer observer;
      int screened = 0;
      const Host client(on("c1,c2", backend));
      const Host server(on("s1", backend));
      const Listener listener =
          server.listen(observer, {.data = "yours", .screen = [&](auto&&...) { return ++screened, std::nullopt; }});
      const ConnectionInfo info = connect(client, listener, {.data = "mine"});
      EXPECT_PRED2(has, info.path, expected) << info.fallback_reason;
      EXPECT_EQ(std::tuple(info.peer_data, observer.opened.take().info().peer_data, screened),
                std::tuple("yours", "mine", 1));
    }
  }
}

TEST(Paths, SilentNicCostsOneProbeAndNoConnectionItsRdma) {
  for (const char* silent : {"c1", "c2", "s1", "s2"}) {
    Machine machine(kFlat);
    const Host client(on("c1,c2"));
    const Host server(on("s1,s2"));
    const Listener listener = server.echo();
    machine.fabric.inject(std::string("blackhole:") + silent);
    for (int i = 0; i < 10; ++i) EXPECT_EQ(connect(client, listener).backend, "verbs") << silent;
    EXPECT_EQ(machine.fabric.calls("create_qp"), 2 * 11U) << silent;
  }
}

TEST(Paths, SilentNicIsAvoidedForTheNextPeerToo) {
  Machine machine(kFlat);
  const Host client(on("c1,c2"));
  const Host server(on("s1"));
  machine.fabric.inject("blackhole:c1");
  std::vector<Listener> listeners;
  while (listeners.size() < 6) EXPECT_EQ(connect(client, listeners.emplace_back(server.echo())).device, "c2");
  EXPECT_EQ(machine.fabric.calls("create_qp"), 2 * 7U);
}

TEST(Paths, RailsThatLookAlikeAreFoundByTrying) {
  const Machine machine(device("c1", "gid 0 = 10.0.1.1\nnetwork = 1") + device("s1", "gid 0 = 10.0.1.2\nnetwork = 2") +
                        device("s2", "gid 0 = 10.7.7.7\nnetwork = 1"));
  const Host client(on("c1", Backend::verbs));
  const Host server(on("s1,s2", Backend::verbs));
  const Listener listener = server.echo();
  for (int i = 0; i < 3; ++i) EXPECT_PRED2(has, connect(client, listener).path, "to 's2:1:0'");
  EXPECT_EQ(machine.fabric.calls("create_qp"), 2 * 4U);
}

TEST(Paths, PathThatWasSilentIsUsedAgainAsSoonAsItWorks) {
  Machine machine(device("a", ""));
  const Host host(AsGiven{{.peer_timeout = milliseconds(2000)}});
  const Listener listener = host.echo();
  machine.fabric.inject("blackhole");
  EXPECT_PRED2(has, connect(host, listener).fallback_reason, "in 1000 ms");
  EXPECT_PRED2(has, connect(host, listener).fallback_reason, "in 250 ms");
  machine.fabric.heal();
  EXPECT_PRED2(has, connect(host, listener).path, "from a:1:1");
}

TEST(Paths, EachPeersConnectionsAreSpreadAndKeepToTheirRail) {
  const Machine machine(kRails);
  const Host client(on("c1,c2"));
  const Host server(on("s1,s2"));
  const std::array listeners{server.echo(), server.echo()};
  std::array<std::multiset<std::string>, 2> devices;
  for (std::size_t i = 0; i < 8; ++i) devices[i % 2].insert(connect(client, listeners[i % 2]).device);
  for (const auto& of_one_peer : devices) EXPECT_EQ(of_one_peer, (std::multiset<std::string>{"c1", "c1", "c2", "c2"}));
  EXPECT_EQ(machine.fabric.calls("create_qp"), 2 * 8U) << "no path failed";
}

TEST(Paths, ConnectionMayNameItsNic) {
  const Machine machine(kRails);
  const Host server(on("s1,s2"));
  const Listener listener = server.echo();
  for (const char* devices : {"", "c1,c2"}) {
    const Host client(on(devices, Backend::verbs));
    for (const char* name : {"c2", "c2:1", "c2"}) EXPECT_EQ(connect(client, listener, {.device = name}).device, "c2");
    EXPECT_TRUE(
        says(error_of([&] { connect(client, listener, {.device = "c9"}); }), Errc::no_device, "no usable 'c9'"));
  }
}

TEST(Paths, CardThatAppearsLateIsUsed) {
  for (const char* fault : {"remove:s2", "flap:s2,for=1000s"}) {
    Machine machine(kRails);
    machine.fabric.inject(fault);
    const Host server(on("s1,s2", Backend::verbs));
    const Listener listener = server.echo();
    machine.fabric.heal();
    const Host client({{.backend = Backend::verbs, .device = "c2", .peer_timeout = milliseconds(300)}});
    EXPECT_TRUE(comes_true([&] { return !error_of([&] { connect(client, listener); }); })) << fault;
  }
}

TEST(Paths, ListOfBackEndsIsTheClientsOrderOfPreference) {
  using enum Backend;
  const Machine machine("[device a]\n[device u]\napi = urma");
  const auto outcome = [](const std::vector<Backend>& ours, const std::vector<Backend>& theirs) {
    const Host client(AsGiven{{.backends = ours}});
    const Host server(AsGiven{{.backends = theirs}});
    const Listener listener = server.echo();
    std::string backend = "refused";
    const Error error = error_of([&] { backend = connect(client, listener).backend; });
    EXPECT_TRUE(!error || error.code() == Errc::refused) << error.what();
    return backend;
  };
  EXPECT_EQ(outcome({urma, verbs}, {}), "urma");
  EXPECT_EQ(outcome({verbs, urma}, {urma, verbs}), "verbs");
  EXPECT_EQ(outcome({verbs, urma}, {urma, tcp}), "urma");
  EXPECT_EQ(outcome({verbs, urma}, {tcp}), "refused");
  EXPECT_EQ(outcome({verbs, tcp}, {urma, tcp}), "tcp");
  EXPECT_EQ(outcome({tcp, verbs}, {}), "tcp");
  EXPECT_EQ(outcome({tcp, verbs}, {verbs}), "verbs");
  EXPECT_EQ(outcome({verbs, tcp, urma}, {urma, tcp}), "tcp");
  EXPECT_EQ(outcome({verbs, tcp, urma}, {urma}), "urma");
  EXPECT_EQ(outcome({tcp, verbs}, {urma}), "refused");
  EXPECT_EQ(error_of([] { Host(AsGiven{{.backends = {verbs, automatic}}}); }).code(), Errc::invalid_option);
}

TEST(Paths, SilentVerbsGivesWayToUrmaAndIsNotTriedFirstAgain) {
  Machine machine("[device a]\n[device u]\napi = urma");
  const Host host(AsGiven{{.peer_timeout = milliseconds(2000)}});
  const Listener listener = host.echo();
  machine.fabric.inject("blackhole:a");
  for (int i = 0; i < 3; ++i) EXPECT_EQ(connect(host, listener).backend, "urma");
  EXPECT_EQ(machine.fabric.calls("create_qp"), 2 * 4U);
}

TEST(Paths, VerbsIsProbedAgainIfTheServerLacksTheNextBackEnd) {
  Machine machine("[device a]\n[device u]\napi = urma");
  const Host client(AsGiven{{.peer_timeout = milliseconds(2000)}});
  const Host server(AsGiven{{.backends = {Backend::verbs, Backend::tcp}}});
  const Listener listener = server.echo();
  machine.fabric.inject("blackhole:a");
  EXPECT_EQ(connect(client, listener).backend, "tcp");
  machine.fabric.heal();
  EXPECT_EQ(connect(client, listener).backend, "verbs");
}

void expect_both_ends_and_no_death(const std::string& text) {
  for (const char* part : {"c1:1:0", "10.0.0.1", "s1:1:0", "10.0.0.3"}) EXPECT_PRED2(has, text, part);
  for (const char* word : {"dead", "died"}) EXPECT_FALSE(has(text, word)) << text;
}

TEST(Paths, ReasonForAFallbackOrAFailedConnectNamesBothEndsOnBothSides) {
  for (const char* fault : {"blackhole:s1", "status:RETRY_EXC_ERR", "fail:modify_qp,nth=3", "fail:modify_qp,nth=5"}) {
    for (const Backend backend : {Backend::automatic, Backend::verbs}) {
      SCOPED_TRACE(fault);
      Machine machine(kFlat);
      Observer observer;
      const Host client({{.backend = backend, .device = "c1", .peer_timeout = milliseconds(1000)}});
      const Host server(on("s1", backend));
      const Listener listener = server.listen(observer);
      machine.fabric.inject(fault);
      if (backend == Backend::verbs) {
        expect_both_ends_and_no_death(error_of([&] { connect(client, listener); }).what());
      } else {
        expect_both_ends_and_no_death(connect(client, listener).fallback_reason);
        expect_both_ends_and_no_death(observer.opened.take().info().fallback_reason);
      }
    }
  }
}

TEST(Paths, ReasonComesFromTheCompletionEvenIfTheDevicesEventIsFirst) {
  Machine machine(kFlat);
  Observer observer;
  const Host client({{.backend = Backend::automatic, .device = "c1", .fabric = {.ack_timeout = milliseconds(1)}}});
  const Host server(on("s1"));
  const Listener listener = server.echo();
  machine.fabric.inject("blackhole:s1");
  machine.fabric.hold(mock::Completions::all);
  const Connection connection = client.transport.start_connect(listener.address(), observer.handlers());
  ASSERT_TRUE(comes_true([&] { return machine.fabric.calls("ack_async_event") != 0; }));
  client.runtime.background().synchronize();
  for (int i = 0; i < 4; ++i) connection.poller().synchronize();
  machine.fabric.release();
  EXPECT_PRED2(has, observer.opened.take().info().fallback_reason, "retry counter exceeded");
}

TEST(Paths, PathThatBreaksLaterIsNamedOnBothSidesAndNobodyIsCalledDead) {
  Machine machine(kFlat);
  Peers peers(Waiting::event, {.device = "c1", .fabric = {.ack_timeout = milliseconds(1)}}, {.device = "s1"});
  machine.fabric.inject("blackhole:s1");
  peers.client.send("lost");
  expect_both_ends_and_no_death(peers.at_client.closed.take().what());
  const Error at_server = peers.at_server.closed.take();
  EXPECT_TRUE(says(at_server, Errc::peer_lost, "is running"));
  EXPECT_PRED2(has, at_server.what(), "retry counter exceeded");
  expect_both_ends_and_no_death(at_server.what());
}

TEST(Paths, BusyConnectionOutlastsAnOutageThatThePeerTimeoutAllows) {
  Machine machine(device("a", ""));
  Peers peers(Waiting::event);
  machine.fabric.inject("blackhole,for=2500ms");
  peers.client.send("through the outage");
  ASSERT_TRUE(comes_true([&] { return !peers.at_server.messages.empty() || !peers.at_client.closed.empty(); }));
  EXPECT_TRUE(peers.at_client.closed.empty());
}

TEST(Paths, PartitionAndMtuSettingsMakeAFabricUsable) {
  const Machine machine(
      device("a", "link_layer = ib\npkey 0 = 0x7fff\npkey 1 = 0x0005\npkey 2 = 0x8005\nswitch_mtu = 1024"));
  const Host plain(Waiting::event, {.peer_timeout = milliseconds(200)});
  EXPECT_TRUE(error_of([&] { connect(plain, plain.echo()); }));
  const Host server(Waiting::event, {.fabric = {.pkey = 5}});
  EXPECT_TRUE(echoes(Host(Waiting::event, {.fabric = {.pkey = 5, .mtu = 1024}}), server.echo().address()));
  EXPECT_TRUE(
      says(error_of([] { Host(Waiting::event, {.fabric = {.pkey = 6}}); }), Errc::no_device, "partition 0x0006"));
  EXPECT_TRUE(says(error_of([] { Host(Waiting::event, {.fabric = {.mtu = 1500}}); }), Errc::invalid_option, "1024"));
}

}  // namespace
}  // namespace cqpoll::test
