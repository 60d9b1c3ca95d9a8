// Connections with several rails, and what they survive.
#include <sys/mman.h>

#include "tests/support/machine.h"
#include "tests/transport/batches.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

// The client has the NICs c0, c1 and so on, and the server s0, s1 and so on. Each entry is the rest of a NIC's section.
std::string machine_of(const std::vector<std::string>& clients, const std::vector<std::string>& servers) {
  std::string text;
  for (const auto& [side, sections] : {std::pair{"c", &clients}, {"s", &servers}}) {
    for (std::size_t nic = 0; nic < sections->size(); ++nic) {
      text += "[device " + (side + std::to_string(nic)) + "]\n" + (path_has("urma") ? "api = urma\n" : "") +
              (*sections)[nic] + "\n";
    }
  }
  return text;
}

const std::string kFirstSwitch = "[port 1]\nnetwork = 0";
const std::string kSecondSwitch = "[port 1]\nnetwork = 1";
const std::string kTwoRails = machine_of({kFirstSwitch, kSecondSwitch}, {kFirstSwitch, kSecondSwitch});

TransportOptions on_devices(const char* devices, milliseconds rail_timeout) {
  return {
      .device = devices, .send_queue_bytes = 1 << 30, .peer_timeout = milliseconds(8000), .rail_timeout = rail_timeout};
}

struct RailPeers : Peers {
  explicit RailPeers(milliseconds rail_timeout = milliseconds(100), const char* of_client = "c0,c1",
                     const char* of_server = "s0,s1")
      : Peers(Waiting::event, on_devices(of_client, rail_timeout), on_devices(of_server, rail_timeout)) {}
  ~RailPeers() { client_host.runtime.stop(); }

  static std::string rails_up(const Connection& connection, bool is_server) {
    std::vector<std::string> names;
    for (const RailStats& rail : connection.stats().rails) {
      const std::string own = rail.device.substr(0, 2);
      const std::string peers = rail.peer_device.substr(0, 2);
      if (rail.is_up) names.push_back(is_server ? peers + own + " " : own + peers + " ");
    }
    std::ranges::sort(names);
    return std::accumulate(names.begin(), names.end(), std::string());
  }
  testing::AssertionResult come_to_have(const std::string& rails) const {
    const bool has_them = comes_true(
        [&] { return !client.is_open() || (rails_up(client, false) == rails && rails_up(server, true) == rails); });
    return testing::AssertionResult(has_them && client.is_open())
           << "up: " << rails_up(client, false) << client.stats().first_error.what();
  }
  std::uint64_t bytes_on(const std::string& device) const {
    std::uint64_t bytes = 0;
    for (const RailStats& rail : client.stats().rails) bytes += rail.device == device + ":1" ? rail.bytes : 0;
    return bytes;
  }
};

TEST(Rails, PairsThatReachEachOtherAreFoundAndShareABatch) {
  const Machine machine(machine_of({kFirstSwitch, kSecondSwitch, "[port 1]\nnetwork = 2"},
                                   {kFirstSwitch, "[port 1]\nnetwork = 3", kSecondSwitch}));
  RailPeers peers(milliseconds(100), "c0,c1,c2", "s0,s1,s2");
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s2 "));
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 512);
  ASSERT_FALSE(pages.write(peers.client, pages.batch("written")));
  EXPECT_EQ(peers.at_server.next_text(), "written");
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
  EXPECT_TRUE(peers.bytes_on("c0") != 0 && peers.bytes_on("c1") != 0);
}

TEST(Rails, OneNicServesSeveralOfThePeer) {
  const Machine machine(machine_of({"", ""}, {"", ""}));
  EXPECT_TRUE(RailPeers(milliseconds(1000), "c0").come_to_have("c0s0 c0s1 "));
  EXPECT_TRUE(RailPeers(milliseconds(1000), "c0,c1", "s1").come_to_have("c0s1 c1s1 "));
}

