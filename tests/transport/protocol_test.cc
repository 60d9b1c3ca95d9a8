// Connecting, and peers that misbehave. The peer here is written by hand, on sockets and plain verbs, from
// docs/protocol.md alone.
#include <arpa/inet.h>
#include <unistd.h>

#include <cstring>

#include "tests/conformance/verbs_fixture.h"
#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

using namespace std::string_literals;

template <class T>
std::string wire(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string packet(std::uint32_t sequence, const std::string& frames = "", std::uint16_t credits = 0) {
  return "\x01\x00"s + wire(credits) + wire(sequence) + frames;
}

std::string frame(std::uint32_t kind, const std::string& bytes) {
  return wire(kind << 24 | static_cast<std::uint32_t>(bytes.size())) + bytes;
}

std::string hello(const std::string& body, char version = 1) {
  return "CQPL"s + version + '\0' + wire(static_cast<std::uint16_t>(body.size())) + body;
}

std::string hello_body(const std::string& address, std::uint16_t window = 8, std::uint32_t buffer_size = 1024) {
  return "\x01"s + static_cast<char>(address.size()) + wire(window) + wire(buffer_size) + wire(std::uint64_t{1000}) +
         address;
}

class Socket {
 public:
  // Connects to `address`, or, without one, listens.
  explicit Socket(const std::string& address = ":0") {
    const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
    sockaddr_in place{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    auto* generic = reinterpret_cast<sockaddr*>(&place);
    socklen_t size = sizeof(place);
    EXPECT_EQ(port != 0 ? ::connect(fd_, generic, size) : ::bind(fd_, generic, size) + ::listen(fd_, 1), 0);
    ::getsockname(fd_, generic, &size);
    address_ = "127.0.0.1:" + std::to_string(ntohs(place.sin_port));
  }
  ~Socket() { ::close(fd_); }

  const std::string& address() const { return address_; }
  void write(const std::string& bytes) const { ::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }
  std::string read(std::size_t size) const {
    std::string bytes(size, '\0');
    bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(::recv(fd_, bytes.data(), size, MSG_WAITALL), 0)));
    return bytes;
  }

 private:
  const int fd_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string address_;
};

class HandWrittenPeer {
 public:
  explicit HandWrittenPeer(const std::string& server, char version = 1, const std::string& extension = "")
      : socket_(server) {
    const Address& own = endpoint_.address();
    const std::string link = wire(own.qp_number) + wire(own.first_psn) + wire(own.lid) + "\x03\x01" + wire(own.gid);
    for (const char byte : hello(hello_body(link) + extension, version)) socket_.write({byte});
    const std::string reply = socket_.read(8 + 16 + 28);
    EXPECT_EQ(reply.substr(0, 10), "CQPL\x01\x00\x2c\x00\x01\x1c"s);
    Address peer;
    std::memcpy(&peer.qp_number, &reply.at(24), 4);
    std::memcpy(&peer.first_psn, &reply.at(28), 4);
    std::memcpy(&peer.gid, &reply.at(36), 16);
    endpoint_.connect(peer);
    for (std::size_t slot = 0; slot < 8; ++slot) endpoint_.receive({slot, {inbox_.sge(slot * 1024, 1024)}});
    send(packet(0));
    EXPECT_EQ(receive(), packet(0));
  }

  void send(const std::string& bytes) {
    outbox_.store(Bytes(bytes.begin(), bytes.end()));
    EXPECT_EQ(endpoint_.run({.local = {outbox_.sge(0, bytes.size())}}), IBV_WC_SUCCESS);
  }
  std::string receive() {
    const ibv_wc completion = next_completion(endpoint_.recv_cq());
    const Bytes bytes = inbox_.bytes(completion.wr_id * 1024, completion.byte_len);
    return {bytes.begin(), bytes.end()};
  }

 private:
  Device device_;
  Buffer& inbox_ = device_.add_buffer(8192);
  Buffer& outbox_ = device_.add_buffer(8192);
  Endpoint endpoint_{device_};
  Socket socket_;
};

struct Protocol : testing::Test {
  Observer observer;
  Host host{Waiting::event, {.rq_size = 4, .max_message_size = 1000}};
  Listener listener = host.listen(observer);
};

TEST_F(Protocol, FramesShareAPacketOrSpanSeveralAsDocumented) {
  HandWrittenPeer peer(listener.address());
  const Connection connection = observer.opened.take();
  peer.send(packet(1, frame(1, "one") + frame(1, "") + frame(2, "th")));
  peer.send(packet(2, frame(1, "ree")));
  EXPECT_EQ(observer.next_text(), "one");
  EXPECT_EQ(observer.next_text(), "");
  EXPECT_EQ(observer.next_text(), "three");
  EXPECT_EQ(peer.receive(), packet(1, "", 2)) << "half the window is owed";

  Blockade one_turn(connection.poller());
  connection.send("a");
  connection.send("bc");
  one_turn.release();
  EXPECT_EQ(peer.receive(), packet(2, frame(1, "a") + frame(1, "bc")));
  peer.send(packet(3, frame(3, "")));
  EXPECT_EQ(peer.receive(), packet(3, frame(3, ""), 1));
  EXPECT_FALSE(observer.closed.take());
}

