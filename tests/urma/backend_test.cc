// The transport on URMA devices of each kind, and beside verbs.
#include <latch>
#include <thread>

#include "tests/urma/urma_fixture.h"

namespace cqpoll::test {
namespace {

bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

AsGiven on_urma(const std::string& device = "") { return {{.backend = Backend::urma, .device = device}}; }

using UrmaBackEnd = OnUrma;

TEST_F(UrmaBackEnd, AutoPrefersVerbsAndLeavesLiburmaAlone) {
  const Host host(AsGiven{});
  const Listener listener = host.echo();
  EXPECT_EQ(host.transport.connect(listener.address(), {}).info().backend, "verbs");
  EXPECT_EQ(fabric.calls("urma_init"), 0U);
}

TEST_F(UrmaBackEnd, AutoTakesWhatBothEndsHaveAndScreensOnce) {
  const AsGiven automatic{};
  const AsGiven only_finds_urma{{.device = "mockub0"}};
  for (const auto& [ours, theirs] : {std::pair{automatic, on_urma()},
                                     {on_urma(), automatic},
                                     {automatic, only_finds_urma},
                                     {only_finds_urma, automatic}}) {
    Observer observer;
    int screened = 0;
    const Host client(ours);
    const Host server(theirs);
    const Listener listener = server.listen(observer, {.screen = [&](auto&&...) { return ++screened, std::nullopt; }});
    EXPECT_EQ(client.transport.connect(listener.address(), {}, {.data = "me"}).info().device, "mockub0");
    EXPECT_EQ(observer.opened.take().info().peer_data, "me");
    EXPECT_EQ(screened, 1);
  }
}

TEST_F(UrmaBackEnd, EndsWithNothingInCommonFallBackOrSayWhyNot) {
  const Host urma(on_urma());
  const Host verbs(AsGiven{{.backend = Backend::verbs}});
  const Listener listener = urma.echo();
  EXPECT_TRUE(
      says(error_of([&] { return verbs.transport.connect(listener.address(), {}); }), Errc::refused, "urma only"));
  const Host finds_urma(AsGiven{{.device = "mockub0"}});
  const Host finds_verbs(AsGiven{{.device = "mock0"}});
  for (const auto& [client, server] : {std::pair{&finds_urma, &finds_verbs}, {&finds_verbs, &finds_urma}}) {
    const Listener other = server->echo();
    EXPECT_PRED2(has, client->transport.connect(other.address(), {}).info().fallback_reason, "there is no 'mock");
  }
}

TEST_F(UrmaBackEnd, LeavesTheLibraryToWhoeverInitialisedIt) {
  const Side hosts_own;
  EXPECT_EQ(Host(on_urma()).transport.backend(), "urma");
  EXPECT_EQ(fabric.calls("urma_uninit"), 0U);
}

// A process loads the module once, so this needs a new one. Under ASan, a leak would change its exit status.
TEST_F(UrmaBackEnd, ThreadsThatLoadTheModuleTogetherLeaveNoLeak) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto load_together = [] {
    constexpr std::size_t kThreads = 8;
    const Runtime runtime;
    std::latch ready(kThreads);
    std::array<std::jthread, kThreads> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        ready.arrive_and_wait();
        const Transport transport(runtime, {.backend = Backend::urma});
      });
    }
  };
  EXPECT_EXIT((load_together(), std::exit(0)), testing::ExitedWithCode(0), "");
}

TEST_F(UrmaBackEnd, PollerLeavesTheSlowShutDownToAnotherThread) {
  Observer observer;
  const Host client(on_urma());
  const Host server(on_urma());
  const Listener listener = server.echo();
  const Connection connection = client.transport.connect(listener.address(), observer.handlers());
  {
    const Blockade busy(client.runtime.background());
    connection.abort();
    connection.poller().synchronize();
    EXPECT_EQ(fabric.calls("urma_modify_jetty"), 0U);
  }
  EXPECT_EQ(observer.closed.take().code(), Errc::aborted);
  EXPECT_GE(fabric.calls("urma_modify_jetty"), 1U);
}

TEST_F(UrmaBackEnd, DeviceCarriesOperationsUnlessThatWouldWidenTheRights) {
  std::string near = random_text(12 * PagedText::kPage, 1);
  Mailbox<Error> outcome;
  const Host host(on_urma());
  const Listener listener = host.echo();
  const Connection connection = host.transport.connect(listener.address(), {});
  const auto bytes = std::as_writable_bytes(std::span(near));
  const Memory memory = host.transport.register_memory(bytes);
  for (int round = 0; round < 40; ++round) {  // more than are kept imported
    for (const auto& [access, extra] :
         {std::pair{Access::read_write, 0U}, {Access::write, 0U}, {Access::read_write, 1U}}) {
      const PagedText far(std::string(near.size() + extra, ' '));
      const Exposure exposure = host.transport.expose(far.bytes(), access);
      const std::uint64_t imports = fabric.calls("import_seg");
      for (int twice = 0; twice < 2; ++twice)
        connection.write(exposure.key(), 0, memory, bytes, [&](const Error& error) { outcome.put(error); });
      for (int twice = 0; twice < 2; ++twice) ASSERT_FALSE(outcome.take());
      EXPECT_TRUE(far.text().starts_with(near));
      EXPECT_EQ(fabric.calls("import_seg") - imports, access == Access::write || extra != 0 ? 0U : 1U);
    }
  }
  EXPECT_LE(fabric.live().imports, 2U + 32U);
}

