#include <thrift/transport/TBufferTransports.h>

#include <future>

#include "cqpoll/thrift.h"
#include "examples/mirror_handler.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {
namespace {

namespace wire = apache::thrift::transport;
using Failure = wire::TTransportException;

template <class Action>
std::optional<Failure::TTransportExceptionType> failure_of(Action action) try {
  action();
  return std::nullopt;
} catch (const Failure& failure) {
  return failure.getType();
}

struct Thrift : OnMock {
  Thrift() { listener->listen(); }
  std::shared_ptr<thrift::Socket> connect() const {
    auto socket = std::make_shared<thrift::Socket>(host.transport, listener->address());
    socket->open();
    return socket;
  }

  Host host{Waiting::event, {.send_queue_bytes = 100'000}};
  std::shared_ptr<thrift::ServerSocket> listener = std::make_shared<thrift::ServerSocket>(host.transport, kAnyPort);
  std::array<std::uint8_t, 8> room{};
};

TEST_F(Thrift, ServerCarriesAnySizeBareOrFramedAndStopsWithClientsConnected) {
  for (const auto& wrapping : std::array<std::shared_ptr<wire::TTransportFactory>, 2>{
           std::make_shared<wire::TTransportFactory>(), std::make_shared<wire::TFramedTransportFactory>()}) {
    listener->listen();
    auto server = example::make_server(listener, wrapping);
    const auto idle = connect();
    example::MirrorClient client = example::make_client(wrapping->getTransport(connect()));
    std::thread serving([&] { server.serve(); });
    for (const std::size_t size : {0U, 64U, 3U << 20}) {
      std::string reflection;
      client.reflect(reflection, random_text(size, 1));
      EXPECT_TRUE(reflection == random_text(size, 1));
    }
    server.stop();
    serving.join();
    EXPECT_FALSE(idle->peek());
  }
}

TEST_F(Thrift, CloseDeliversWhatWasNotFlushedAndThenComesTheEnd) {
  const auto client = connect();
  const auto server = listener->accept();
  client->write(reinterpret_cast<const std::uint8_t*>("abc"), 3);
  client->close();
  EXPECT_TRUE(server->peek());
  EXPECT_EQ(server->read(room.data(), 2) + server->read(&room[2], 6), 3U);
  EXPECT_STREQ(reinterpret_cast<const char*>(room.data()), "abc");
  EXPECT_EQ(failure_of([&] { server->readAll(room.data(), 1); }), Failure::END_OF_FILE);
  EXPECT_EQ(failure_of([&] { client->read(room.data(), 1); }), Failure::NOT_OPEN);
}

TEST_F(Thrift, TimeoutsAndRefusalsHaveThriftsTypes) {
  const auto client = connect();
  client->setRecvTimeout(10);
  client->setSendTimeout(50);
  EXPECT_EQ(failure_of([&] { client->read(room.data(), 1); }), Failure::TIMED_OUT);
  const std::vector<std::uint8_t> unread(16 << 20);
  EXPECT_EQ(failure_of([&] { client->write(unread.data(), 16 << 20); }), Failure::TIMED_OUT);
  EXPECT_EQ(failure_of([&] { thrift::ServerSocket(host.transport, listener->address()).listen(); }), Failure::NOT_OPEN);

  auto accepting =
      std::async(std::launch::async, [&] { return failure_of([&] { listener->accept(), listener->accept(); }); });
  listener->interrupt();
  EXPECT_EQ(accepting.get(), Failure::INTERRUPTED);
  listener->close();
  client->close();
  EXPECT_EQ(failure_of([&] { client->open(); }), Failure::NOT_OPEN);
}

TEST_F(Thrift, CallbackMayNotOpenASocket) {
  Mailbox<std::optional<Failure::TTransportExceptionType>> outcome;
  host.runtime.group().pollers()[0].post([&] { outcome.put(failure_of([&] { connect(); })); });
  EXPECT_EQ(outcome.take(), Failure::NOT_OPEN);
  EXPECT_EQ(connect()->info().backend, host.transport.backend());
}

}  // namespace
}  // namespace cqpoll::test
