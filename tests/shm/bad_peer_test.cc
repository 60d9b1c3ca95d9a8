// A peer that dies, freezes or misuses the shared memory ends its own connection, and no other.
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/shm/mappings.h"
#include "tests/transport/socket.h"
#include "tests/transport/wire.h"

namespace cqpoll::test {
namespace {

// From docs/protocol.md.
constexpr std::size_t kSlotsBytes = 2 * 4096;
constexpr std::size_t kFirstBuffer = 64 * 1024;
constexpr std::size_t kLinkBytes = kFirstBuffer + 2 * 1280 * 1024;

struct BadPeerInEveryMode : OnShmInEveryMode {
  const TransportOptions options{.peer_timeout = std::chrono::seconds(2)};
  Observer at_server;
  Observer at_client;
  const Host server{GetParam(), options};
  const Host client{GetParam(), options};
  const Listener listener = server.listen(at_server);
  const Listener echo = server.echo();
};
IN_EVERY_WAITING_MODE(BadPeerInEveryMode);

TEST_P(BadPeerInEveryMode, GarbageInTheRingsEndsThatConnectionOnly) {
  Observer at_bystander;
  const Connection bystander = client.transport.connect(echo.address(), at_bystander.handlers());
  const Mapping bystanders = mappings_of().at(0);
  for (std::uint32_t seed = 0; seed < 5; ++seed) {
    ASSERT_TRUE(comes_true([] { return mappings_of().size() == 2; }));
    const Connection victim = client.transport.connect(listener.address(), at_client.handlers());
    at_server.opened.take();
    const Mapping link = other_mapping(bystanders);
    {
      const Blockade one(victim.poller());
      const Blockade other(server.runtime.group().pollers()[0]);
      victim.send("in the way");
      link.write(0, random_text(kSlotsBytes, seed));
    }
    const std::array errors{at_server.closed.take(), at_client.closed.take()};
    EXPECT_TRUE(errors[0] && errors[1]);
    EXPECT_TRUE(says(errors[0], Errc::protocol_error, "garbage") || says(errors[1], Errc::protocol_error, "garbage"));
    bystander.send(random_text(100'000, seed));
    EXPECT_TRUE(at_bystander.next_text() == random_text(100'000, seed));
  }
}

TEST_P(BadPeerInEveryMode, GarbageInADoorbellLeavesOtherPeersAlone) {
  const Connection victim = client.transport.connect(echo.address(), {});
  const Mapping doorbell = mappings_of("cqpoll-doorbell").at(0);
  const Host other_client(GetParam(), {.peer_timeout = std::chrono::hours(24)});
  std::vector<Connection> bystanders(12);
  for (Connection& each : bystanders) each = other_client.transport.connect(echo.address(), at_client.handlers());
  for (std::uint32_t seed = 0; seed < 60; ++seed) {
    doorbell.write(0, seed % 2 == 0 ? random_text(4096, seed) : std::string(4096, '\0'));
    bystanders[seed % bystanders.size()].send("ring");
    EXPECT_EQ(at_client.next_text(), "ring");
  }
}

struct BadPeer : OnShm {};

TEST_F(BadPeer, SeesNoByteOfAnotherConnection) {
  const std::string secret = "the other connection's secret";
  const Host server(Waiting::event);
  const Listener listener = server.echo();
  const Host client(Waiting::event);
  Observer observer;
  const Connection confidential = client.transport.connect(listener.address(), observer.handlers());
  const Mapping its_own = mappings_of().at(0);
  const Connection curious = client.transport.connect(listener.address(), observer.handlers());
  for (std::size_t size = 40; size < 300'000; size = size * 3 / 2) {
    std::string secrets;
    while (secrets.size() < size) secrets += secret;
    for (int i = 0; i < 3; ++i) confidential.send(secrets);
    for (int i = 0; i < 3; ++i) observer.messages.take();
    for (int i = 0; i < 3; ++i) curious.send(std::string(size / 2, 'x'));
    for (int i = 0; i < 3; ++i) observer.messages.take();
  }
  EXPECT_NE(its_own.read().find(secret), std::string::npos);
  EXPECT_EQ(other_mapping(its_own).read().find(secret.substr(4, 8)), std::string::npos);
}

// Plays the server as far as the handover, and returns the client's error.
Error error_for_memory(std::size_t size, unsigned seals, bool knows_token = true) {
  const Socket listener;
  Observer observer;
  const Host client(Waiting::event);
  const Connection connection = client.transport.start_connect(listener.address(), observer.handlers());
  const int hellos = listener.accept();
  std::string offer(4096, '\0');
  EXPECT_GT(::recv(hellos, offer.data(), offer.size(), 0), 0);
  const std::string address = offer.substr(offer.find(wire<std::uint16_t>(2) + wire<std::uint16_t>(49)) + 13, 40);

  std::uint64_t name = 0;
  address.copy(reinterpret_cast<char*>(&name), sizeof(name));
  sockaddr_un place{.sun_family = AF_UNIX};
  const std::size_t length = ("cqpoll-shm-" + std::to_string(name)).copy(&place.sun_path[1], 100);
  const int socket = ::socket(AF_UNIX, SOCK_SEQPACKET, 0);
  EXPECT_EQ(::connect(socket, reinterpret_cast<sockaddr*>(&place), static_cast<socklen_t>(3 + length)), 0);

  const auto make_file = [](std::size_t bytes, unsigned its_seals) {
    const int file = ::memfd_create("test", MFD_ALLOW_SEALING);
    EXPECT_EQ(::ftruncate(file, static_cast<off_t>(bytes)) + ::fcntl(file, F_ADD_SEALS, its_seals), 0);
    return file;
  };
  std::string terms = (knows_token ? address.substr(8, 16) : std::string(16, 'x')) + std::string(16, '\0');
  for (const int file : {make_file(size, seals), make_file(4096, F_SEAL_SHRINK), ::dup(socket)}) {
    std::string control =
        wire<std::size_t>(CMSG_LEN(sizeof(file))) + wire<int>(SOL_SOCKET) + wire<int>(SCM_RIGHTS) + wire(file);
    iovec data{terms.data(), terms.size()};
    const msghdr message{
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    EXPECT_GT(::sendmsg(socket, &message, 0), 0);
    ::close(file);
  }
  const std::string reply = hello(limits_field() + field(2, "\x03" + std::string(8 + 40, '\0')));
  EXPECT_GT(::send(hellos, reply.data(), reply.size(), 0), 0);
  Error error = observer.closed.take();
  ::close(socket);
  ::close(hellos);
  return error;
}

TEST_F(BadPeer, MemoryThatCouldRaiseSigbusOrComesWithoutTheTokenIsNotMapped) {
  EXPECT_TRUE(says(error_for_memory(kLinkBytes, F_SEAL_GROW), Errc::protocol_error, "not a sealed memfd"));
  EXPECT_TRUE(says(error_for_memory(kLinkBytes / 2, F_SEAL_SHRINK), Errc::protocol_error, "not a sealed memfd"));
  EXPECT_TRUE(says(error_for_memory(kLinkBytes, F_SEAL_SHRINK, false), Errc::refused, "has sent no shared memory"));
}

// A child that sends numbered messages for ever, from a poller that its main thread drives. The test steps that thread
// one instruction at a time, and reads whatever is in the ring after each.
class SteppedSender {
 public:
  static std::string text_of(std::uint32_t number) { return random_text(std::array{60, 100, 300}[number % 3], number); }

  SteppedSender() {
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends_.data()), 0);
    pid_ = ::fork();
    if (pid_ == 0) send_for_ever();
    ::close(ends_[1]);
  }
  ~SteppedSender() { kill(); }

  OpenSocket socket() const { return {ends_[0]}; }
  bool has_stopped() const { return ::waitpid(pid_, nullptr, WNOHANG | WUNTRACED) == pid_; }
  bool step() const {
    return ::ptrace(PTRACE_SINGLESTEP, pid_, nullptr, nullptr) == 0 && ::waitpid(pid_, nullptr, 0) == pid_;
  }
  void kill() {
    if (pid_ == 0) return;
    ::kill(pid_, SIGKILL);
    ::waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

 private:
  [[noreturn]] void send_for_ever() const {
    const std::array texts{text_of(0), text_of(1), text_of(2), text_of(3), text_of(4), text_of(5)};
    const Runtime runtime({.groups = {}});
    Poller poller({.use_polling = true});
    const Transport transport(runtime, {poller.handle()},
                              {.backend = Backend::shm, .peer_timeout = std::chrono::hours(24)});
    bool is_open = false;
    const Connection connection =
        transport.start_connect({ends_[1]}, {.on_message = [&](Connection&, const Message&) { is_open = true; }});
    while (!is_open) poller.poll_once();
    ::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr);
    std::raise(SIGSTOP);
    for (std::size_t number = 0;; ++number) {
      poller.handle().post([&] { connection.send(texts[number % texts.size()]); });
      poller.poll_once();
    }
  }

  std::array<int, 2> ends_{};
  pid_t pid_ = 0;
};

struct SteppedPeer : OnShm {
  void start(std::chrono::milliseconds peer_timeout) {
    transport.emplace(runtime, std::vector{poller.handle()}, on_path_under_test({.peer_timeout = peer_timeout}));
    listener = transport->listen([this](Connection& sender_end) {
      sender_end.send("go");
      return observer.handlers();
    });
    listener.adopt(sender.socket());
    ASSERT_TRUE(comes_true([this] { return poller.poll_once(), sender.has_stopped(); }));
  }
  void check_what_has_arrived() {
    poller.poll_once();
    while (!observer.messages.empty()) ASSERT_TRUE(observer.next_text() == SteppedSender::text_of(received++ % 6));
  }
  Error wait_for_the_end() {
    EXPECT_TRUE(comes_true([this] { return check_what_has_arrived(), !observer.closed.empty(); }));
    return observer.closed.take();
  }

  SteppedSender sender;  // first, so that it forks while there is one thread
  Observer observer;
  const Runtime runtime{{.groups = {}}};
  Poller poller{{.use_polling = true}};
  std::optional<Transport> transport;
  Listener listener;
  std::uint32_t received = 0;
};

// What the receiver sees while the sender stands still is what it would see if the sender had died there.
TEST_F(SteppedPeer, LeavesTheRingWholeAtEveryInstructionAndItsDeathIsAnError) {
  start(std::chrono::hours(24));
  if (!sender.step()) GTEST_SKIP() << "ptrace is not allowed";
  while (received < 3 && !HasFailure()) {
    ASSERT_TRUE(sender.step());
    check_what_has_arrived();
  }
  sender.kill();
  EXPECT_TRUE(says(wait_for_the_end(), Errc::peer_lost, "died"));
}

TEST_F(SteppedPeer, ThatStaysFrozenTimesOut) {
  start(std::chrono::milliseconds(1500));
  EXPECT_TRUE(says(wait_for_the_end(), Errc::timed_out, "frozen"));
}

}  // namespace
}  // namespace cqpoll::test