TEST_F(UrmaBackEnd, MessageDoesNotPassAWriteThatFailed) {
  const PagedText pages(std::string(PagedText::kPage, 'x'));
  Observer at_server;
  Mailbox<Error> outcome;
  const Host client(on_urma());
  const Host server(on_urma());
  const Listener listener = server.listen(at_server);
  const Connection connection = client.transport.connect(listener.address(), {});
  const auto span = pages.bytes();
  const Memory memory = client.transport.register_memory(span);
  const Exposure exposure = server.transport.expose(span, Access::read_write);
  for (const char* text : {"until both sides", "have their credits"}) {
    connection.send(text);
    at_server.messages.take();
  }
  connection.poller().synchronize();
  {
    Blockade together(connection.poller());
    const Blockade silent(server.runtime.group().pollers()[0]);
    fabric.inject("status:LOC_OPERATION_ERR");
    connection.write(exposure.key(), 0, memory, span, [&](const Error& error) { outcome.put(error); });
    connection.send("it is in place");
    together.release();
    for (int i = 0; i < 2; ++i) connection.poller().synchronize();
  }
  EXPECT_TRUE(outcome.take());
  at_server.closed.take();
  EXPECT_TRUE(at_server.messages.empty());
}

TEST_F(UrmaBackEnd, AbortWithSendsOutstandingTakesBothStepsOfTheFlush) {
  Observer observer;
  const Host host(on_urma());
  const Listener listener = host.echo();
  const Connection connection = host.transport.connect(listener.address(), observer.handlers());
  connection.send(random_text(200'000, 1));
  observer.messages.take();
  fabric.inject("delay:1000s");
  connection.send(random_text(200'000, 1));
  for (int i = 0; i < 2; ++i) connection.poller().synchronize();
  connection.abort();
  EXPECT_TRUE(comes_true([&] { return fabric.live().qps == 0; }));
  EXPECT_GE(fabric.calls("flush_jetty"), 3U);
}

TEST(UrmaMachines, EachModeAndPathCarriesMessagesAndTwoKindsDoNotMix) {
  for (const std::string kind :
       {"jetties = rm", "path = ctp", "jetties = rm\npath = ctp", "max_sge = 1\nmax_inline = 0\nmax_message = 200"}) {
    std::string devices;
    for (const char* name : {"[device a]", "[device b]"})
      devices.append(name).append("\napi = urma\n").append(kind).append("\n");
    const UrmaFabric machine({.machine = devices + "[device c]\napi = urma"});
    const Host client(on_urma("a"));
    const Host server(on_urma("b"));
    EXPECT_TRUE(echoes(client, server.echo().address())) << kind;
    if (kind.starts_with("max")) continue;
    const Listener listener = server.echo();
    EXPECT_TRUE(says(error_of([&] { return Host(on_urma("c")).transport.connect(listener.address(), {}); }),
                     Errc::refused, "differ in mode"));
  }
}

TEST(UrmaMachines, EidsCanBeChosen) {
  const UrmaFabric machine({.machine = "[device udma1]\napi = urma\n[port 1]\neid 3 = 10.0.0.3\neid 7 = 10.0.0.7"});
  EXPECT_PRED2(has, Host(AsGiven{}).transport.explain(), "using udma1 port 1 (it is active), EID 3 = ::ffff:10.0.0.3");
  EXPECT_PRED2(has, Host(on_urma("udma1:1:7")).transport.explain(), "EID 7");
  EXPECT_TRUE(says(error_of([] { Host(on_urma("udma1:1:0")); }), Errc::no_device, "choose from 3, 7"));
}

TEST(UrmaMachines, EachCreationMayFailAndLeavesNothingBehind) {
  for (const char* call : {"init", "create_context", "query_device", "get_eid_list", "register_seg", "create_jfce",
                           "create_jfc", "create_jfr", "create_jetty", "import_jetty", "bind_jetty", "post_jfr_wr"}) {
    for (int nth = 1; nth <= 3; ++nth) {
      UrmaFabric machine({.machine = "[device a]\napi = urma"});
      machine.fabric.inject("fail:urma_" + std::string(call) + ",nth=" + std::to_string(nth));
      const Host host(AsGiven{});  // and so falls back
      EXPECT_TRUE(echoes(host, host.echo().address(), 100)) << call << nth;
      machine.fabric.heal();
    }
  }
}

}  // namespace
}  // namespace cqpoll::test