TEST(Rails, ConnectionWithOneRailHasOneQueuePairUntilItsFirstBatch) {
  Machine machine(kTwoRails);
  TransportOptions limited = on_devices("s0,s1", milliseconds(100));
  limited.max_rails = 1;
  for (const auto& [client, server] :
       {std::pair{on_devices("c0", milliseconds(100)), on_devices("s0", milliseconds(100))},
        {on_devices("c0,c1", milliseconds(100)), limited}}) {
    Peers peers(Waiting::event, client, server);
    const std::uint64_t made = machine.fabric.calls("ibv_create_qp");
    peers.client.send("alone");
    EXPECT_EQ(peers.at_server.next_text(), "alone");
    EXPECT_EQ(machine.fabric.live().qps, 2);
    Scattered pages(peers.client_host.transport, peers.server_host.transport, 3);
    ASSERT_FALSE(pages.write(peers.client, pages.batch()));
    EXPECT_TRUE(pages.succeeds());
    EXPECT_GE(machine.fabric.calls("ibv_create_qp"), made + 2);
    EXPECT_EQ(peers.client.stats().rails.size(), 1);
  }
}

TEST(Rails, SmallBatchesTakeTheNicOfTheMemorysNode) {
  if (path_has("urma")) GTEST_SKIP() << "it takes no GPU memory, whose node is the one that a test can choose";
  const Machine machine(machine_of({"numa_node = 1000", ""}, {"", ""}));
  RailPeers peers(milliseconds(1000));
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 16);
  for (const auto& [node, near] : {std::pair{0, "c1"}, {1000, "c0"}}) {
    pages.memory = peers.client_host.transport.register_gpu_memory(
        {.size = pages.near.size(), .pointer = pages.near.data(), .numa_node = node});
    ASSERT_FALSE(pages.write(peers.client, pages.batch()));
    EXPECT_TRUE(pages.succeeds());
    EXPECT_EQ(peers.bytes_on(near), 16 * PagedText::kPage);
  }
}

// The first rail also has the messages, and so the notice.
struct LostRail : testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Rails, LostRail,
                         testing::Values("blackhole:c0", "blackhole:s1", "flap:s0,for=1000s", "remove:c0", "remove:s0"),
                         [](const auto& fault) { return std::string(fault.param, 4) + std::to_string(fault.index); });

TEST_P(LostRail, BatchGoesOnWithEveryByteRightAndOneNotice) {
  for (const auto start : {&Scattered::write, &Scattered::read}) {
    Machine machine(kTwoRails);
    RailPeers peers;
    ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
    Scattered pages(peers.client_host.transport, peers.server_host.transport, 1000);
    machine.fabric.inject(GetParam() + std::string(",nth=300"));
    ASSERT_FALSE((pages.*start)(peers.client, pages.batch("landed")));
    ASSERT_TRUE(pages.succeeds());
    EXPECT_EQ(peers.at_server.next_text(), "landed");
    EXPECT_TRUE(pages.are_sides_equal());
    EXPECT_TRUE(comes_true([&] { return peers.client.stats().traffic.rail_failures != 0; }));

    const std::string before = pages.far.text();
    pages.change_near_side();
    machine.fabric.heal();
    EXPECT_TRUE(peers.come_to_have("c0s0 c1s1 "));
    peers.client.close();
    EXPECT_FALSE(peers.at_client.closed.take());
    EXPECT_FALSE(peers.at_server.closed.take());
    EXPECT_TRUE(peers.at_server.messages.empty() && pages.far.text() == before);
  }
}

// The failed write might still be in the network. Only the peer can make sure that it never lands.
TEST(Rails, WriteIsDoneAgainOnlyWhenThePeerHasDestroyedItsLink) {
  Machine machine(kTwoRails);
  RailPeers peers(milliseconds(2000));
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 1);
  ASSERT_FALSE(pages.read(peers.client, pages.batch("quiet now")));
  ASSERT_TRUE(pages.succeeds());
  peers.at_server.next_text();
  pages.change_near_side();

  Blockade stuck(peers.server.poller());
  const std::uint64_t destroyed = machine.fabric.calls("ibv_destroy_qp");
  peers.client.poller().synchronize();
  machine.fabric.inject("status:RETRY_EXC_ERR");
  ASSERT_FALSE(pages.write(peers.client, pages.batch()));
  ASSERT_TRUE(comes_true([&] { return machine.fabric.calls("ibv_destroy_qp") > destroyed; }));
  Scattered other(peers.client_host.transport, peers.server_host.transport, 1);
  for (int turn = 0; turn < 20; ++turn) {
    ASSERT_FALSE(other.read(peers.client, other.batch()));
    EXPECT_TRUE(other.succeeds());
  }
  EXPECT_TRUE(pages.outcomes.empty() && !pages.are_sides_equal());
  stuck.release();
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
}

