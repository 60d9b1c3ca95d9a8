// URMA between the nodes of a cluster, on the udma profile. Each device stands for a node.
#include "tests/support/machine.h"
#include "tests/urma/urma_fixture.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

// a and b share a cable, and c is nobody's neighbour. The primary EID is not the first.
const std::string kCluster = R"(
[device a]
vendor = udma
[port 1]
eid 0 = fd00::a:1 cable 1
eid 1 = fd00::a primary
[device b]
vendor = udma
[port 1]
eid 0 = fd00::b:1 cable 1
eid 1 = fd00::b primary
[device c]
vendor = udma
[port 1]
eid 0 = fd00::c:1 cable 2
eid 1 = fd00::c primary
[device bonding_dev_a]
vendor = udma
[device bonding_dev_c]
vendor = udma
)";

AsGiven node(const std::string& devices, UrmaSettings urma = {}) {
  return {{.backend = Backend::urma, .device = devices, .peer_timeout = milliseconds(4000), .urma = urma}};
}

// A socket to 127.0.0.2 comes from 127.0.0.1, so the listener counts as another host.
Listener remote_echo(const Host& host) {
  return host.transport.listen("127.0.0.2:0", [](Connection& peer, Message message) { peer.send(std::move(message)); });
}

std::string path_between(const AsGiven& ours, const AsGiven& theirs) {
  const Host client(ours);
  const Host server(theirs);
  const Listener listener = remote_echo(server);
  EXPECT_TRUE(echoes(client, listener.address()));
  return client.transport.connect(listener.address(), {}).info().path;
}

TEST(Cluster, DefaultBetweenHostsIsRmOverCtpAndFindsThePrimaryEid) {
  const Machine machine(kCluster);
  EXPECT_EQ(path_between(node("a"), node("c")),
            "from a:1:1 (EID fd00::a, RM over CTP) to 'c:1:1' (EID fd00::c, RM over CTP)");
  EXPECT_PRED2(has, path_between(node("a"), node("b")), "RM over CTP");
}

TEST(Cluster, DefaultOnOneHostIsRcOverRtp) {
  const Machine machine(kCluster);
  const Host host(node("bonding_dev_a,a"));
  const Listener listener = host.echo();
  EXPECT_PRED2(has, host.transport.connect(listener.address(), {}).info().path,
               "from a:1:0 (EID fd00::a:1, RC over RTP)");
}

TEST(Cluster, PathModeAndPriorityCanBeChosenOnEitherSide) {
  using Path = UrmaSettings::Path;
  using Mode = UrmaSettings::Mode;
  const Machine machine(kCluster);
  EXPECT_PRED2(has, path_between(node("a", {Path::rtp}), node("b")), "RC over RTP");
  EXPECT_PRED2(has, path_between(node("a"), node("b", {Path::rtp})), "RC over RTP");
  EXPECT_PRED2(has, path_between(node("a", {Path::rtp, Mode::rm}), node("b")), "RM over RTP");
  EXPECT_PRED2(has, path_between(node("a:1:1", {Path::ctp, Mode::rc}), node("c")), "RC over CTP");
  EXPECT_PRED2(has, path_between(node("a", {.priority = 2}), node("b")), "RC over RTP");
  AsGiven by_level = node("a");
  by_level.options.fabric.service_level = 6;
  EXPECT_PRED2(has, Host(by_level).transport.explain(), "RM over CTP at priority 6\n");
  EXPECT_TRUE(says(error_of([] { Host(node("a", {.priority = 3})); }), Errc::no_device, "priority"));
}

TEST(Cluster, RtpReachesOnlyTheNeighbour) {
  const Machine machine(kCluster);
  const Host client(node("a", {UrmaSettings::Path::rtp}));
  const Host server(node("c"));
  const Listener listener = remote_echo(server);
  const Error error = error_of([&] { return client.transport.connect(listener.address(), {}); });
  for (const char* part : {"urma_bind_jetty failed", "fd00::a:1", "fd00::c:1"}) EXPECT_PRED2(has, error.what(), part);
}

