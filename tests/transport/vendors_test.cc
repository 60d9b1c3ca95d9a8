// The transport on each vendor's profile. A profile is read from a driver's source, and is not a run on that hardware.
#include <infiniband/verbs.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "tests/support/machine.h"

namespace cqpoll::test {
namespace {

struct Vendors : testing::TestWithParam<const char*> {
  static std::string machine_text() { return std::string("[device a]\nvendor = ") + GetParam(); }
  static AsGiven options() { return {{.backends = {Backend::verbs, Backend::urma}}}; }
};

TEST_P(Vendors, EverySizeAroundTheInlineLimitsArrives) {
  const Machine machine(machine_text());
  Observer observer;
  const Host host(options());
  const Listener listener = host.echo();
  const Connection connection = host.transport.connect(listener.address(), observer.handlers());
  for (std::size_t size = 0; size < 300; ++size) {
    connection.send(random_text(size, 1));
    ASSERT_EQ(observer.next_text(), random_text(size, 1)) << size;
  }
  EXPECT_TRUE(echoes(host, listener.address(), 1 << 20));
}

TEST_P(Vendors, AbortIsTheOnlyCauseOnBothSides) {
  const Machine machine(machine_text());
  Observer at_client;
  Observer at_server;
  const Host host(options());
  const Listener listener = host.listen(at_server);
  const Connection connection = host.transport.connect(listener.address(), at_client.handlers());
  at_server.opened.take();
  connection.abort();
  EXPECT_EQ(at_client.closed.take().code(), Errc::aborted);
  EXPECT_EQ(at_server.closed.take().code(), Errc::peer_lost);
}

// More receives are flushed in mid-message than a shared queue has buffers.
TEST_P(Vendors, ServerStillReceivesAfterManySendersHaveDiedInMidMessage) {
  Machine machine(machine_text());
  Observer observer;
  const Host client(options());
  const Host server(options());
  const Listener listener = server.echo();
  for (int death = 0; death < 80; ++death) {
    const Connection connection = client.transport.connect(listener.address(), observer.handlers());
    connection.send("until nothing else is on its way");
    observer.messages.take();
    machine.fabric.inject("status:WR_FLUSH_ERR,on=recv");
    connection.send("cut short");
    ASSERT_TRUE(observer.closed.take());
  }
  EXPECT_TRUE(echoes(client, listener.address()));
}

TEST_P(Vendors, ManyConnectionsCloseWithNothingLeftAndSlowControlCallsStallNoPoller) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  constexpr std::size_t kConnections = 100;
#else
  constexpr std::size_t kConnections = 1000;
#endif
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);
  Machine machine(machine_text());
  Observer observer;
  Observer at_bystander;
  const Host host(options());
  const Listener listener = host.echo();
  const Connection bystander = host.transport.connect(listener.address(), at_bystander.handlers());
  std::vector<Connection> connections;
  while (connections.size() < kConnections) {
    connections.push_back(host.transport.connect(listener.address(), observer.handlers()));
    connections.back().send("an unsignalled send");
    observer.messages.take();
  }
  ASSERT_TRUE(comes_true([&] { return machine.fabric.live().qps == 2 * kConnections + 2; }));

  // Each of the 32 blocking threads gets stuck in a call, and the bystander is served before any has come out.
  const std::uint64_t calls_before = machine.fabric.calls("modify_qp");
  const std::size_t cqs = machine.fabric.live().cqs;
  machine.fabric.inject("delay:2s,call=control");
  for (const Connection& connection : connections) connection.close();
  ASSERT_TRUE(comes_true([&] { return machine.fabric.calls("modify_qp") >= calls_before + 16; }));
  bystander.send("still served");
  EXPECT_EQ(at_bystander.next_text(), "still served");
  EXPECT_LE(machine.fabric.calls("modify_qp"), calls_before + 32);
  machine.fabric.heal();

  for (std::size_t i = 0; i < kConnections; ++i) ASSERT_FALSE(observer.closed.take());
  EXPECT_TRUE(comes_true([&] { return machine.fabric.live().qps == 2; }));
  EXPECT_TRUE(echoes(host, listener.address()));
  EXPECT_EQ(machine.fabric.live().cqs, cqs) << "no queue was given up for a drain that never ended";
}