// The write that timed out might still land, and must not undo the later one.
TEST(Rails, LaterWriteWaitsUntilThePeerHasDestroyedTheLinkOfAnAbandonedOne) {
  Machine machine(kTwoRails);
  RailPeers peers(milliseconds(2000));
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 1);
  ASSERT_FALSE(pages.read(peers.client, pages.batch("quiet now")));
  ASSERT_TRUE(pages.succeeds());
  peers.at_server.next_text();

  Blockade stuck(peers.server.poller());
  const std::uint64_t destroyed = machine.fabric.calls("ibv_destroy_qp");
  peers.client.poller().synchronize();
  machine.fabric.inject("status:RETRY_EXC_ERR");
  std::stop_source cancel;
  Batch abandoned = pages.batch();
  abandoned.cancel = cancel.get_token();
  ASSERT_FALSE(pages.write(peers.client, std::move(abandoned)));
  ASSERT_TRUE(comes_true([&] { return machine.fabric.calls("ibv_destroy_qp") > destroyed; }));
  cancel.request_stop();
  EXPECT_EQ(pages.outcomes.take().code(), Errc::cancelled);

  pages.change_near_side();
  ASSERT_FALSE(pages.write(peers.client, pages.batch()));
  for (int turn = 0; turn < 100; ++turn) peers.client.poller().synchronize();
  EXPECT_TRUE(pages.outcomes.empty() && !pages.are_sides_equal());
  stuck.release();
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
}

TEST(Rails, NoticeWaitsUntilThePeerHasSeenEachRailsWrites) {
  const Machine machine(kTwoRails);
  RailPeers peers(milliseconds(2000));
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  Scattered noticed(peers.client_host.transport, peers.server_host.transport, 1);
  Scattered marker(peers.client_host.transport, peers.server_host.transport, 1);
  Blockade stuck(peers.server.poller());
  ASSERT_FALSE(noticed.write(peers.client, noticed.batch("landed")));
  Batch late = marker.batch("must not come");
  late.timeout = milliseconds(50);
  ASSERT_FALSE(marker.write(peers.client, std::move(late)));
  EXPECT_EQ(marker.outcomes.take().code(), Errc::timed_out);
  EXPECT_TRUE(noticed.outcomes.empty());
  stuck.release();
  EXPECT_TRUE(noticed.succeeds());
  EXPECT_EQ(peers.at_server.next_text(), "landed");
}