TEST(Cluster, BondingDevicesCarryMessagesAndLeaveOperationsToThePeersPoller) {
  const Machine machine(kCluster, 3);  // under chaos, a bonding device refuses to delete a jetty at first
  const PagedText near(std::string(PagedText::kPage, ' '));
  const PagedText far(random_text(near.size(), 1));
  Mailbox<Error> outcome;
  const Host client(node("bonding_dev_a"));
  const Host server(node("c,bonding_dev_c"));
  const Listener listener = remote_echo(server);
  EXPECT_TRUE(echoes(client, listener.address()));
  const Connection connection = client.transport.connect(listener.address(), {});
  EXPECT_PRED2(has, connection.info().path, "to 'bonding_dev_c:1:0' (bonding EID");
  const Memory memory = client.transport.register_memory(near.bytes());
  const Exposure exposure = server.transport.expose(far.bytes(), Access::read);
  connection.read(exposure.key(), 0, memory, near.bytes(), [&](const Error& error) { outcome.put(error); });
  EXPECT_FALSE(outcome.take());
  EXPECT_EQ(near.text(), far.text());
  EXPECT_EQ(connection.stats().traffic.emulated_operations, 1U);
  EXPECT_EQ(machine.fabric.calls("import_seg"), 0U);
}

TEST(Cluster, BondingDeviceIsTheDefaultForAnotherHost) {
  const Machine machine(kCluster);
  EXPECT_PRED2(has, path_between(node(""), node("c,bonding_dev_c")), "from bonding_dev_a");
}

// udma may not retry a send that finds no receive.
TEST(Cluster, IncastOnAStalledServerEndsNoConnection) {
  const Machine machine("[device a]\nvendor = udma");
  Observer at_server;
  const Host client(AsGiven{{.backend = Backend::urma}});
  const Host server(AsGiven{{.backend = Backend::urma}});
  const Listener listener = server.listen(at_server);
  std::vector<Connection> connections;
  while (connections.size() < 50) {
    connections.push_back(client.transport.connect(listener.address(), {}));
    connections.back().send("so that it has its credits");
    at_server.messages.take();
  }
  {
    const Blockade stalled(server.runtime.group().pollers()[0]);
    for (const Connection& connection : connections) connection.send(random_text(20'000, 1));
    for (int i = 0; i < 2; ++i) connections[0].poller().synchronize();
  }
  for (std::size_t i = 0; i < connections.size(); ++i) at_server.messages.take();
  EXPECT_TRUE(at_server.closed.empty());
}

// The profile reports any use of a record that a later listing has freed.
TEST(Cluster, RemovedDeviceIsLookedUpAgainAndComesBack) {
  Machine machine("[device a]\nvendor = udma\n[device b]\nvendor = udma");
  const Host host(node("a"));
  const Listener listener = host.echo();
  machine.fabric.inject("remove:a");
  urma_device_t* other = urma_device();
  ASSERT_STREQ(other->name, "b");
  EXPECT_EQ(error_of([&] { return host.transport.connect(listener.address(), {}); }).code(), Errc::no_device);
  machine.fabric.heal();
  EXPECT_TRUE(echoes(host, listener.address()));
}

TEST(UdmaProfile, ReportsADeadPortAsActiveAndFreesARemovedDevice) {
  UrmaFabric machine({.machine = "[device a]\nvendor = udma\n[device b]\nvendor = udma"});
  urma_device_t* device = urma_device();
  urma_device_attr_t attributes{};
  machine.fabric.inject("flap:a,for=1000s");
  ASSERT_EQ(urma_query_device(device, &attributes), URMA_SUCCESS);
  EXPECT_EQ(attributes.port_attr[0].state, URMA_PORT_ACTIVE);
  machine.fabric.inject("remove:a");
  urma_device();
  EXPECT_NE(urma_query_device(device, &attributes), URMA_SUCCESS);
  EXPECT_TRUE(machine.was_told("freed this record"));
}

}  // namespace
}  // namespace cqpoll::test
