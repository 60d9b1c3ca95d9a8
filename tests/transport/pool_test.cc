// The pool at its limits. Each test runs in a process of its own, where the pool starts empty.
#include <sys/resource.h>

#include <fstream>

#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

struct Pool : OnMock {
  Pool() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  void in_a_new_process(const std::function<void()>& body) {
    const auto run = [&] {
      body();
      for (const std::string& misuse : fabric.take_misuses()) ADD_FAILURE() << misuse;
      const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
      for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
      std::exit(HasFailure() ? 1 : 0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
  }
};

TEST_F(Pool, TransfersFarLargerThanItFinishInBothDirections) {
  in_a_new_process([] {
    set_pool_limit(2 << 20);
    Observer observer;
    const Host host(Waiting::event);
    const Listener listener = host.echo();
    std::vector<Connection> connections;
    for (int i = 0; i < 8; ++i) connections.push_back(host.transport.connect(listener.address(), observer.handlers()));
    const std::string text = random_text(1 << 20, 1);
    for (const Connection& connection : connections) ASSERT_FALSE(connection.send(text));
    for (int i = 0; i < 8; ++i) EXPECT_TRUE(observer.next_text() == text);
    EXPECT_LE(pool_usage().mapped, 4 << 20);
    const Error refusal = error_of([] {
      const std::array more{Host(Waiting::event), Host(Waiting::event), Host(Waiting::event)};
    });
    EXPECT_TRUE(says(refusal, Errc::no_device, "the buffer pool is at its limit"));
  });
}

TEST_F(Pool, KeptMessagesAreVisibleAndCappedAndThenCopied) {
  in_a_new_process([] {
    set_pool_limit(4 << 20);
    Peers peers(Waiting::event);
    std::vector<Message> kept;
    for (std::uint32_t i = 0; i < 800; ++i) {
      peers.client.send(random_text(8000, i));
      kept.push_back(peers.at_server.messages.take());
    }
    EXPECT_LE(pool_usage().in_use, pool_usage().limit);
    EXPECT_GT(pool_usage().overflow, 2 << 20);
    for (std::uint32_t i = 0; i < 800; ++i) ASSERT_TRUE(kept[i].to_string() == random_text(8000, i));
    kept.clear();
    EXPECT_TRUE(comes_true([] { return pool_usage().overflow < 100'000; }));
  });
}

TEST_F(Pool, AlternatingSharedAndCopiedPiecesTakeLittleMoreThanTheirBytes) {
  in_a_new_process([] {
    const Message shared(std::string(1024, 'x'));
    Message message;
    for (int i = 0; i < 1000; ++i) {
      message.append(shared);
      message.append("y");
    }
    EXPECT_LT(pool_usage().in_use, 3 * message.size());
  });
}

TEST_F(Pool, RoomThatOneSizeHasFreedServesEveryOther) {
  in_a_new_process([] {
    set_pool_limit(16 << 20);
    for (const std::size_t size : {65'536U, 4000U, 100U, 20'000U, 65'536U}) {
      std::vector<Message> burst;
      while (pool_usage().overflow == 0) burst.emplace_back(std::string(size, 'x'));
      EXPECT_GT(pool_usage().in_use, 11 << 20) << size;
    }
  });
}

std::size_t resident_bytes() {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<std::size_t>(::getpagesize());
}

TEST_F(Pool, BurstIsUnmappedAndDeregisteredAfterwardsAndTheNextWorksToo) {
  in_a_new_process([&] {
    set_pool_limit(32 << 20);
    Peers peers(Waiting::event);
    const std::string text = random_text(64 << 20, 1);
    for (int burst = 0; burst < 2; ++burst) {
      peers.client.send(text);
      Message received = peers.at_server.messages.take();
      EXPECT_TRUE(received.to_string() == text);
      const std::size_t at_the_peak = resident_bytes();
      const std::size_t registered_at_the_peak = fabric.live().mrs;
      received = {};
      EXPECT_TRUE(comes_true([] { return pool_usage().mapped <= 18 << 20; })) << pool_usage().mapped;
      EXPECT_TRUE(comes_true([&] { return resident_bytes() + (48 << 20) < at_the_peak; }));
      EXPECT_TRUE(comes_true([&] { return fabric.live().mrs < registered_at_the_peak; }));
    }
  });
}

TEST_F(Pool, SendQueueCountsTheMemoryThatItsMessagesHold) {
  in_a_new_process([] {
    constexpr std::size_t kLimit = 4 << 20;
    for (const std::size_t size : {1U, 600U}) {
      Peers peers(Waiting::event, {}, {.send_queue_bytes = kLimit});
      peers.client.pause();
      // One at a time, each message of 600 bytes keeps a whole receive buffer.
      std::size_t queued = 0;
      const std::size_t before = pool_usage().in_use;
      for (bool has_room = true; has_room; ++queued) {
        if (size != 1) peers.client.send(std::string(size, 'x'));
        has_room = !peers.server.send(size != 1 ? peers.at_server.messages.take() : Message("x"));
      }
      EXPECT_LT(pool_usage().in_use + pool_usage().overflow, before + kLimit + (3 << 20)) << size;
      EXPECT_GT(queued, 2000U) << size;
      peers.server.abort();
    }
  });
}

// The pool is too small for a scratch block, so each poller has only its four reserved ones.
TEST_F(Pool, FrozenPeerThatHoldsEveryScratchBlockStallsNoOtherConnection) {
  in_a_new_process([] {
    const TransportOptions patient{.peer_timeout = std::chrono::hours(1), .linger = {}};
    Observer observer;
    const Host host(Waiting::event, patient);
    const Host frozen_host(Waiting::event, patient);
    const Listener frozen = frozen_host.echo();
    const Listener healthy = host.echo();
    std::vector<Connection> stuck;
    for (int i = 0; i < 100; ++i) stuck.push_back(host.transport.connect(frozen.address(), {}));
    const Connection connection = host.transport.connect(healthy.address(), observer.handlers());
    set_pool_limit(0);

    const Blockade freeze(frozen_host.runtime.group().pollers()[0]);
    for (const Connection& each : stuck) each.send(std::string(20'000, 'x'));
    for (const std::size_t size : {1024U, 100'000U}) {
      connection.send(random_text(size, 1));
      EXPECT_TRUE(observer.next_text() == random_text(size, 1));
    }
  });
}

TEST_F(Pool, SlowRegistrationHoldsUpNoConnection) {
  in_a_new_process([&] {
    Peers peers(Waiting::event);
    const Blockade no_growth(peers.client_host.runtime.background());  // as a registration that takes its time does
    const Blockade nor_here(peers.server_host.runtime.background());
    const std::uint64_t registrations = fabric.calls("reg_mr");
    const std::string text = random_text(8 << 20, 1);
    peers.client.send(text);
    EXPECT_TRUE(peers.at_server.next_text() == text);
    EXPECT_EQ(fabric.calls("reg_mr"), registrations);
  });
}

TEST_F(Pool, SteadyTrafficRegistersNothing) {
  in_a_new_process([&] {
    Traffic traffic(Waiting::event);
    std::uint64_t registrations = 0;
    for (int round = 0; round < 2; ++round) {  // the first is for the pool to reach its size
      registrations = fabric.calls("reg_mr");
      const std::uint64_t goal = traffic.round_trips + 1500;
      EXPECT_TRUE(comes_true([&] { return traffic.round_trips >= goal; }));
    }
    EXPECT_EQ(fabric.calls("reg_mr"), registrations);
  });
}

TEST_F(Pool, DefaultsWorkUnderEightMebibytesOfLockedMemoryAndLeaveRoomForMoreConnections) {
  in_a_new_process([&] {
    fabric.inject("memlock:8M");
    const Host host(Waiting::event, {}, 2);
    const Listener listener = host.echo();
    EXPECT_TRUE(echoes(host, listener.address(), 12 << 20));
    std::vector<Connection> connections;
    for (int i = 0; i < 20; ++i) connections.push_back(host.transport.connect(listener.address(), {}));
    EXPECT_TRUE(fabric.unfired_faults().empty()) << "the limit was reached";
  });
}

TEST_F(Pool, IdleConnectionCostsOneDescriptorAndNoBuffer) {
  in_a_new_process([] {
    const std::ptrdiff_t count = is_exhaustive() ? 2000 : 200;
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
    const Host host(Waiting::event);
    const Listener listener = host.echo();
    const std::ptrdiff_t descriptors = open_descriptors();
    const std::size_t in_use = pool_usage().in_use;
    std::vector<Connection> connections;
    for (std::ptrdiff_t i = 0; i < count; ++i) connections.push_back(host.transport.connect(listener.address(), {}));
    EXPECT_EQ(open_descriptors() - descriptors, 2 * count) << "both ends are here";
    EXPECT_EQ(pool_usage().in_use, in_use);
  });
}

}  // namespace
}  // namespace cqpoll::test
