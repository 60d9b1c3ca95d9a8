// What a host decides around the handshake: who may come in, on whose sockets, and for how long to wait.
#include <fcntl.h>

#include <thread>

#include "tests/transport/peers.h"
#include "tests/transport/socket.h"

namespace cqpoll::test {
namespace {

struct Joining : testing::Test {
  Observer at_server;
  Observer at_client;
  Mailbox<OpenSocket> foreigners;
  Host host{Waiting::event};
};

TEST_F(Joining, HelloCarriesDataBothWaysAndTheServerMayRefuse) {
  const std::string token = random_text(kMaxHelloData, 1);
  const auto screen = [&](const std::string& address, std::string_view data) {
    return data == token ? std::nullopt : std::optional("who is " + address.substr(0, 9) + "?");
  };
  const Listener listener = host.listen(at_server, {.data = "welcome", .screen = screen});
  const auto connect = [&](const std::string& data) {
    return host.transport.connect(listener.address(), {}, {.data = data});
  };
  EXPECT_TRUE(says(error_of([&] { connect("wrong"); }), Errc::refused, "who is 127.0.0.1?"));
  EXPECT_TRUE(says(error_of([&] { connect(token + "x"); }), Errc::invalid_option, "4096"));
  const Connection connection = connect(token);
  EXPECT_EQ(connection.info().peer_data, "welcome");
  EXPECT_EQ(connection.info().backend, host.transport.backend());
  EXPECT_TRUE(at_server.opened.take().info().peer_data == token);
}

TEST_F(Joining, ByNameAndOverIpv6) {
  const Listener listener = host.echo();
  EXPECT_TRUE(echoes(host, "localhost" + listener.address().substr(9)));
  Listener v6;
  const Error error = error_of([&] {
    v6 = host.transport.listen("[::1]:0", [](Connection& peer, Message each) { peer.send(std::move(each)); });
  });
  if (error) GTEST_SKIP() << "no IPv6 here: " << error.what();
  EXPECT_TRUE(echoes(host, v6.address()));
}

TEST_F(Joining, HostKeepsItsOwnPortAndHandsOverWhatItHasRead) {
  const Listener listener = host.transport.listen([&](Connection&) { return at_server.handlers(); });
  const Socket own_port;
  const Connection connection =
      host.transport.start_connect({Socket(own_port.address()).duplicate(), ""}, at_client.handlers());
  connection.send("hello");
  OpenSocket accepted{own_port.accept(), std::string(6, '\0')};
  ASSERT_EQ(::recv(accepted.fd, accepted.bytes_read.data(), 6, MSG_WAITALL), 6);
  listener.adopt(accepted);
  EXPECT_EQ(at_server.next_text(), "hello");
  connection.close();
  EXPECT_FALSE(at_client.closed.take());
  EXPECT_TRUE(says(error_of([&] {
                     listener.adopt({::open("/dev/null", O_RDONLY), ""});
                   }),
                   Errc::invalid_option, "not a stream socket"));
}

TEST_F(Joining, ForeignClientIsHandedBackWithEveryByte) {
  const Listener listener =
      host.listen(at_server, {.on_foreign = [&](OpenSocket socket) { foreigners.put(std::move(socket)); }});
  const Socket own_port;
  for (const bool is_adopted : {false, true}) {
    const std::string sniffed = is_adopted ? "CQ is for calling" : "";
    const Socket client(is_adopted ? own_port.address() : listener.address());
    if (is_adopted) listener.adopt({own_port.accept(), sniffed});
    client.write("GET / HTTP/1.1\r\n");
    OpenSocket socket = foreigners.take();
    EXPECT_EQ(::fcntl(socket.fd, F_GETFL) & O_NONBLOCK, is_adopted ? 0 : O_NONBLOCK);
    ::fcntl(socket.fd, F_SETFL, 0);
    for (char byte = 0; byte != '\n' && ::read(socket.fd, &byte, 1) == 1;) socket.bytes_read += byte;
    EXPECT_EQ(socket.bytes_read, sniffed + "GET / HTTP/1.1\r\n");
    EXPECT_EQ(::write(socket.fd, "200", 3), 3);
    ::close(socket.fd);
    EXPECT_EQ(client.read(10), "200");
  }
}

TEST_F(Joining, EmptyListenerClosesTheSocketThatItRefuses) {
  const Socket own_port;
  const Socket client(own_port.address());
  EXPECT_EQ(error_of([&] { Listener().adopt({own_port.accept(), ""}); }).code(), Errc::closed);
  EXPECT_EQ(client.read(1), "");
}

TEST_F(Joining, SlowestHalfOpenCallerMakesWay) {
  const Listener listener = host.listen(at_server, {.max_half_open = 2});
  const Socket slowest(listener.address());
  const Socket slow(listener.address());
  EXPECT_TRUE(host.transport.connect(listener.address(), {}).is_open());
  EXPECT_NE(slowest.read(4096).find("max_half_open"), std::string::npos);
}

TEST_F(Joining, ConnectHasItsOwnDeadlineAndCanBeCancelled) {
  const Socket silent;
  const auto connect = [&](const ConnectOptions& options) {
    return error_of([&] { return host.transport.connect(silent.address(), {}, options); });
  };
  std::stop_source cancel;
  int accepted = -1;
  std::thread canceller([&] {
    accepted = silent.accept();
    cancel.request_stop();
  });
  EXPECT_EQ(connect({.timeout = std::chrono::hours(1), .cancel = cancel.get_token()}).code(), Errc::cancelled);
  canceller.join();
  ::close(accepted);
  EXPECT_TRUE(says(connect({.timeout = std::chrono::milliseconds(20)}), Errc::timed_out, "20 ms"));
}

}  // namespace
}  // namespace cqpoll::test
