// Running out of memory may end a connection, but never the process, and nothing may be left waiting. This is a program
// of its own, as it replaces operator new.
#include <dlfcn.h>
#include <execinfo.h>

#include "cqpoll/protobuf.h"
#include "examples/echo_service.h"
#include "tests/support/on_mock.h"

namespace {

// Allocations on cqpoll's threads are numbered, and those from `first_failure` up to `end_of_failures` fail.
std::atomic<std::int64_t> allocations{0};
std::atomic<std::int64_t> first_failure{0};
std::atomic<std::int64_t> end_of_failures{0};
thread_local bool is_exempt = false;

// The mock stands for a device, whose memory is not the process's.
bool is_called_by_the_mock() {
  std::array<void*, 64> frames{};
  const auto count = static_cast<std::size_t>(::backtrace(frames.data(), frames.size()));
  return std::ranges::any_of(std::span(frames).first(count), [](void* frame) {
    Dl_info library{};
    return ::dladdr(frame, &library) != 0 &&
           std::string_view(library.dli_fname).find("libibverbs") != std::string_view::npos;
  });
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  if (!is_exempt) {
    const std::int64_t number = allocations++;
    if (number >= first_failure && number < end_of_failures && !is_called_by_the_mock()) throw std::bad_alloc();
  }
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

// The parameter is how many allocations fail in a row.
struct OutOfMemory : OnMock, testing::WithParamInterface<std::int64_t> {
  OutOfMemory() { is_exempt = true; }

  // Runs `scenario` again and again, with the failures later each time, until they come too late for it.
  void at_every_allocation(const std::function<bool()>& scenario, std::int64_t step = is_exhaustive() ? 1 : 3) const {
    host.runtime.background().synchronize();  // a listener that cannot start closes
    int failed_runs = 0;
    for (std::int64_t skipped = 0;; skipped += step) {
      const std::int64_t first = allocations + skipped;
      first_failure = first;
      end_of_failures = first + GetParam();
      if (!scenario()) ++failed_runs;
      end_of_failures = 0;
      if (allocations < first) break;
    }
    EXPECT_GT(failed_runs, 0);
    EXPECT_TRUE(comes_true(scenario)) << "it works again once there is memory";
  }

  // A step that is lost for want of memory is made up for by a timeout.
  Host host{Waiting::event, {.send_queue_bytes = 1 << 20, .peer_timeout = milliseconds(200)}};
};
INSTANTIATE_TEST_SUITE_P(InARow, OutOfMemory, testing::Values(1, 20));

TEST_P(OutOfMemory, ConnectionEndsWithAnErrorOrHasDeliveredEverything) {
  const Listener listener = host.echo();
  std::vector<std::byte> exposed(100'000);
  std::vector<std::byte> landing(exposed.size());
  const Exposure exposure = host.transport.expose(exposed, Access::read);
  const Memory memory = host.transport.register_memory(landing);
  std::vector<std::byte> landing_of_batch(exposed.size());
  const Memory for_batch = host.transport.register_memory(landing_of_batch);
  const std::string large(300'000, 'x');
  constexpr int kMessages = 100;

  at_every_allocation([&] {
    std::atomic<int> replies{0};
    std::atomic<int> unfinished{1};
    std::atomic<bool> has_failed{false};
    const auto on_message = [&](Connection& self, const Message&) {
      if (++replies == kMessages) self.close();
    };
    const auto on_end = [&](const Error& error) {
      if (error) has_failed = true;
      --unfinished;
    };
    const Connection client = host.transport.start_connect(
        listener.address(),
        {.on_message = on_message, .on_close = [&](Connection&, const Error& error) { on_end(error); }});
    ++unfinished;
    if (client.read(exposure.key(), 0, memory, landing, on_end)) --unfinished;
    ++unfinished;
    Batch batch{.timeout = milliseconds(1000)};
    batch.pieces.add({0, 0, landing.size()});
    if (client.read_batch(exposure.key(), for_batch, std::move(batch), on_end)) --unfinished;
    for (int i = 0; i < kMessages; ++i) client.send_on(i % 2, Message(i == 50 ? large : "small"));
    if (!comes_true([&] { return unfinished == 0; })) abort_hung_test();
    EXPECT_TRUE(has_failed || replies == kMessages);
    return !has_failed;
  });
}

// The fixture fails the test if a registration is left on the device.
TEST_P(OutOfMemory, RegistrationThatThrowsIsUndone) {
  alignas(4096) static std::array<std::byte, 4096> page;
  const auto registers = [&] {
    is_exempt = false;
    bool has_succeeded = true;
    try {
      const Memory memory = host.transport.register_memory(std::span<std::byte>(page));
      const Exposure exposure = host.transport.expose(page, Access::read);
    } catch (const std::bad_alloc&) {
      has_succeeded = false;
    }
    is_exempt = true;
    return has_succeeded;
  };
  at_every_allocation(registers, 1);
}

TEST_P(OutOfMemory, EveryRpcEndsOnce) {
  struct Call final : google::protobuf::Closure {
    void Run() override { ++endings; }

    rpc::Controller controller;
    example::Text reply;
    std::atomic<int> endings{0};
  };
  example::EchoService service;
  const auto at_once = [](const std::function<void()>& task) { task(); };
  const rpc::Server server(host.transport, kAnyPort, {&service}, at_once);
  example::Text request;
  request.set_text("short");

  const auto makes_calls = [&](Wire wire, std::size_t replicas) {
    std::array<Call, 4> calls;
    calls[1].controller.request_attachment() = Message(std::string(70'000, 'x'));
    calls[2].controller.request_metadata()["key"] = "value";
    {
      const rpc::ChannelOptions options{.timeout = milliseconds(500), .connect = {.wire = wire}};
      rpc::Channel channel =
          replicas == 0 ? rpc::Channel(host.transport, server.address(), options)
                        : rpc::Channel(host.transport, rpc::Replicas{std::vector(replicas, server.address())}, options);
      for (Call& call : calls) example::Echoing::Stub(&channel).Echo(&call.controller, &request, &call.reply, &call);
      const auto has_ended = [](const Call& call) { return call.endings != 0; };
      if (!comes_true([&] { return std::ranges::all_of(calls, has_ended); })) abort_hung_test();
    }
    for (const Call& call : calls) {
      EXPECT_EQ(call.endings, 1);
      EXPECT_TRUE(call.controller.Failed() || call.reply.text() == request.text());
    }
    return std::ranges::none_of(calls, [](const Call& call) { return call.controller.Failed(); });
  };
  at_every_allocation([&] { return makes_calls(Wire::cqpoll, 0); });
  if (backend_under_test() == Backend::verbs) at_every_allocation([&] { return makes_calls(Wire::brpc, 1); });
}

}  // namespace
}  // namespace cqpoll::test