// Each side sends numbered messages on two streams, and the client writes a counter before some of its own.
TEST(Rails, MessagesAndOrderedWritesSurviveOnceEachAndInOrder) {
  for (std::uint32_t seed = 1; seed <= (is_exhaustive() ? 200U : 8U); ++seed) {
    SCOPED_TRACE(seed);
    Machine machine(kTwoRails, seed % 2 == 0 ? std::optional(seed) : std::nullopt);
    RailPeers peers;
    ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
    Scattered pages(peers.client_host.transport, peers.server_host.transport, 100, 64);
    std::minstd_rand random(seed);
    const auto text_of = [](int number) {
      return std::to_string(number) + " " + random_text(number % 9 == 0 ? 40'000 : 50, 3);
    };
    if (seed % 4 == 3) peers.server.pause();
    static constexpr std::array kFaults{"blackhole:c0", "remove:s0", "blackhole:s0", "remove:c0", "flap:c0,for=1000s"};
    machine.fabric.inject(kFaults[seed % kFaults.size()] +
                          (",nth=" + std::to_string(2 + random() % (seed % 4 == 3 ? 8 : 60))));
    for (int number = 0; number < 100; ++number) {
      const auto part = pages.near.bytes().subspan(64 * static_cast<std::size_t>(number), 64);
      if (number % 10 == 0) {
        ASSERT_FALSE(
            peers.client.write(pages.key, 64 * static_cast<std::size_t>(number), pages.memory, part, pages.noted()));
      }
      for (const Connection* side : {&peers.client, &peers.server})
        ASSERT_FALSE(side->send_on(number % 2, Message(text_of(number))));
    }
    EXPECT_TRUE(comes_true([&] { return peers.server.stats().traffic.message_failovers != 0; }));
    peers.client.close();
    peers.server.resume();
    for (Observer* observer : {&peers.at_server, &peers.at_client}) {
      std::array next{0, 1};
      for (int count = 0; count < 100; ++count) {
        const std::string text = observer->next_text();
        const int number = std::stoi(text);
        ASSERT_TRUE(text == text_of(std::exchange(next.at(number % 2), number + 2))) << number;
        const std::size_t offset = 64 * static_cast<std::size_t>(number);
        EXPECT_TRUE(observer != &peers.at_server || number % 10 != 0 ||
                    std::memcmp(&pages.near[offset], &pages.far[offset], 64) == 0);
      }
      const Error error = observer->closed.take();
      EXPECT_TRUE(!error && observer->messages.empty()) << error.what();
    }
    for (int count = 0; count < 10; ++count) EXPECT_TRUE(pages.succeeds());
  }
}

TEST(Rails, StandInGoesWhenTheFailedNicIsBack) {
  Machine machine(machine_of({"", ""}, {"", ""}));
  RailPeers peers;
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  machine.fabric.inject("remove:s1");
  EXPECT_TRUE(peers.come_to_have("c0s0 c1s0 "));
  machine.fabric.heal();
  EXPECT_TRUE(comes_true([&] {
    const std::string rails = RailPeers::rails_up(peers.client, false);
    return rails == "c0s0 c1s1 " || rails == "c0s1 c1s0 ";
  }));
}

TEST(Rails, StaleKeyOnAllRailsLeavesTheConnectionWhole) {
  const Machine machine(kTwoRails);
  RailPeers peers(milliseconds(2000));
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  Scattered evicted(peers.client_host.transport, peers.server_host.transport, 300);
  evicted.exposure.revoke();
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 300);
  for (int round = 0; round < 5; ++round) {
    pages.change_near_side();
    ASSERT_FALSE(pages.read(peers.client, pages.batch()));
    ASSERT_FALSE(evicted.write(peers.client, evicted.batch()));
    EXPECT_EQ(evicted.outcomes.take().code(), Errc::access_denied);
    EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
  }
  EXPECT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  for (const Connection* side : {&peers.client, &peers.server}) {
    EXPECT_EQ(side->stats().traffic.rail_failures + side->stats().traffic.message_failovers, 0);
  }
}

// The port is slow, so the server has a slice in flight whenever a stale key ends the lane.
TEST(Rails, OneSidesStaleKeysDoNotFailTheOthersBatch) {
  Machine machine(machine_of({"[port 1]\nbandwidth = 4M"}, {""}));
  RailPeers peers(milliseconds(2000), "c0", "s0");
  Scattered pages(peers.server_host.transport, peers.client_host.transport, 1, 1 << 20);
  std::deque<Scattered> evicted;
  for (int key = 0; key < 40; ++key)
    evicted.emplace_back(peers.client_host.transport, peers.server_host.transport, 1, 8).exposure.revoke();
  ASSERT_FALSE(pages.write(peers.server, pages.batch()));
  for (Scattered& each : evicted) {
    ASSERT_FALSE(each.write(peers.client, each.batch()));
    EXPECT_EQ(each.outcomes.take().code(), Errc::access_denied);
  }
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());

  const std::uint64_t made = machine.fabric.calls("ibv_create_qp");
  Blockade together(peers.client.poller());
  for (int count = 0; count < 100; ++count) ASSERT_FALSE(evicted[0].write(peers.client, evicted[0].batch()));
  together.release();
  for (int count = 0; count < 100; ++count) EXPECT_EQ(evicted[0].outcomes.take().code(), Errc::access_denied);
  EXPECT_LE(machine.fabric.calls("ibv_create_qp"), made + 4) << "one key ends one lane, however many batches have it";
}