// The server reuses its memory as soon as it is told that the read is over, by a message or by a write.
TEST_P(Vendors, WhatFollowsAReadDoesNotPassIt) {
  Machine machine(machine_text(), 1);
  const std::string original = random_text(PagedText::kPage, 1);
  const PagedText far(original);
  const PagedText near(std::string(2 * PagedText::kPage, ' '));
  Observer at_server;
  Mailbox<Error> outcome;
  const Host host(options());
  const Listener listener = host.listen(at_server);
  const Connection connection = host.transport.connect(listener.address(), {});
  const Exposure exposure = host.transport.expose(far.bytes(), Access::read_write);
  const Memory memory = host.transport.register_memory(near.bytes());
  const auto done = [&](const Error& error) { outcome.put(error); };
  for (int round = 0; round < 40; ++round) {
    original.copy(far.data(), far.size());
    {
      const Blockade together(connection.poller());
      connection.read(exposure.key(), 0, memory, near.bytes().first(far.size()), done);
      if (round % 2 != 0) connection.write(exposure.key(), 0, memory, near.bytes().last(far.size()), done);
      connection.send("done");
    }
    at_server.messages.take();
    std::ranges::fill(far.bytes(), std::byte());
    for (int operation = 0; operation <= round % 2; ++operation) ASSERT_FALSE(outcome.take());
    ASSERT_TRUE(near.text().starts_with(original)) << round;
  }
  EXPECT_EQ(connection.stats().traffic.emulated_operations, 0U);
  EXPECT_EQ(connection.stats().traffic.bytes_sent, 40U * 4);
}

INSTANTIATE_TEST_SUITE_P(Profile, Vendors, testing::Values("mlx5", "bnxt_re", "irdma", "hns", "erdma", "udma"),
                         [](const auto& each) { return std::string(each.param); });

// A close that waited for a marker which irdma has lost would end only at its timeout.
TEST(Irdma, DrainPostsNoMarker) {
  for (const std::string vendor : {"mlx5", "irdma"}) {
    Machine machine("[device a]\nvendor = " + vendor);
    const Peers peers(Waiting::event, {.peer_timeout = std::chrono::minutes(10)},
                      {.peer_timeout = std::chrono::minutes(10)});
    for (int i = 0; i < 2; ++i) peers.server.poller().synchronize();  // until the server has granted its credits
    const std::uint64_t posts = machine.fabric.calls("post_send");
    peers.client.abort();
    ASSERT_TRUE(comes_true([&] { return machine.fabric.live().qps == 0; }));
    EXPECT_EQ(machine.fabric.calls("post_send") == posts, vendor == "irdma");
  }
}

// Ends the process, with the number of misuses that a fork makes strict mode report.
[[noreturn]] void fork_on_an_old_kernel(bool is_too_late) {
  mock::TestFabric fabric;
  fabric.inject("oldkernel");
  if (is_too_late) {
    static char byte = 0;
    ibv_reg_mr(ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(nullptr))), &byte, 1, 0);
  }
  const Host host(Waiting::event);
  if (::fork() == 0) ::_exit(0);
  ::wait(nullptr);
  ::_exit(static_cast<int>(fabric.take_misuses().size()));
}

// Fork protection is for the whole process and for good, so each case needs a fresh process.
TEST(OldKernel, TransportProtectsItsQueuesFromAForkOrWarnsThatItIsTooLate) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(fork_on_an_old_kernel(false), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(fork_on_an_old_kernel(true), testing::ExitedWithCode(1), "RDMAV_FORK_SAFE=1");
}

TEST(OtherDevices, IwarpAndEfaFallBackToTcpAndSayWhy) {
  const Machine machine("[device erdma_0]\nvendor = erdma\ntransport = iwarp\n[device efa_0]\ntransport = efa");
  const Host host(AsGiven{});
  const Listener listener = host.echo();
  const std::string reason = host.transport.connect(listener.address(), {}).info().fallback_reason;
  EXPECT_PRED2(has, reason, "erdma_0: it is an iWARP device");
  EXPECT_PRED2(has, reason, "efa_0: it is neither InfiniBand nor RoCE");
}

}  // namespace
}  // namespace cqpoll::test
