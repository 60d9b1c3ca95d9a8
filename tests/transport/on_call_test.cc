// What the statistics tell whoever is on call, and how the pings behind them are spread.
#include <fstream>

#include "tests/support/machine.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

TEST(OnCall, RoundTripIsKnownFromTheOpeningAndFollowsABusyConnection) {
  Machine machine("[device a]");
  Peers peers(Waiting::event, {.peer_timeout = milliseconds(2000)});
  EXPECT_GT(peers.client.stats().round_trip.count(), 0);
  EXPECT_GT(peers.server.stats().round_trip.count(), 0);
  machine.fabric.inject("delay:40ms");
  EXPECT_TRUE(comes_true([&] {
    peers.server.send("so that the client never hears silence");
    peers.at_client.messages.take();
    return peers.client.stats().round_trip >= milliseconds(80);
  }));
}

TEST(OnCall, QueuedBytesAndRefusalsAreCounted) {
  const Machine machine("[device a]");
  Peers peers(Waiting::event, {.send_queue_bytes = 1 << 20});
  {
    const Blockade stuck(peers.client.poller());
    while (!peers.client.send(random_text(100'000, 1))) continue;
    EXPECT_GE(peers.client.stats().queued_bytes, 1U << 20);
    EXPECT_EQ(peers.client_host.transport.stats().traffic.refused_sends, 1U);
  }
  EXPECT_TRUE(comes_true([&] { return peers.client.stats().queued_bytes == 0; }));

  const Listener picky = peers.server_host.listen(peers.at_server, {.screen = [](auto&&...) { return "no"; }});
  EXPECT_TRUE(error_of([&] { return peers.client_host.transport.connect(picky.address(), {}); }));
  EXPECT_EQ(peers.server_host.transport.stats().refusals,
            (std::map<std::string, std::uint64_t>{{make_error_code(Errc::refused).message(), 1}}));
}

TEST(OnCall, OneSidedBytesAndEmulatedOperationsAreCounted) {
  for (const bool has_reads : {true, false}) {
    const Machine machine(has_reads ? "[device a]" : "[device a]\nmax_rd_atomic = 0");
    const PagedText near(std::string(600'000, 'n'));
    const PagedText far(near.text());
    Mailbox<Error> outcome;
    Peers peers(Waiting::event);
    const Memory memory = peers.client_host.transport.register_memory(near.bytes());
    const Exposure exposure = peers.server_host.transport.expose(far.bytes(), Access::read_write);
    peers.client.read(exposure.key(), 0, memory, near.bytes(), [&](const Error& error) { outcome.put(error); });
    ASSERT_FALSE(outcome.take());
    peers.client.write(exposure.key(), 0, memory, near.bytes().first(7),
                       [&](const Error& error) { outcome.put(error); });
    ASSERT_FALSE(outcome.take());
    const cqpoll::Traffic traffic = peers.client_host.transport.stats().traffic;
    EXPECT_EQ(std::tuple(traffic.bytes_read, traffic.bytes_written, traffic.emulated_operations),
              std::tuple(600'000U, 7U, has_reads ? 0U : 2U));
  }
}

TEST(OnCall, PortsErrorCountersComeFromSysfs) {
  const std::filesystem::path sysfs = testing::TempDir() + "cqpoll-counters-" + std::to_string(::getpid());
  for (const auto& [file, content] : {std::pair{"counters/symbol_error", "3"},
                                      {"counters/port_xmit_data", "99"},
                                      {"counters/port_rcv_errors", "N/A (no PMA)"},
                                      {"hw_counters/out_of_buffer", "12"},
                                      {"hw_counters/lifespan", "10"}}) {
    std::filesystem::create_directories((sysfs / "ports/1" / file).parent_path());
    std::ofstream(sysfs / "ports/1" / file) << content << '\n';
  }
  const Machine machine("[device a]\nsysfs_path = " + sysfs.string());
  const Host host(Waiting::event);
  const std::vector<PortStats> ports = host.transport.stats().ports;
  std::filesystem::remove_all(sysfs);
  ASSERT_EQ(ports.size(), 1U);
  EXPECT_EQ(ports[0].counters, (std::map<std::string, std::uint64_t>{{"out_of_buffer", 12}, {"symbol_error", 3}}));
  EXPECT_TRUE(host.transport.stats().ports.empty());
}

// The client's poller is let go for one turn at a time, and the server's for none, so each send is one of the pings.
TEST(OnCall, PingsOfOneTickGoOutInSmallBatches) {
  constexpr std::uint64_t kConnections = 200;
  Machine machine("[device a]");
  const Host client(Waiting::event, {.peer_timeout = milliseconds(8000)});
  const Host server(Waiting::event, {.peer_timeout = std::chrono::hours(1), .shared_receives = false});
  const Listener listener = server.echo();
  std::vector<Connection> connections;
  while (connections.size() < kConnections) connections.push_back(client.transport.connect(listener.address(), {}));
  ASSERT_TRUE(comes_true([&] { return server.transport.stats().connections.size() == kConnections; }));
  const Blockade no_pongs(server.runtime.group().pollers()[0]);

  const std::uint64_t before = machine.fabric.calls("post_send");
  std::uint64_t largest_burst = 0;
  Signal finished;
  std::function<void(std::uint64_t)> look = [&](std::uint64_t seen) {
    const std::uint64_t pings = machine.fabric.calls("post_send") - before;
    largest_burst = std::max(largest_burst, pings - seen);
    if (pings >= kConnections / 2) return finished.raise();
    connections[0].poller().post([&look, pings] { look(pings); });
  };
  connections[0].poller().post([&] { look(0); });
  finished.wait();
  connections[0].poller().synchronize();
  EXPECT_LE(largest_burst, 32U);
  for (const Connection& connection : connections) connection.abort();
}

}  // namespace
}  // namespace cqpoll::test
