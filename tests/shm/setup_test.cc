// When two sides get shared memory, and what it costs them while they are idle.
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "cqpoll/worker.h"
#include "tests/shm/mappings.h"
#include "tests/support/lull.h"

namespace cqpoll::test {
namespace {

namespace fs = std::filesystem;
using enum Backend;

struct ShmChoice : OnShm {};

TEST_F(ShmChoice, IsTakenOnlyIfBothSidesNameItAndTheClientPrefersIt) {
  struct Case {
    std::vector<Backend> client;
    std::vector<Backend> server;
    std::string chosen;
  };
  const std::vector<Case> cases{{{shm, verbs, tcp}, {shm, verbs, tcp}, "shm"},
                                {{shm, verbs, tcp}, {}, "verbs"},
                                {{}, {shm, verbs, tcp}, "verbs"},
                                {{}, {}, "verbs"},
                                {{shm, verbs}, {shm}, "shm"},
                                {{verbs, shm}, {shm, tcp}, "shm"},
                                {{verbs, shm}, {shm, verbs}, "verbs"},
                                {{shm, tcp}, {}, "tcp"}};
  for (const Case& each : cases) {
    const Host server(AsGiven{{.backends = each.server}});
    const Host client(AsGiven{{.backends = each.client}});
    const Listener listener = server.echo();
    // The client knows more about the server when it connects again.
    for (int round = 0; round < 2; ++round) {
      EXPECT_EQ(client.transport.connect(listener.address(), {}).info().backend, each.chosen) << &each - cases.data();
    }
    EXPECT_TRUE(echoes(client, listener.address()));
  }
}

TEST_F(ShmChoice, SideThatRequiresItSaysSo) {
  const Host strict(AsGiven{{.backend = shm}});
  const Host usual(AsGiven{{}});
  const Listener at_usual = usual.echo();
  const Listener at_strict = strict.echo();
  EXPECT_TRUE(says(error_of([&] { static_cast<void>(echoes(strict, at_usual.address())); }), Errc::refused,
                   "client requires shm"));
  EXPECT_TRUE(
      says(error_of([&] { static_cast<void>(echoes(usual, at_strict.address())); }), Errc::refused, "shm only"));
}

TEST_F(ShmChoice, MemoryIsStillRegisteredOnTheDeviceBehindIt) {
  const Host host(AsGiven{{.backends = {shm, verbs}}});
  EXPECT_EQ(host.transport.backend(), "shm");
  std::vector<std::byte> bytes(4096);
  const std::uint64_t before = fabric.calls("reg_mr");
  const Memory memory = host.transport.register_memory(bytes);
  EXPECT_GT(fabric.calls("reg_mr"), before);
}

// The server is a child, which first moves away from the client. The hellos go over a socket pair.
struct Apart : OnShm {
  static constexpr int kCannotMove = 77;

  Apart() { fs::permissions(directory, fs::perms::all); }
  ~Apart() override { fs::remove_all(directory); }

