// Tests of what our stream does beyond a socket. stream_test.cc covers what the two have in common.
#include <boost/asio/bind_executor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/strand.hpp>

#include "cqpoll/beast.h"
#include "tests/adapters/worlds.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

// The parameter says whether the io_context drives the poller.
struct Asio : OnMock, testing::WithParamInterface<bool> {
  Outcome first;
  Outcome second;
  std::string room = std::string(16, ' ');
  OnCqpoll world{Waiting::event, GetParam(), {.send_queue_bytes = 1}};
  net::io_context& io = *world.io;
};
INSTANTIATE_TEST_SUITE_P(By, Asio, testing::Bool(),
                         [](const auto& way) { return way.param ? "Context" : "PollerThread"; });

// One batch of completions can end both a waiting read, with data, and a waiting write, with credit. Neither handler
// may be lost, run twice, or run outside its own executor.
TEST_P(Asio, DataAndCreditInOneBatchEndBothOperationsOnceOnTheirExecutors) {
  Observer at_peer;
  const Host peer(Waiting::event, {.rq_size = 1});
  const Listener listener = peer.listen(at_peer);
  asio::Stream stream(io, world.transport);
  stream.connect(listener.address());
  const Connection connection = at_peer.opened.take();
  connection.pause();
  connection.poller().synchronize();

  const auto reading = net::make_strand(io);
  const auto writing = net::make_strand(io);
  const std::string text(20'000, 'x');  // more than the peer has given credit for
  net::write(stream, net::buffer(text));
  stream.async_read_some(net::buffer(room), net::bind_executor(reading, [&](ErrorCode error, std::size_t size) {
                           EXPECT_TRUE(reading.running_in_this_thread());
                           first.handler()(error, size);
                         }));
  stream.async_write_some(net::buffer(text), net::bind_executor(writing, [&](ErrorCode error, std::size_t size) {
                            EXPECT_TRUE(writing.running_in_this_thread());
                            second.handler()(error, size);
                          }));
  ASSERT_TRUE(run_until(io, [&] { return world.transport.stats().traffic.credit_waits != 0; }));
  // A completion passes through the context's queue and then through its strand. These markers take the same way, so
  // the handler of an operation that has ended already would run before them.
  int markers = 0;
  for (const auto& strand : {reading, writing})
    net::post(io, [&markers, strand] { net::post(strand, [&markers] { ++markers; }); });
  ASSERT_TRUE(run_until(io, [&] { return markers == 2; }));
  ASSERT_EQ(first.calls + second.calls, 0);

  {
    Blockade together(connection.poller());
    connection.send("data");
    connection.resume();
  }
  run(io);
  EXPECT_EQ(std::tuple(first.calls, first.size, second.calls, second.size), std::tuple(1, 4, 1, text.size()));
}

// A completion handler runs on its executor, outside every poller callback. Both connections share the only poller, so
// the second connection can progress only if the blocked handler has left that poller free.
TEST_P(Asio, HandlerThatBlocksHoldsUpNoOtherConnection) {
  auto slow = connected(world);
  auto other = connected(world);
  Signal is_blocking;
  Signal has_progressed;
  slow.second.async_read_some(net::buffer(room), [&](ErrorCode, std::size_t) {
    EXPECT_FALSE(PollerHandle::is_any_current());
    is_blocking.raise();
    has_progressed.wait();
  });
  char byte = 0;
  other.second.async_read_some(net::buffer(&byte, 1), [&](ErrorCode, std::size_t) { has_progressed.raise(); });
  {
    const std::array<std::jthread, 2> threads{std::jthread([&] { io.run(); }), std::jthread([&] { io.run(); })};
    slow.first.async_write_some(net::buffer("x", 1), first.handler());
    is_blocking.wait();
    other.first.async_write_some(net::buffer("y", 1), second.handler());
  }
  EXPECT_EQ(byte, 'y');
}

TEST_P(Asio, MessagesKeepTheirBoundsAndMixWithBytes) {
  auto [client, server] = connected(world);
  for (const std::string& text : {std::string("abcdef"), std::string(), random_text(100'000, 1)})
    client.send_message(Message(text));
  EXPECT_EQ(server.read_some(net::buffer(room, 2)), 2U);
  EXPECT_EQ(server.receive_message().to_string(), "cdef");
  EXPECT_TRUE(server.receive_message().empty());
  Message large;
  server.async_receive_message([&](ErrorCode, Message message) { large = std::move(message); });
  run(io);
  EXPECT_TRUE(large.to_string() == random_text(100'000, 1));
  EXPECT_EQ(server.available(), 0U);

  client.close();
  ErrorCode error;
  server.receive_message(error);
  EXPECT_EQ(error, net::error::eof);
}

TEST_P(Asio, BytesFitThemselvesToThePeersLargestMessage) {
  const Host peer(Waiting::event, {.max_message_size = 1000});
  const Listener listener = peer.echo();
  asio::Stream stream(io, world.transport);
  stream.connect(listener.address());
  std::string text = random_text(5000, 1);
  net::write(stream, net::buffer(text));
  text.assign(text.size(), ' ');
  net::read(stream, net::buffer(text));
  EXPECT_TRUE(text == random_text(5000, 1));
  stream.send_message(Message(text), first.error);
  EXPECT_EQ(first.error, net::error::message_size);
}

TEST_P(Asio, LostPeerIsAResetAndNoEndOfFile) {
  Observer at_peer;
  const Host peer(Waiting::event);
  const Listener listener = peer.listen(at_peer);
  asio::Stream stream(io, world.transport);
  stream.connect(listener.address());
  stream.async_read_some(net::buffer(room), first.handler());
  at_peer.opened.take().abort();
  run(io);
  EXPECT_EQ(first.error, net::error::connection_reset);
  EXPECT_TRUE(says(stream.failure(), Errc::peer_lost, listener.address()));
  stream.write_some(net::buffer(room), second.error);
  EXPECT_EQ(second.error, net::error::connection_reset);
}

TEST_P(Asio, BadAddressIsAnErrorCodeWithItsCauseAndTheStreamCanTryAgain) {
  asio::Stream stream(io, world.transport);
  stream.async_connect("no port", first.handler());
  run(io);
  EXPECT_EQ(first.error, net::error::invalid_argument);
  EXPECT_TRUE(says(stream.failure(), Errc::invalid_option, "no port"));
  const asio::Acceptor acceptor = world.listen();
  stream.connect(acceptor.local_endpoint());
  stream.connect(acceptor.local_endpoint(), first.error);
  EXPECT_EQ(first.error, net::error::already_connected);
  EXPECT_THROW(asio::Acceptor(io, world.transport, acceptor.local_endpoint()), boost::system::system_error);
}

TEST_P(Asio, WhatWasWrittenArrivesThoughTheProgramEndsAtOnce) {
  Observer at_peer;
  const Host peer(Waiting::event, {.rq_size = 1});
  const Listener listener = peer.listen(at_peer);
  {
    OnCqpoll brief(Waiting::event, GetParam());
    asio::Stream stream(*brief.io, brief.transport);
    stream.connect(listener.address());
    stream.send_message(Message(random_text(50'000, 1)));
    // Let a waiting handler own the stream, so that the context's destructor closes it. With a driver, such a stream
    // would still be open when the poller stops, because the driver is destroyed before the context.
    if (!GetParam()) {
      const auto owned = std::make_shared<asio::Stream>(std::move(stream));
      owned->async_wait(net::socket_base::wait_read, [owned](ErrorCode) {});
    }
  }
  EXPECT_FALSE(at_peer.closed.take());
  EXPECT_EQ(at_peer.messages.take().size(), 50'000U);
}

// Starts a read and an accept that nothing will satisfy, calls `stop`, and expects both operations to be aborted.
void expect_to_end_what_waits(OnCqpoll& world, const std::function<void()>& stop) {
  Outcome read;
  Outcome accept;
  char byte = 0;
  auto pair = connected(world);
  pair.first.async_read_some(net::buffer(&byte, 1), read.handler());
  asio::Acceptor acceptor = world.listen();
  acceptor.async_accept([&](ErrorCode error, asio::Stream) { accept.error = error; });
  stop();
  run(*world.io);
  EXPECT_EQ(read.error, net::error::connection_aborted);
  EXPECT_EQ(accept.error, net::error::operation_aborted);
}

struct AsioStop : OnMock {};

TEST_F(AsioStop, StoppingTheRuntimeEndsWhatWaitsOnItsPollerThreads) {
  OnCqpoll world(Waiting::event, /*is_driven=*/false);
  expect_to_end_what_waits(world, [&] { world.runtime.stop(); });
}

TEST_F(AsioStop, StoppingTheRuntimeEndsWhatWaitsOnADriver) {
  OnCqpoll world(Waiting::event, /*is_driven=*/true);
  expect_to_end_what_waits(world, [&] { world.runtime.stop(); });
}

TEST_F(AsioStop, DestroyingTheDriverEndsWhatWaitsOnItsPoller) {
  OnCqpoll world(Waiting::event, /*is_driven=*/true);
  expect_to_end_what_waits(world, [&] { world.driver.reset(); });
}

TEST_P(Asio, ContextTakesOnlyOneDriver) {
  const auto driver = GetParam() ? nullptr : std::make_unique<asio::Driver>(io);
  EXPECT_TRUE(says(error_of([&] { asio::Driver{io}; }), Errc::invalid_option, "only one"));
}

TEST_P(Asio, BeastsTeardownOfAnAssignedStreamEndsItProperly) {
  auto ends = connected(world);
  asio::Stream assigned = world.stream(io.get_executor());
  assigned = std::move(ends.first);
  asio::async_teardown(boost::beast::role_type::client, assigned, first.handler());
  EXPECT_EQ(first.calls, 0);
  ends.second.async_read_some(net::buffer(room), second.handler());
  run(io);
  EXPECT_EQ(std::tuple(first.calls, first.error, second.error), std::tuple(1, ErrorCode(), ErrorCode(net::error::eof)));
}

}  // namespace
}  // namespace cqpoll::test
