// Calls that block must hold up neither a poller, nor the timers, nor each other. This file replaces getaddrinfo() and
// connect(), to play a name server and an unlucky choice of port.
#include <dlfcn.h>
#include <netdb.h>

#include <map>

#include "tests/support/on_mock.h"
#include "tests/transport/socket.h"

namespace {

struct NameServer {
  std::mutex mutex;
  std::map<std::string, std::vector<std::string>> ports;  // by name; all are on the loopback address
  cqpoll::test::Signal is_asked_for_slow_name;
  cqpoll::test::Signal may_answer_slow_name;
};
NameServer& name_server = *new NameServer;  // a look-up may outlive its test

std::atomic<bool> takes_the_target_port{false};

}  // namespace

extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* req, addrinfo** pai) {
  const auto real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  if (!std::string_view(name).ends_with(".test") || (req->ai_flags & AI_NUMERICHOST) != 0)
    return real(name, service, req, pai);
  if (std::string_view(name) == "slow.test") {
    name_server.is_asked_for_slow_name.raise();
    name_server.may_answer_slow_name.wait();
  }
  const std::lock_guard lock(name_server.mutex);
  for (const std::string& port : name_server.ports[name]) {
    if (const int error = real("127.0.0.1", port.c_str(), req, pai)) return error;
    pai = &(*pai)->ai_next;
  }
  return name_server.ports[name].empty() ? EAI_NONAME : 0;
}

extern "C" int connect(int fd, const sockaddr* addr, socklen_t len) {
  if (takes_the_target_port.load() && ::bind(fd, addr, len) != 0) std::abort();
  return reinterpret_cast<decltype(&connect)>(::dlsym(RTLD_NEXT, "connect"))(fd, addr, len);
}

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

struct SlowCalls : OnMock {
  static void name(const std::string& host_name, const std::vector<std::string>& addresses) {
    const std::lock_guard lock(name_server.mutex);
    name_server.ports[host_name].clear();
    for (const std::string& each : addresses) name_server.ports[host_name].push_back(each.substr(each.rfind(':') + 1));
  }
  void expect_timers_and_traffic(const Connection& echoing) {
    Signal fired;
    host.transport.call_after(milliseconds(1), [&] { fired.raise(); });
    fired.wait();
    echoing.send("still served");
    EXPECT_EQ(at_bystander.next_text(), "still served");
  }

  Observer at_bystander;
  Observer observer;
  Host host{Waiting::event};
  Listener listener = host.echo();
  Connection bystander = host.transport.connect(listener.address(), at_bystander.handlers());
};

// Each slow call takes longer than all the rest of the test, so none may have ended when the last has begun.
struct SlowDevice : SlowCalls {
  static constexpr std::uint64_t kCalls = 4;

  void SetUp() override {
    if (!is_on_device()) GTEST_SKIP() << "only a device makes such calls";
  }
  void slow_down(const std::string& verb, const std::function<void()>& provoke) {
    const std::uint64_t before = fabric.calls(verb);
    fabric.inject("delay:2s,call=" + verb + ",times=" + std::to_string(kCalls));
    provoke();
    ASSERT_TRUE(comes_true([&] { return fabric.calls(verb) >= before + kCalls; }));
    expect_timers_and_traffic(bystander);
  }
};

TEST_F(SlowDevice, QueuePairsAreSetUpSeveralAtOnceAndOffThePollers) {
  std::vector<Connection> connections;
  slow_down("create_qp", [&] {
    while (connections.size() < kCalls)
      connections.push_back(host.transport.start_connect(listener.address(), observer.handlers()));
  });
  EXPECT_TRUE(echoes(host, listener.address()));
  EXPECT_TRUE(observer.opened.empty());
  for (std::uint64_t i = 0; i < kCalls; ++i) observer.opened.take();
}

TEST_F(SlowDevice, ClientsThatWaitForTheServersDeviceAreNotRefusedAsHalfOpen) {
  const Host server(Waiting::event, {.peer_timeout = milliseconds(5000)});
  const Listener narrow = server.transport.listen(kAnyPort, [](Connection&, Message) {}, {.max_half_open = 1});
  Blockade until_both_have_called(server.runtime.background());
  const std::uint64_t before = fabric.live().qps;
  const std::array clients{host.transport.start_connect(narrow.address(), observer.handlers()),
                           host.transport.start_connect(narrow.address(), observer.handlers())};
  ASSERT_TRUE(comes_true([&] { return fabric.live().qps == before + 2; }));
  fabric.inject("delay:1s,call=create_qp,times=1");
  until_both_have_called.release();
  ASSERT_TRUE(comes_true([&] {
    return !observer.closed.empty() ||
           std::ranges::none_of(clients, [](const Connection& each) { return each.info().backend.empty(); });
  }));
  EXPECT_TRUE(observer.closed.empty());
}

