// The same tests run on tcp::socket and on our stream, with each way of driving its poller.
#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/bind_executor.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/use_future.hpp>

#include "tests/adapters/worlds.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

// The way is chosen at run time, so each test is compiled only twice: once for sockets and once for our stream.
struct Way {
  const char* name;
  std::optional<Waiting> waiting;  // empty for TCP sockets
  bool is_driven = false;
};

struct Streams : OnMock, testing::WithParamInterface<Way> {
  template <class Body>
  void in_world(Body body) {
    const std::optional<Waiting> waiting = GetParam().waiting;
    if (OnSockets sockets; !waiting) return body(sockets, *sockets.io);
    OnCqpoll ours(*waiting, GetParam().is_driven);
    body(ours, *ours.io);
  }
  template <class Body>
  void with_pair(Body body) {
    in_world([&](auto& world, net::io_context& io) {
      auto pair = connected(world);
      body(io, pair.first, pair.second);
    });
  }

  Outcome first;
  Outcome second;
  std::string room = std::string(16, ' ');
};
INSTANTIATE_TEST_SUITE_P(On, Streams,
                         testing::Values(Way{"Sockets"}, Way{"PollerThread", Waiting::adaptive},
                                         Way{"DrivenPolling", Waiting::polling, true},
                                         Way{"DrivenEvent", Waiting::event, true}),
                         [](const auto& way) { return way.param.name; });

auto bytes(std::string_view text) { return net::buffer(text); }

TEST_P(Streams, ConnectAndAcceptEndOnceAndKnowTheirPeer) {
  in_world([&](auto& world, net::io_context& io) {
    auto acceptor = world.listen();
    auto client = world.stream(io.get_executor());
    auto server = world.stream(io.get_executor());
    acceptor.async_accept(server, first.handler());
    client.async_connect(acceptor.local_endpoint(), second.handler());
    run(io);
    EXPECT_TRUE(first.calls == 1 && second.calls == 1 && !first.error && !second.error);
    EXPECT_EQ(client.remote_endpoint(), acceptor.local_endpoint());
    EXPECT_TRUE(server.remote_endpoint().address().is_loopback());

    acceptor.async_accept(server, first.handler());
    acceptor.async_accept([&](ErrorCode error, auto peer) { second.handler()(error, peer.is_open()); });
    const auto address = acceptor.local_endpoint();
    acceptor.close();
    run(io);
    EXPECT_EQ(first.error, net::error::already_open);
    EXPECT_TRUE(second.error == net::error::operation_aborted && second.size == 0);
    ErrorCode error;
    world.stream(io.get_executor()).connect(address, error);
    EXPECT_EQ(error, net::error::connection_refused);
  });
}

TEST_P(Streams, ReadsArePartialAndBuffersAreScatteredAndGathered) {
  with_pair([&](net::io_context&, auto& client, auto& server) {
    net::write(client, std::array{bytes("abc"), bytes(""), bytes("defgh")});
    EXPECT_EQ(server.read_some(net::buffer(room, 2)), 2U);
    EXPECT_EQ(server.available(), 6U);
    EXPECT_EQ(server.read_some(std::array{net::buffer(&room[10], 1), net::buffer(&room[2], 8)}), 6U);
    EXPECT_EQ(room, "abdefgh   c     ");
    EXPECT_EQ(server.read_some(net::mutable_buffer()) + client.write_some(net::const_buffer()), 0U);
  });
}

TEST_P(Streams, HandlerNeverRunsInsideTheCallAndReadsEndInOrder) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    Outcome written;
    server.async_read_some(net::buffer(room, 2), first.handler());
    server.async_read_some(net::buffer(&room[2], 9), second.handler());
    client.async_write_some(bytes("abcde"), written.handler());
    EXPECT_EQ(written.calls, 0);
    run(io);
    EXPECT_EQ(std::tuple(written.size, first.size, second.size), std::tuple(5, 2, 3));
    EXPECT_TRUE(room.starts_with("abcde"));
  });
}

TEST_P(Streams, HalfCloseEndsOneDirectionBehindItsData) {
  with_pair([&](net::io_context&, auto& client, auto& server) {
    ErrorCode error;
    net::write(client, bytes("last words"));
    client.shutdown(client.shutdown_send);
    client.write_some(bytes("more"), error);
    EXPECT_EQ(error, net::error::broken_pipe);
    EXPECT_EQ(net::read(server, net::buffer(room), error), 10U);
    EXPECT_EQ(error, net::error::eof);
    EXPECT_THROW(server.read_some(net::buffer(room)), boost::system::system_error);

    net::write(server, bytes("answer"));
    server.close();
    EXPECT_EQ(net::read(client, net::buffer(room), error), 6U);
    EXPECT_EQ(error, net::error::eof);
    server.read_some(net::buffer(room), error);
    EXPECT_EQ(error, net::error::bad_descriptor);
  });
}