TEST(Rails, PeerThatNeverDestroysItsLinkFailsTheConnection) {
  if (path_has("urma") || path_has("own")) GTEST_SKIP() << "it takes seconds, and does not depend on the device";
  Machine machine(kTwoRails);
  Peers peers(Waiting::event, {.device = "c0", .peer_timeout = milliseconds(1000), .rail_timeout = milliseconds(40)},
              {.device = "s0"});
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 1);
  ASSERT_FALSE(pages.read(peers.client, pages.batch()));
  ASSERT_TRUE(pages.succeeds());
  machine.fabric.inject("delay:5s,call=ibv_destroy_qp,nth=2");
  Blockade second(peers.server.poller());
  const std::uint64_t destroyed = machine.fabric.calls("ibv_destroy_qp");
  machine.fabric.inject("status:RETRY_EXC_ERR");
  ASSERT_FALSE(pages.write(peers.client, pages.batch()));
  ASSERT_TRUE(comes_true([&] { return machine.fabric.calls("ibv_destroy_qp") > destroyed; }));
  second.release();
  EXPECT_TRUE(says(pages.outcomes.take(), Errc::timed_out, "has not destroyed its end"));
}

TEST(Rails, ConnectionFailsWithItsLastRail) {
  Machine machine(kTwoRails);
  RailPeers peers;
  ASSERT_TRUE(peers.come_to_have("c0s0 c1s1 "));
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 1000);
  machine.fabric.inject("remove:c0");
  ASSERT_TRUE(peers.come_to_have("c1s1 "));
  machine.fabric.inject("remove:c1,nth=200");
  ASSERT_FALSE(pages.write(peers.client, pages.batch("must not come")));
  EXPECT_EQ(pages.outcomes.take().code(), Errc::device_failure);
  EXPECT_EQ(peers.at_client.closed.take().code(), Errc::device_failure);
  EXPECT_TRUE(peers.at_server.closed.take());
  EXPECT_TRUE(peers.at_server.messages.empty());
}

TEST(Rails, DeadlineGivesTheMemoryBackThoughTheOnlyRailIsSilent) {
  Machine machine(kTwoRails);
  RailPeers peers(milliseconds(100), "c0", "s0");
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 200);
  ASSERT_FALSE(pages.read(peers.client, pages.batch()));
  ASSERT_TRUE(pages.succeeds());
  const std::string before = pages.far.text();
  machine.fabric.inject("blackhole:c0");
  Batch batch = pages.batch("must not come");
  batch.timeout = milliseconds(30);
  ASSERT_FALSE(pages.write(peers.client, std::move(batch)));
  EXPECT_TRUE(says(pages.outcomes.take(), Errc::timed_out, "its timeout"));
  pages.change_near_side();
  machine.fabric.heal();
  ASSERT_FALSE(pages.read(peers.client, pages.batch("read")));
  EXPECT_TRUE(pages.succeeds());
  EXPECT_EQ(peers.at_server.next_text(), "read");
  EXPECT_TRUE(pages.far.text() == before);
}

TEST(Rails, BatchIsEmulatedIfNoRailCanBeMade) {
  Machine machine(kTwoRails);
  TransportOptions options{.device = "c0", .peer_timeout = milliseconds(1000)};
  Peers peers(Waiting::event, options, {.device = "s0"});
  machine.fabric.inject("fail:create_qp,times=all");
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 3);
  ASSERT_FALSE(pages.write(peers.client, pages.batch()));
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
  EXPECT_EQ(peers.client.stats().traffic.emulated_operations, 1);
}

// The device may not write to memory that was mapped read-only, so each attempt fails its lane.
TEST(Rails, BatchThatFailsOneLaneAfterAnotherEnds) {
  if (path_has("urma")) GTEST_SKIP() << "it does not register such memory";
  Machine machine(kTwoRails);
  RailPeers peers(milliseconds(2000), "c0", "s0");
  Scattered pages(peers.client_host.transport, peers.server_host.transport, 1, 8);
  ASSERT_EQ(::mprotect(pages.near.data(), pages.near.size(), PROT_READ), 0);
  pages.memory = peers.client_host.transport.register_memory(pages.near.bytes());
  ASSERT_EQ(::mprotect(pages.near.data(), pages.near.size(), PROT_READ | PROT_WRITE), 0);
  ASSERT_FALSE(pages.read(peers.client, pages.batch()));
  EXPECT_TRUE(says(pages.outcomes.take(), Errc::device_failure, "protection"));
  EXPECT_FALSE(machine.fabric.take_misuses().empty());
  ASSERT_FALSE(pages.write(peers.client, pages.batch("written")));
  EXPECT_TRUE(pages.succeeds());
  EXPECT_EQ(peers.at_server.next_text(), "written");
}

}  // namespace
}  // namespace cqpoll::test
