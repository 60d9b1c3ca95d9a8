// Every adapter under every ending. The program must end cleanly, and what it had sent must arrive.
#include <spawn.h>
#include <sys/wait.h>

#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

// The small window makes the bytes take many round trips, so most of them are unsent when the ending begins.
struct Endings : OnMock, testing::WithParamInterface<const char*> {
  static constexpr std::size_t kBytes = 300'000;

  void expect_clean(const std::string& ending) {
    SCOPED_TRACE(ending);
    std::atomic<std::size_t> received{0};
    Signal closed;
    const Listener listener = host.transport.listen(
        kAnyPort,
        [&](Connection&) {
          return Handlers{.on_message = [&](Connection&, const Message& message) { received += message.size(); },
                          .on_close = [&](Connection&, const Error&) { closed.raise(); }};
        },
        {.takes_brpc = true});
    std::array<std::string, 5> words{CQPOLL_ENDING_SUBJECT, GetParam(), ending, listener.address(),
                                     std::to_string(kBytes)};
    std::array<char*, 6> arguments{};
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    pid_t subject = 0;
    ASSERT_EQ(::posix_spawn(&subject, arguments[0], nullptr, nullptr, arguments.data(), environ), 0);

    int status = 0;
    const bool has_ended = comes_true([&] { return ::waitpid(subject, &status, WNOHANG) == subject; });
    if (!has_ended) ::kill(subject, SIGKILL);
    ASSERT_TRUE(has_ended);
    ASSERT_EQ(status, 0);
    closed.wait();
    EXPECT_GE(received, kBytes);
  }

  Host host{Waiting::event, {.rq_size = GetParam() == std::string_view("brpc_wire") ? 16U : 2U, .buffer_size = 1024}};
};
INSTANTIATE_TEST_SUITE_P(Adapter, Endings,
                         testing::Values("connection", "own_poller", "asio", "asio_driver", "protobuf", "thrift"),
                         [](const auto& adapter) { return adapter.param; });
INSTANTIATE_TEST_SUITE_P(Brpc, Endings, testing::Values("brpc_wire"),
                         [](const auto& adapter) { return adapter.param; });

TEST_P(Endings, Stop) { expect_clean("stop"); }

TEST_P(Endings, Exit) {
  for (const char* ending : {"return", "exit_on_another_thread", "exit_in_a_callback"}) expect_clean(ending);
}

TEST_P(Endings, Fork) { expect_clean("fork"); }

// The objects are the adapter's own, the poller if the host drives one, the runtime and the transport.
TEST_P(Endings, DestructionInEachOrder) {
  const std::string_view adapter = GetParam();
  std::string order = adapter == "own_poller" || adapter == "asio_driver" ? "oprt" : "ort";
  do {
    expect_clean("destroy_" + order);
  } while (std::ranges::next_permutation(order).found);
}

}  // namespace
}  // namespace cqpoll::test