// Runs `io` until bytes have stopped arriving at `reader`. The wait is counted in single bytes that `reader` sends
// back to `writer`. Each such byte needs both ends to take a turn, so a slow machine does not shorten the wait.
template <class Stream>
void run_until_nothing_more_arrives(net::io_context& io, Stream& writer, Stream& reader) {
  ASSERT_TRUE(run_until(io, [&] { return reader.available() != 0; }));
  for (int quiet_turns = 0; quiet_turns < 20;) {
    const std::size_t before = reader.available();
    char byte = 0;
    Outcome read;
    net::write(reader, bytes("x"));
    writer.async_read_some(net::buffer(&byte, 1), read.handler());
    if (!run_until(io, [&] { return read.calls != 0; })) abort_hung_test();
    ASSERT_FALSE(read.error);
    quiet_turns = reader.available() == before ? quiet_turns + 1 : 0;
  }
}

TEST_P(Streams, WriterWaitsForASlowReaderAndEveryByteArrivesBeforeTheEnd) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    const std::string sent = random_text(24 << 20, 1);
    std::string received(sent.size() + 1, ' ');
    net::async_write(client, net::buffer(sent), [&](ErrorCode error, std::size_t size) {
      first.handler()(error, size);
      client.shutdown(client.shutdown_send);
    });
    run_until_nothing_more_arrives(io, client, server);
    EXPECT_EQ(first.calls, 0);
    net::async_read(server, net::buffer(received), second.handler());
    run(io);
    EXPECT_TRUE(!first.error && second.error == net::error::eof && second.size == sent.size());
    EXPECT_TRUE(received.starts_with(sent));
  });
}

TEST_P(Streams, CancellingOneOperationLeavesTheOthersAndLosesNothing) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    for (const auto type :
         {net::cancellation_type::terminal, net::cancellation_type::partial, net::cancellation_type::total}) {
      net::cancellation_signal signal;
      server.async_read_some(net::buffer(room), net::bind_cancellation_slot(signal.slot(), first.handler()));
      server.async_read_some(net::buffer(room), second.handler());
      signal.emit(type);
      net::write(client, bytes("kept"));
      run(io);
      EXPECT_TRUE(first.error == net::error::operation_aborted && !second.error && second.size == 4);
      signal.emit(type);
    }
    EXPECT_EQ(first.calls, 3);
  });
}

TEST_P(Streams, CancelCloseAndDestructionAbortWhatWaitsButAMoveDoesNot) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    server.async_wait(net::socket_base::wait_read, first.handler());
    server.cancel();
    server.async_read_some(net::buffer(room), second.handler());
    auto moved = std::move(server);
    net::write(client, bytes("x"));
    run(io);
    EXPECT_TRUE(first.error == net::error::operation_aborted && second.size == 1);

    moved.async_read_some(net::buffer(room), first.handler());
    { const auto last = std::move(moved); }
    client.async_read_some(net::buffer(room), second.handler());
    run(io);
    EXPECT_TRUE(first.calls == 2 && first.error == net::error::operation_aborted && second.error == net::error::eof);
  });
}

TEST_P(Streams, HandlerRunsOnItsOwnExecutorWhichIsKeptAtWork) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    net::io_context other;
    server.async_read_some(net::buffer(room), net::bind_executor(other, first.handler()));
    other.poll();
    EXPECT_FALSE(other.stopped());
    net::write(client, bytes("x"));
    run(io);
    EXPECT_EQ(first.calls, 0);
    run(other);
    EXPECT_EQ(first.calls, 1);
  });
}

template <class T>
struct CountingAllocator {
  using value_type = T;
  explicit CountingAllocator(int& count) : live(&count) {}
  template <class Other>
  CountingAllocator(const CountingAllocator<Other>& other) : live(other.live) {}
  bool operator==(const CountingAllocator&) const = default;

  T* allocate(std::size_t count) { return ++*live, std::allocator<T>().allocate(count); }
  void deallocate(T* memory, std::size_t count) { --*live, std::allocator<T>().deallocate(memory, count); }