  // Returns nothing if this user may not make the move.
  std::optional<ConnectionInfo> connect(const ShmSettings& for_client, const ShmSettings& for_server, int (*move)()) {
    // The threads of an earlier call may still be ending, and the child would inherit a sanitizer's locks as they hold
    // them.
    EXPECT_TRUE(comes_true([this] { return running_threads() <= threads_at_start; }));
    std::array<int, 2> ends{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const Worker server = Worker::start([&] {
      ::close(ends[0]);
      if (move() != 0) return kCannotMove;
      const Host host(AsGiven{{.backends = {shm, tcp}, .shm = for_server}});
      Signal closed;
      const Listener listener = host.transport.listen([&](Connection&) {
        return Handlers{.on_message = [](Connection& peer, Message message) { peer.send(std::move(message)); },
                        .on_close = [&](Connection&, const Error&) { closed.raise(); }};
      });
      listener.adopt({ends[1]});
      closed.wait();
      return 0;
    });
    ::close(ends[1]);
    Observer observer;
    const Host client(AsGiven{{.backends = {shm, tcp}, .shm = for_client}});
    Connection connection;
    const Error error = error_of([&] { connection = client.transport.connect({ends[0]}, observer.handlers()); });
    if (error && server.wait().exit_code == kCannotMove) return std::nullopt;
    connection.send(random_text(200'000, 1));
    EXPECT_TRUE(observer.next_text() == random_text(200'000, 1));
    EXPECT_TRUE(fs::is_empty(directory));
    connection.close();
    EXPECT_EQ(server.wait().exit_code, 0);
    return connection.info();
  }

  const std::ptrdiff_t threads_at_start = running_threads();
  const std::string directory = [] {
    std::string pattern = "/tmp/cqpoll-test-XXXXXX";
    return std::string(::mkdtemp(pattern.data()));
  }();
};

int enter_container() {
  return ::unshare(CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWNS | (::geteuid() == 0 ? 0 : CLONE_NEWUSER));
}

TEST_F(Apart, ContainersNeedADirectoryThatBothHave) {
  const std::vector<unsigned> users{::geteuid(), 65534};  // which an unmapped user appears as
  const std::optional without = connect({.users = users}, {.users = users}, enter_container);
  if (!without) GTEST_SKIP() << "this user may not make namespaces";
  EXPECT_EQ(without->backend, "tcp");
  EXPECT_NE(without->fallback_reason.find("another container; two containers need a --urma_shm_directory"),
            std::string::npos);
  EXPECT_NE(connect({directory, users}, {.users = users}, enter_container)->fallback_reason.find("only the client has"),
            std::string::npos);
  EXPECT_EQ(connect({directory, users}, {directory, users}, enter_container)->backend, "shm");
}

TEST_F(Apart, AnotherUserMustBeAllowedByBothSides) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can start a process as another user";
  const auto change_user = [] { return ::setuid(4711); };
  const ShmSettings client{directory, {4711}};
  const ShmSettings server{directory, {0}};
  const std::optional allowed = connect(client, server, change_user);
  if (!allowed) GTEST_SKIP() << "there is no other user in this namespace";
  EXPECT_EQ(allowed->backend, "shm");
  EXPECT_NE(connect(client, {directory}, change_user)->fallback_reason.find("with user 0; list"), std::string::npos);
  EXPECT_NE(connect({directory}, server, change_user)->fallback_reason.find("with user 4711; list"), std::string::npos);
}

TEST_F(Apart, SocketOfAKilledClientIsRemovedAndNothingElse) {
  const auto make_socket = [&](const std::string& name) {
    const int socket = ::socket(AF_UNIX, SOCK_SEQPACKET, 0);
    sockaddr_un address{.sun_family = AF_UNIX};
    (directory + "/" + name).copy(address.sun_path, sizeof(address.sun_path));
    EXPECT_EQ(::bind(socket, reinterpret_cast<sockaddr*>(&address), sizeof(address)) + ::listen(socket, 1), 0);
    fs::last_write_time(address.sun_path, fs::file_time_type::clock::now() - std::chrono::minutes(1));
    return socket;
  };
  ::close(make_socket("cqpoll-shm-1"));
  ::close(make_socket("someone-else"));
  const int living = make_socket("cqpoll-shm-2");
  const Host host(Waiting::event, {.shm = {directory}});
  ::close(living);
  EXPECT_FALSE(fs::exists(directory + "/cqpoll-shm-1"));
  EXPECT_TRUE(fs::exists(directory + "/cqpoll-shm-2") && fs::exists(directory + "/someone-else"));
}

TEST_F(Apart, UselessDirectoryIsRefusedAtOnce) {
  const auto error_for = [](const std::string& path) {
    return error_of([&] { Host(Waiting::event, {.shm = {path}}); });
  };
  EXPECT_TRUE(says(error_for(directory + "/missing"), Errc::invalid_option, "No such file or directory; give"));
  EXPECT_TRUE(says(error_for(std::string(77, 'x')), Errc::invalid_option, "it may have 75 bytes"));
}

struct ManyLinks : OnShmInEveryMode {};
IN_EVERY_WAITING_MODE(ManyLinks);

// No ping comes, so a packet for which nobody rang would stay unread. The bursts are around the length that makes a
// link busy, so links are parked and unparked just as packets arrive.
TEST_P(ManyLinks, EveryPacketIsNoticedWhileLinksFallIdleAndWakeUp) {
  const TransportOptions options{.peer_timeout = std::chrono::hours(24)};
  const Host server(GetParam(), options);
  const Host client(GetParam(), options);
  const Listener listener = server.echo();
  // Two busy pollers that share a core take a time slice for each hop. So the deadline applies to one stage.
  constexpr int kStages = 40;
  constexpr int kHopsPerStage = 500;
  Signal stage_done;
  std::vector<Connection> connections(24);
  std::minstd_rand random(1);
  int left = kStages * kHopsPerStage;
  const auto pass_on = [&](Connection& same, Message message) {
    if (--left % kHopsPerStage == 0) stage_done.raise();
    if (left > 0) (random() % 4 != 0 ? same : connections[random() % connections.size()]).send(std::move(message));
  };
  for (Connection& each : connections) each = client.transport.connect(listener.address(), {.on_message = pass_on});
  connections[0].send("token");
  for (int stage = 0; stage < kStages; ++stage) stage_done.wait();
  EXPECT_EQ(mappings_of("cqpoll-doorbell").size(), 2U);
}

struct Parking : OnShm {};

// The sender finds the link polled and so does not ring, and then the receiver parks it.
TEST_F(Parking, PacketThatComesJustBeforeKeepsThePollerAwake) {
  Observer observer;
  const Host server(Waiting::event, {.peer_timeout = std::chrono::hours(24)});
  Observer at_server;
  const Listener listener = server.listen(at_server);
  Poller poller;
  const Transport transport(server.runtime, {poller.handle()},
                            on_path_under_test({.peer_timeout = std::chrono::hours(24)}));
  const Connection connection = transport.start_connect(listener.address(), observer.handlers());
  ASSERT_TRUE(comes_true([&] { return poller.poll_once(), !at_server.opened.empty(); }));
  const Connection sender = at_server.opened.take();
  for (int round = 0; round < 3; ++round) {
    while (poller.poll_once() != 0) {
    }
    for (int turn = 0; turn < 2; ++turn) sender.poller().synchronize();  // so that it has the credits
    sender.send("late");
    for (int turn = 0; turn < 2; ++turn) sender.poller().synchronize();
    ASSERT_FALSE(poller.prepare_to_sleep());
    poller.poll_once();
    EXPECT_EQ(observer.next_text(), "late");
  }
}

struct ShmMemory : OnShm {};

// Only credits keep a writer off unread slots, so it must post no packet that costs none and says nothing.
TEST_F(ShmMemory, ShortestSendQueueFillsOneSlotForEachMessage) {
  Peers peers(Waiting::event, {.send_queue_bytes = 1, .peer_timeout = std::chrono::hours(24)},
              {.peer_timeout = std::chrono::hours(24)});
  for (int sent = 0; sent < 64; ++sent) {
    peers.client.poller().post([&] { EXPECT_FALSE(peers.client.send(std::string(200, 'x'))); });
    peers.at_server.messages.take();
    peers.client.poller().synchronize();
  }
  constexpr std::size_t kFirstSlotOfClient = 4096;
  EXPECT_EQ(mappings_of().at(0).read()[kFirstSlotOfClient], 3) << "the ring's laps, with the packets of the opening";
}

TEST_F(ShmMemory, BuffersAreFreedWhenTheLinkFallsIdleAndWorkAgainAfterwards) {
  const TransportOptions options{.peer_timeout = std::chrono::milliseconds(800)};
  Peers peers(Waiting::event, options, options);
  const Mapping link = mappings_of().at(0);
  const std::size_t when_new = link.allocated_bytes();
  EXPECT_LE(when_new, std::max(12 * 1024, ::getpagesize()));
  for (std::uint32_t round = 0; round < 2; ++round) {
    peers.client.send(random_text(2 << 20, round));
    EXPECT_TRUE(peers.at_server.next_text() == random_text(2 << 20, round));
    EXPECT_TRUE(comes_true([&] { return link.allocated_bytes() == when_new; }));
  }
}

TEST_F(ShmMemory, ForkedChildHasNoneOfIt) {
  const Peers peers(Waiting::event);
  ASSERT_EQ(mappings_of().size(), 2U);
  const Lull lull{&peers.client_host, &peers.server_host};
  const Worker child = Worker::start(
      [] { return static_cast<int>(mappings_of("cqpoll-link").size() + mappings_of("cqpoll-doorbell").size()); });
  EXPECT_EQ(child.wait().exit_code, 0);
}

}  // namespace
}  // namespace cqpoll::test