TEST_F(SlowDevice, QueuePairsAreShutDownSeveralAtOnceAndOffThePollers) {
  std::vector<Connection> connections;
  while (connections.size() < kCalls)
    connections.push_back(host.transport.connect(listener.address(), observer.handlers()));
  slow_down("modify_qp", [&] {
    for (const Connection& connection : connections) connection.abort();
  });
  EXPECT_TRUE(observer.closed.empty());
  for (std::uint64_t i = 0; i < kCalls; ++i) EXPECT_EQ(observer.closed.take().code(), Errc::aborted);
}

TEST_F(SlowCalls, SilentNameServerHoldsUpOnlyItsOwnConnectionAndNotEvenTheStop) {
  name("quick.test", {listener.address()});
  const Connection waiting =
      host.transport.start_connect("slow.test:1", observer.handlers(), {.timeout = milliseconds(50)});
  name_server.is_asked_for_slow_name.wait();
  EXPECT_TRUE(says(observer.closed.take(), Errc::timed_out, "name server"));
  expect_timers_and_traffic(bystander);
  EXPECT_TRUE(echoes(host, "quick.test:1"));
  EXPECT_FALSE(host.runtime.stop());
  name_server.may_answer_slow_name.raise();
}

TEST_F(SlowCalls, UnknownNameThrowsIfTheAnswerComesInTimeAndEndsTheConnectionOtherwise) {
  const auto start = [&](const char* address, milliseconds wait) {
    return host.transport.start_connect(address, observer.handlers(), {.lookup_wait = wait});
  };
  EXPECT_TRUE(says(error_of([&] { return start("unknown.test:1", kPatience); }), Errc::invalid_option, "unknown.test"));
  const Connection late = start("slow.test:1", milliseconds(0));
  name_server.is_asked_for_slow_name.wait();
  name_server.may_answer_slow_name.raise();
  EXPECT_TRUE(says(observer.closed.take(), Errc::invalid_option, "slow.test"));
}

// The kernel drops the SYNs for a listener whose queue is full.
TEST_F(SlowCalls, NextAddressIsTriedIfOneDoesNotAnswerItsSyn) {
  const Socket deaf;
  const std::array<Socket, 2> queue{Socket(deaf.address()), Socket(deaf.address())};
  name("two.test", {deaf.address(), listener.address()});
  EXPECT_TRUE(echoes(host, "two.test:1"));
}

TEST_F(SlowCalls, NextAddressIsTriedIfOneAcceptsAndSaysNothing) {
  const Socket mute;
  name("two.test", {mute.address(), listener.address()});
  EXPECT_TRUE(host.transport.connect("two.test:1", {}, {.timeout = milliseconds(3000)}).is_open());
}

TEST_F(SlowCalls, SlowServerIsNotGivenUpForAnAddressThatRefuses) {
  const std::string refusing = Socket().address();
  const Host slow_host(Waiting::event);
  const Listener slow = slow_host.echo();
  name("two.test", {slow.address(), refusing});
  Blockade says_nothing(slow_host.runtime.background());
  const Connection client =
      host.transport.start_connect("two.test:1", observer.handlers(), {.timeout = milliseconds(4000)});
  host.transport.call_after(milliseconds(1500), [&] { says_nothing.release(); });
  EXPECT_TRUE(observer.opened.take().is_open());
}

TEST_F(SlowCalls, SocketThatConnectsToItselfCountsAsRefusedAndFreesThePort) {
  const std::string unused = Socket().address();
  takes_the_target_port = true;
  const Error error = error_of([&] { return host.transport.connect(unused, {}); });
  takes_the_target_port = false;
  EXPECT_EQ(error.code(), std::errc::connection_refused) << error.what();
  EXPECT_TRUE(host.transport.listen(unused, [](Connection&, Message) {}).is_open());
}

}  // namespace
}  // namespace cqpoll::test