  int* live;
};

TEST_P(Streams, HandlersAllocatorIsUsedAndPaidBackBeforeItRuns) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    int live = 0;
    int live_in_handler = -1;
    server.async_read_some(
        net::buffer(room),
        net::bind_allocator(CountingAllocator<void>(live), [&](ErrorCode, std::size_t) { live_in_handler = live; }));
    EXPECT_EQ(live, 1);
    net::write(client, bytes("x"));
    run(io);
    EXPECT_EQ(live_in_handler, 0);
  });
}

template <class Stream>
net::awaitable<void> read_into(Stream& stream, net::mutable_buffer buffer) {
  co_await stream.async_read_some(buffer, net::use_awaitable);
}

TEST_P(Streams, TakesEachKindOfToken) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    auto lazy = client.async_write_some(bytes("b"), net::deferred);
    std::future<std::size_t> future = client.async_write_some(bytes("a"), net::use_future);
    std::move(lazy)([&, owned = std::make_unique<int>()](ErrorCode, std::size_t) {
      client.async_write_some(bytes("c"), net::detached);
    });
    net::async_read(server, net::buffer(room, 2), [&](ErrorCode, std::size_t) {
      net::co_spawn(io, read_into(server, net::buffer(&room[2], 1)), net::detached);
    });
    run(io);
    EXPECT_EQ(future.get(), 1U);
    EXPECT_TRUE(room.starts_with("abc"));
  });
}

TEST_P(Streams, ExceptionOfAHandlerComesOutOfRunAndTheStreamGoesOn) {
  with_pair([&](net::io_context& io, auto& client, auto& server) {
    server.async_read_some(net::buffer(room), [](ErrorCode, std::size_t) { throw std::range_error(""); });
    client.async_write_some(bytes("x"), first.handler());
    EXPECT_THROW(io.run(), std::range_error);
    server.async_read_some(net::buffer(room), second.handler());
    client.async_write_some(bytes("yz"), first.handler());
    run(io);
    EXPECT_EQ(second.size, 2U);
  });
}

// Echoes one byte `left` times.
template <class Stream>
struct Bouncer {
  void read() {
    stream.async_read_some(net::buffer(&byte, 1), [this](ErrorCode error, std::size_t) {
      EXPECT_TRUE(!error && strand.running_in_this_thread());
      stream.async_write_some(net::buffer(&byte, 1), [this](ErrorCode, std::size_t) {
        if (--left > 0) read();
      });
    });
  }

  net::strand<net::io_context::executor_type> strand;
  Stream stream;
  int left = 200;
  char byte = 0;
};

TEST_P(Streams, StrandsHoldOnAPoolOfThreads) {
  in_world([&](auto& world, net::io_context& io) {
    auto acceptor = world.listen();
    std::deque<Bouncer<decltype(acceptor.accept())>> ends;
    for (int end = 0; end < 8; ++end) {
      const auto strand = net::make_strand(io);
      auto& stream = ends.emplace_back(typename decltype(ends)::value_type{strand, world.stream(strand)}).stream;
      end % 2 == 0 ? stream.connect(acceptor.local_endpoint()) : acceptor.accept(stream);
      if (end % 2 == 0) net::write(stream, bytes("x"));
      ends.back().read();
    }
    {
      const std::array<std::jthread, 2> others{std::jthread([&] { io.run(); }), std::jthread([&] { io.run(); })};
      io.run_for(kPatience);
    }
    for (const auto& end : ends) EXPECT_EQ(end.left, 0);
  });
}

TEST_P(Streams, ContextThatIsDestroyedDestroysWaitingHandlersUnrun) {
  in_world([&](auto& world, net::io_context& io) {
    const auto token = std::make_shared<int>();
    {
      const auto pair = std::make_shared<decltype(connected(world))>(connected(world));
      const auto acceptor = std::make_shared<decltype(world.listen())>(world.listen());
      const auto never = [pair, acceptor, token](auto&&...) { ADD_FAILURE(); };
      pair->first.async_read_some(net::buffer(room), never);
      pair->second.async_read_some(net::buffer(room), net::bind_executor(net::make_strand(io), never));
      pair->first.async_write_some(bytes("races with the shutdown"), never);
      acceptor->async_accept(never);
    }
    world.destroy_context();
    EXPECT_EQ(token.use_count(), 1);
  });
}

}  // namespace
}  // namespace cqpoll::test
