// Tests of completion tokens, executors, deadlines, and the calls that have a socket's other names.
#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/core/error.hpp>
#include <boost/version.hpp>
#if BOOST_VERSION >= 108600
#include <boost/asio/cancel_after.hpp>
#endif

#include "tests/adapters/worlds.h"
#include "tests/support/on_mock.h"
#include "tests/transport/batches.h"

namespace cqpoll::test {
namespace {

using namespace std::chrono_literals;

// The parameter says whether the io_context drives the poller.
struct AsioTokens : OnMock, testing::WithParamInterface<bool> {
  void run_to_end(net::awaitable<void> coroutine) {
    net::co_spawn(io, std::move(coroutine), [](const std::exception_ptr& failure) {
      if (failure) std::rethrow_exception(failure);
    });
    run(io);
  }

  Outcome reading;
  Outcome writing;
  std::string text = "text";
  std::string room = "    ";
  OnCqpoll world{Waiting::event, GetParam(), {.send_queue_bytes = 1}};
  net::io_context& io = *world.io;
};
INSTANTIATE_TEST_SUITE_P(By, AsioTokens, testing::Bool(),
                         [](const auto& way) { return way.param ? "Context" : "PollerThread"; });

template <class Acceptor, class Stream>
net::awaitable<void> talk_without_tokens(Acceptor acceptor, Stream client, std::string& text, std::string& room) {
  const net::ip::tcp::endpoint endpoint = acceptor.local_endpoint();
  co_await client.async_connect(endpoint);
  Stream server = co_await acceptor.async_accept();
  co_await client.async_send(net::buffer(text, 1));
  co_await client.async_send(net::buffer(text) + 1, MSG_NOSIGNAL);
  co_await server.async_wait(Stream::wait_read);
  co_await server.async_receive(net::buffer(room, 1));
  co_await net::async_read(server, net::buffer(room) + 1);
  co_await server.async_send_message(Message("reply"));
  const Message reply = co_await client.async_receive_message();
  EXPECT_EQ(reply.size(), 5);

  client.close();
  server.close();
  const ConnectOptions options{.data = "again"};
  co_await client.async_connect(endpoint, options);
  co_await acceptor.async_accept(server);
  EXPECT_EQ(server.info().peer_data, "again");
}

net::awaitable<void> write_and_read_back(asio::Stream& client, asio::Stream& server, Scattered& pages) {
  co_await client.async_send_message(Message("fills the send queue"), net::use_awaitable);
  co_await client.async_write_batch(pages.key, pages.memory, pages.batch("landed"), net::use_awaitable);
  co_await server.async_receive_message(net::use_awaitable);
  const Message notice = co_await server.async_receive_message(net::use_awaitable);
  EXPECT_TRUE(notice.to_string() == "landed" && pages.are_sides_equal());
  pages.change_near_side();
  co_await client.async_read_batch(pages.key, pages.memory, pages.batch(), net::use_awaitable);
  EXPECT_TRUE(pages.are_sides_equal());
}

TEST_P(AsioTokens, BatchTakesAnyToken) {
  Scattered pages(world.transport, world.transport, 100);
  auto [client, server] = connected(world);
  run_to_end(write_and_read_back(client, server, pages));
}

TEST_P(AsioTokens, BatchEndsByItsSlotOrWithItsRefusalAndMayOutliveTheContext) {
  const Host stuck(Waiting::event);
  const Listener listener = stuck.echo();
  Scattered pages(world.transport, stuck.transport, 100);
  std::optional<asio::Stream> client(world.stream(io.get_executor()));
  client->connect(listener.address());
  Blockade blockade(stuck.runtime.group().pollers()[0]);
  std::vector<ErrorCode> errors;
  const auto note = [&](ErrorCode error) { errors.push_back(error); };
  net::cancellation_signal signal;
  asio::async_read_batch(io.get_executor(), Connection(), pages.key, pages.memory, pages.batch(), note);
  client->async_write_batch(pages.key, pages.memory, pages.batch(), net::bind_cancellation_slot(signal.slot(), note));
  EXPECT_TRUE(errors.empty());
  signal.emit(net::cancellation_type::terminal);
  run(io);
  EXPECT_TRUE(std::ranges::is_permutation(
      errors, std::vector<ErrorCode>{net::error::broken_pipe, net::error::operation_aborted}));

  client->async_read_batch(pages.key, pages.memory, pages.batch(), note);
  client.reset();
  blockade.release();
  world.destroy_context();
  world.runtime.stop();
  EXPECT_EQ(errors.size(), 2);
}

TEST_P(AsioTokens, ReboundObjectsTakeTheDefaultTokenOfTheirExecutor) {
  run_to_end(talk_without_tokens(net::use_awaitable_t<>::as_default_on(world.listen()),
                                 net::use_awaitable_t<>::as_default_on(world.stream(io.get_executor())), text, room));
  EXPECT_EQ(room, text);
}

TEST_P(AsioTokens, ReboundStreamKeepsItsTypedExecutorAndConvertsBack) {
  using Strand = net::strand<net::io_context::executor_type>;
  static_assert(std::is_same_v<asio::Stream::rebind_executor<net::any_io_executor>::other, asio::Stream>);
  const Strand strand = net::make_strand(io);
  asio::Stream::rebind_executor<Strand>::other typed(strand, world.transport);
  EXPECT_EQ(typed.get_executor(), strand);
  asio::Acceptor acceptor = world.listen();
  typed.connect(acceptor.local_endpoint());
  asio::Stream peer = acceptor.accept(strand);
  peer.send(net::buffer(text));

  asio::Stream plain = std::move(typed);
  plain.async_receive(net::buffer(room), [&](ErrorCode error, std::size_t size) {
    EXPECT_TRUE(strand.running_in_this_thread());
    reading.handler()(error, size);
  });
  run(io);
  EXPECT_EQ(std::tuple(reading.calls, room), std::tuple(1, text));
}

#if BOOST_VERSION >= 108600
TEST_P(AsioTokens, DeferredIsTheDefaultToken) {
  run_to_end(talk_without_tokens(world.listen(), world.stream(io.get_executor()), text, room));
  EXPECT_EQ(room, text);
}

TEST_P(AsioTokens, CancelAfterEndsOnlyItsOperation) {
  auto [client, server] = connected(world);
  asio::Acceptor acceptor = world.listen();
  asio::Stream nobody = world.stream(io.get_executor());
  client.async_read_some(net::buffer(room), net::cancel_after(1ms, reading.handler()));
  acceptor.async_accept(nobody, net::cancel_after(1ms))(writing.handler());
  run(io);
  EXPECT_EQ(reading.error, net::error::operation_aborted);
  EXPECT_EQ(writing.error, net::error::operation_aborted);

  server.send(net::buffer(text));
  net::async_read(client, net::buffer(room), net::cancel_after(1h, reading.handler()));
  run(io);
  EXPECT_EQ(std::tuple(reading.error, room), std::tuple(ErrorCode(), text));
}
#endif

TEST_P(AsioTokens, FlagsThatCannotBeHonouredAreRefusedAndLoseNothing) {
  auto [client, server] = connected(world);
  ErrorCode error;
  EXPECT_EQ(client.send(net::buffer(room), net::socket_base::message_out_of_band, error), 0);
  EXPECT_EQ(error, net::error::operation_not_supported);
  EXPECT_EQ(client.send(net::buffer(text), 0, error), text.size());
  server.wait(asio::Stream::wait_read, error);
  EXPECT_FALSE(error);
  server.async_receive(net::buffer(room), net::socket_base::message_peek, reading.handler());
  run(io);
  EXPECT_EQ(reading.error, net::error::operation_not_supported);
  EXPECT_EQ(server.available(error), text.size());
  EXPECT_EQ(server.receive(net::buffer(room)), text.size());
  EXPECT_EQ(room, text);
}

TEST_P(AsioTokens, GettersAndListeningReportThroughAnErrorCode) {
  ErrorCode error;
  asio::Acceptor acceptor = world.listen();
  const asio::Acceptor second(io, world.transport, acceptor.local_endpoint(error), {}, error);
  EXPECT_EQ(error, net::error::address_in_use);
  second.local_endpoint(error);
  EXPECT_EQ(error, net::error::bad_descriptor);

  asio::Stream stream = world.stream(io.get_executor());
  stream.available(error);
  EXPECT_EQ(error, net::error::bad_descriptor);
  stream.connect(acceptor.local_endpoint());
  EXPECT_EQ(stream.remote_endpoint(error), acceptor.local_endpoint());
  EXPECT_FALSE(error);
}

TEST_P(AsioTokens, MissedDeadlineEndsTheOperationAndClosesTheStream) {
  auto [client, server] = connected(world);
  client.expires_after(20ms);
  client.async_read_some(net::buffer(room), reading.handler());
  run(io);
  EXPECT_EQ(std::tuple(reading.calls, reading.error), std::tuple(1, make_error_code(boost::beast::error::timeout)));
  EXPECT_FALSE(client.is_open());
  ErrorCode error;
  server.read_some(net::buffer(room), error);
  EXPECT_EQ(error, net::error::eof);
}

TEST_P(AsioTokens, PendingOperationKeepsTheDeadlineThatItStartedWith) {
  auto [client, server] = connected(world);
  client.expires_after(1h);
  client.async_read_some(net::buffer(room), reading.handler());
  client.expires_at(std::chrono::steady_clock::now());
  client.async_write_some(net::buffer(text), writing.handler());
  run(io);
  EXPECT_EQ(writing.error, boost::beast::error::timeout);
  EXPECT_EQ(reading.error, net::error::operation_aborted);
}

// run() would not return if the timer outlived its operation.
TEST_P(AsioTokens, DeadlineThatIsMetOrLiftedLeavesNoWork) {
  auto [client, server] = connected(world);
  for (const auto time : {std::chrono::nanoseconds(1h), std::chrono::nanoseconds::max()}) {
    client.expires_after(time);
    client.async_read_some(net::buffer(room), reading.handler());
    server.expires_after(0s);
    server.expires_never();
    server.async_write_some(net::buffer(text), writing.handler());
    run(io);
    EXPECT_EQ(std::tuple(reading.error, writing.error, room), std::tuple(ErrorCode(), ErrorCode(), text));
  }
}

TEST_P(AsioTokens, DeadlineCoversAConnectThatGetsNoAnswer) {
  const net::ip::tcp::acceptor silent(io, kAnyEndpoint);
  asio::Stream stream = world.stream(io.get_executor());
  stream.expires_after(20ms);
  stream.async_connect(silent.local_endpoint(), writing.handler());
  run(io);
  EXPECT_EQ(writing.error, boost::beast::error::timeout);

  const asio::Acceptor acceptor = world.listen();
  stream.expires_never();
  stream.async_connect(acceptor.local_endpoint(), writing.handler());
  run(io);
  EXPECT_FALSE(writing.error);
}

TEST_P(AsioTokens, ContextCanBeDestroyedWhileADeadlineIsPending) {
  auto streams = std::make_shared<std::pair<asio::Stream, asio::Stream>>(connected(world));
  streams->first.expires_after(1h);
  streams->first.async_read_some(net::buffer(room), [streams](ErrorCode, std::size_t) { FAIL(); });
  const std::weak_ptr<void> watched = std::exchange(streams, nullptr);
  world.destroy_context();
  EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace cqpoll::test