TEST_F(Protocol, HelloOfALaterVersionWithMoreFieldsIsUnderstood) {
  const HandWrittenPeer peer(listener.address(), 9, "fields of the future");
  EXPECT_TRUE(observer.opened.take().is_open());
}

TEST_F(Protocol, BadPacketEndsItsConnectionWithTheReason) {
  const std::pair<std::string, const char*> cases[] = {
      {"\x01", "shorter than its header"},
      {"\x02" + packet(1).substr(1), "unknown version"},
      {packet(5), "out of sequence"},
      {packet(1, "", 60'000), "more credits"},
      {packet(1, "xy"), "cut short"},
      {packet(1, frame(1, "abcdef").substr(0, 7)), "longer than its packet"},
      {packet(1, frame(77, "")), "unknown kind"},
      {packet(1, frame(2, std::string(600, 'x')) + frame(2, std::string(600, 'x'))), "max_message_size"},
      {packet(1, frame(2, "half") + frame(3, "")), "inside a message"},
      {packet(1, frame(3, "") + frame(1, "x")), "follows the end"}};
  for (const auto& [bytes, reason] : cases) {
    HandWrittenPeer peer(listener.address());
    Blockade until_it_is_acknowledged(observer.opened.take().poller());
    peer.send(bytes);
    until_it_is_acknowledged.release();
    EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, reason));
  }
  EXPECT_TRUE(observer.messages.empty());
}

TEST_F(Protocol, BadHelloIsRefusedWithTheReason) {
  const std::pair<std::string, const char*> cases[] = {
      {"GET / HT", "does not speak cqpoll: its first bytes are 'GET / HT'"},
      {"\x1b[2J\n", R"('\x1b[2J\x0a')"},
      {"CQPL\x01\x00\xff\xff"s, "longer than 4096"},
      {hello("tiny"), "too short"},
      {hello(hello_body("", 0)), "window"},
      {hello(hello_body("", 8, 1)), "buffer size"},
      {hello(hello_body("nonsense")), "verbs address"}};
  for (const auto& [bytes, reason] : cases) {
    const Socket socket(listener.address());
    socket.write(bytes);
    const std::string reply = socket.read(4096);
    EXPECT_EQ(reply.substr(0, 6), "CQPL\x01\x01");
    EXPECT_NE(reply.find(reason), std::string::npos) << reply;
  }
  EXPECT_TRUE(observer.opened.empty());
}

TEST_F(Protocol, SilentCallerDoesNotHoldUpOthers) {
  const Socket silent(listener.address());
  silent.write("CQ");
  EXPECT_TRUE(host.transport.connect(listener.address(), {}).is_open());
}

TEST_F(Protocol, HandshakeHasADeadlineOnBothSides) {
  const Host impatient(Waiting::event, {.peer_timeout = std::chrono::milliseconds(30)});
  const Socket silent_server;
  EXPECT_TRUE(says(error_of([&] { return impatient.transport.connect(silent_server.address(), {}); }), Errc::timed_out,
                   "30 ms"));
  const Listener impatient_listener = impatient.echo();
  EXPECT_NE(Socket(impatient_listener.address()).read(4096).find("no hello"), std::string::npos);
}

TEST_F(Protocol, SetUpErrorsNameTheCause) {
  const auto connect = [&](const std::string& address) {
    return error_of([&] { return host.transport.connect(address, {}); });
  };
  for (const char* address : {"", "localhost", "localhost:", ":80", "localhost:65536", "localhost:8x", "::1:80"}) {
    EXPECT_TRUE(says(connect(address), Errc::invalid_option, "HOST:PORT")) << address;
  }
  const std::error_code in_use = std::make_error_code(std::errc::address_in_use);
  EXPECT_TRUE(says(error_of([&] { return host.transport.listen(listener.address(), [](Connection&, Message) {}); }),
                   in_use, "another port"));

  const auto open = [&](const TransportOptions& options) {
    return error_of([&] { return Transport(host.runtime, options); });
  };
  EXPECT_TRUE(says(open({.device = "none0"}), Errc::no_device, host.transport.device()));
  EXPECT_TRUE(says(open({.port = 9}), Errc::no_device, "no port 9"));
  EXPECT_TRUE(says(open({.gid_index = 30}), Errc::no_device, "no GID 30"));
  EXPECT_TRUE(says(open({.sq_size = 0}), Errc::invalid_option, "sq_size"));

  Mailbox<Error> from_callback;
  host.runtime.group().pollers()[0].post([&] { from_callback.put(connect(listener.address())); });
  EXPECT_TRUE(says(from_callback.take(), Errc::would_deadlock, "start_connect"));
}

}  // namespace
}  // namespace cqpoll::test
