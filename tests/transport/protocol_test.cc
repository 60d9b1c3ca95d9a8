// Connecting, and peers that misbehave. The peer here is written by hand, on sockets and plain verbs, from
// docs/protocol.md alone.
#include <cstring>

#include "tests/conformance/verbs_fixture.h"
#include "tests/transport/peers.h"
#include "tests/transport/socket.h"
#include "tests/transport/wire.h"

namespace cqpoll::test {
namespace {

using namespace std::string_literals;

std::string hello_body(const std::string& address, std::uint32_t window = 8, std::uint32_t buffer_size = 1024) {
  return limits_field(window, buffer_size) + field(2, "\x01" + wire(std::uint64_t{7}) + address);
}

std::string operation(std::uint32_t kind, std::uint32_t length, const std::string& token = "no token") {
  return frame(4, wire(kind) + wire(length) + token + wire(std::uint64_t{0}));
}

class HandWrittenPeer {
 public:
  explicit HandWrittenPeer(const std::string& server, char version = 1, const std::string& extension = "",
                           bool has_features = false)
      : socket_(server) {
    const Address& own = endpoint_.address();
    const std::string link =
        wire(own.qp_number) + wire(own.first_psn) + wire(own.lid) + "\x03\x01" + wire(own.gid) + wire(1U);
    for (const char byte : hello(hello_body(link) + extension, version)) socket_.write({byte});
    const std::string reply = socket_.read(8 + 20 + 45 + (has_features ? 12 : 0));
    EXPECT_EQ(reply.substr(0, 12), "CQPL\x01\x00"s + (has_features ? '\x4d' : '\x41') + "\x00\x01\x00\x10\x00"s);
    Address peer;
    std::memcpy(&peer.qp_number, &reply.at(41), 4);
    std::memcpy(&peer.first_psn, &reply.at(45), 4);
    std::memcpy(&peer.gid, &reply.at(53), 16);
    endpoint_.connect(peer);
    for (std::size_t slot = 0; slot < 8; ++slot) endpoint_.receive({slot, {inbox_.sge(slot * 1024, 1024)}});
    send(packet(0, "", 0, kPing));
    EXPECT_EQ(receive(), packet(0, "", 0, kPong));
    send(packet(1, "", 8, kOpen));
    EXPECT_EQ(receive(), packet(1, "", 2));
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
  Host host{Waiting::event, {.rq_size = 4, .max_message_size = 1000, .peer_timeout = std::chrono::hours(1)}};
  Listener listener = host.listen(observer);
};

TEST_F(Protocol, FramesShareAPacketOrSpanSeveralAsDocumented) {
  HandWrittenPeer peer(listener.address());
  const Connection connection = observer.opened.take();
  peer.send(packet(2, frame(1, "one") + frame(1, "") + frame(2, "th")));
  EXPECT_EQ(peer.receive(), packet(2, "", 3)) << "half the window is owed, so it doubles";
  peer.send(packet(3, frame(1, "ree")));
  EXPECT_EQ(observer.next_text(), "one");
  EXPECT_EQ(observer.next_text(), "");
  EXPECT_EQ(observer.next_text(), "three");

  Blockade one_turn(connection.poller());
  connection.send("a");
  connection.send("bc");
  one_turn.release();
  EXPECT_EQ(peer.receive(), packet(3, frame(1, "a") + frame(1, "bc"), 1));
  peer.send(packet(4, frame(3, "")));
  EXPECT_EQ(peer.receive(), packet(4, frame(3, ""), 1, kEndSeen));
  Blockade until_it_is_acknowledged(connection.poller());
  peer.send(packet(5, "", 0, kEndSeen));
  until_it_is_acknowledged.release();
  EXPECT_FALSE(observer.closed.take());
}

TEST_F(Protocol, ReaderThatOwesLittleSpeaksUnaskedBeforeItCouldBeTakenForFrozen) {
  const Host ticking(Waiting::event, {.peer_timeout = std::chrono::seconds(4)});
  const Listener its_listener = ticking.listen(observer);
  HandWrittenPeer peer(its_listener.address());
  peer.send(packet(2, frame(1, "doubles the window")));
  EXPECT_EQ(peer.receive(), packet(2, "", 3));
  peer.send(packet(3, frame(1, "a quarter of it")));
  EXPECT_EQ(peer.receive(), packet(3, "", 1));
  observer.opened.take();
}

TEST_F(Protocol, NothingBehindADeniedOperationIsDelivered) {
  std::optional<HandWrittenPeer> peer(listener.address());
  peer->send(packet(2, operation(1, 8) + frame(1, "ready")));
  EXPECT_EQ(peer->receive().substr(8, 8), wire(4U << 24 | 24) + wire(4U));
  peer.reset();
  EXPECT_EQ(observer.closed.take().code(), Errc::access_denied);
  EXPECT_TRUE(observer.messages.empty());
}

TEST_F(Protocol, HelloOfALaterVersionWithMoreFieldsIsUnderstood) {
  const HandWrittenPeer peer(listener.address(), 9, field(999, "of the future"));
  EXPECT_TRUE(observer.opened.take().is_open());
}

// The peer checks that the server's hello is that of version 1, and so claims none of these features.
TEST_F(Protocol, HelloWithUnknownFeaturesIsAcceptedButAnUnknownFrameIsNot) {
  for (const std::string& mask : {std::string(8, '\xf0'), std::string(40, '\xf0'), "\x10"s, ""s}) {
    HandWrittenPeer peer(listener.address(), 1, field(7, mask));
    Blockade until_it_is_acknowledged(observer.opened.take().poller());
    peer.send(packet(2, frame(5, "of a later feature")));
    until_it_is_acknowledged.release();
    EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, "unknown kind"));
  }
}

TEST_F(Protocol, BadPacketEndsItsConnectionWithTheReason) {
  std::string flood;
  std::array<std::byte, 8> memory{};
  const Exposure exposure = host.transport.expose(memory, Access::read);
  for (int i = 0; i < 40; ++i) flood += operation(1, 8, exposure.key().substr(0, 8));
  const std::pair<std::string, const char*> cases[] = {
      {"\x01", "shorter than its header"},
      {"\x02" + packet(2).substr(1), "unknown version"},
      {packet(5), "out of sequence"},
      {packet(2, "", 60'000), "more credits"},
      {packet(2, "", 0, kEndSeen), "an end that was not sent"},
      {packet(2, "xy"), "cut short"},
      {packet(2, frame(1, "abcdef").substr(0, 7)), "longer than its packet"},
      {packet(2, frame(77, "")), "unknown kind"},
      {packet(2, frame(2, std::string(600, 'x')) + frame(1, std::string(600, 'x'))), "max_message_size"},
      {packet(2, frame(2, "half") + frame(3, "")), "inside a message"},
      {packet(2, frame(3, "") + frame(1, "x")), "follows the end"},
      {packet(2, frame(4, "x")), "shorter than its header"},
      {packet(2, operation(1, 1 << 30)), "wrong length"},
      {packet(2, operation(3, 0)), "not made"},
      {packet(2, flood), "too many operations"}};
  for (const auto& [bytes, reason] : cases) {
    HandWrittenPeer peer(listener.address());
    Blockade until_it_is_acknowledged(observer.opened.take().poller());
    peer.send(bytes);
    until_it_is_acknowledged.release();
    EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, reason));
  }
  EXPECT_TRUE(observer.messages.empty());
}

TEST_F(Protocol, StreamsInterleaveAsDocumented) {
  HandWrittenPeer peer(listener.address(), 1, field(7, "\x02"), true);
  const Connection connection = observer.opened.take();
  peer.send(packet(2, frame(2, "la") + frame(16 + 3, "") + frame(1, "first") + frame(16, "") + frame(1, "st")));
  EXPECT_EQ(observer.next_text(), "first");
  EXPECT_EQ(observer.next_text(), "last");
  EXPECT_EQ(peer.receive(), packet(2, "", 3));
  connection.send_on(5, Message("back"));
  EXPECT_EQ(peer.receive(), packet(3, frame(16 + 5, "") + frame(1, "back")));
}

TEST_F(Protocol, BadStreamOrNoteEndsItsConnectionWithTheReason) {
  const auto note = [](char kind, std::uint32_t number = 0, std::uint32_t lane = 0, char flags = 0) {
    return packet(2, wire(number) + kind + flags + "\0\0"s + wire(lane) + std::string(20, '\0'), 0, '\x81');
  };
  const std::string of_batches = frame(16 + 8, "");
  const std::pair<std::string, const char*> cases[] = {
      {packet(2, frame(16 + 9, "")), "stream that does not exist"},
      {packet(2, of_batches + frame(1, "x")), "stream of the batches"},
      {packet(2, frame(17, "") + frame(2, "half") + frame(16, "") + frame(3, "")), "inside a message"},
      {packet(2, operation(5, 0)), "unknown kind"},
      {packet(2, of_batches + operation(5, 8)), "wrong length"},
      {packet(2, of_batches + operation(7, 0)), "not made"},
      {packet(2, "short", 0, '\x81'), "wrong length"},
      {packet(2, note(2).substr(8), 0, '\x80'), "without a ping"},
      {note(2, 1), "out of sequence"},
      {note(3), "no client sends"},
      {note(2), "out of turn"},
      {note(2, 0, 1, 1), "lane that cannot be"},
      {note(6), "only lane for messages"}};
  for (const auto& [bytes, reason] : cases) {
    HandWrittenPeer peer(listener.address(), 1, field(7, "\x02"), true);
    Blockade until_it_is_acknowledged(observer.opened.take().poller());
    peer.send(bytes);
    until_it_is_acknowledged.release();
    EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, reason));
  }
}

TEST_F(Protocol, PacketsWithoutFramesHaveLimitsToo) {
  const Host on_tcp(AsGiven{{.backend = Backend::tcp}});
  const Listener its_listener = on_tcp.listen(observer);
  const auto record = [](const std::string& bytes) { return wire(static_cast<std::uint32_t>(bytes.size())) + bytes; };
  std::string empty_packets;
  for (std::uint32_t sequence = 2; sequence < 9; ++sequence) empty_packets += record(packet(sequence, "", 0, kPong));
  const std::pair<std::string, const char*> cases[] = {
      {record(packet(2, "", 0, kPing)) + record(packet(3, "", 0, kPing)), "pings again"},
      {empty_packets, "nothing in them"}};
  for (const auto& [bytes, reason] : cases) {
    const Socket socket(its_listener.address());
    socket.write(hello(limits_field() + field(3, "")));
    EXPECT_EQ(socket.read(6), "CQPL\x01\x00"s);
    socket.write(record(packet(0, "", 0, kPing)) + record(packet(1, "", 8, kOpen)));
    const Connection connection = observer.opened.take();
    socket.write(bytes);
    EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, reason));
  }
}

// A client that took the credit would send frames on a link that it may yet give up.
TEST_F(Protocol, CreditBeforeThePongIsRefused) {
  const Host on_tcp(AsGiven{{.backend = Backend::tcp}});
  const Socket server;
  const Connection connection = on_tcp.transport.start_connect(server.address(), observer.handlers());
  const int accepted = server.accept();
  const std::string reply = hello(limits_field() + field(3, "")) + wire(8U) + packet(0, "", 2);
  EXPECT_EQ(::write(accepted, reply.data(), reply.size()), std::ssize(reply));
  EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, "more credits"));
  ::close(accepted);
}

TEST_F(Protocol, BadHelloIsRefusedWithTheReason) {
  const std::pair<std::string, const char*> cases[] = {
      {"GET / HT", "does not speak cqpoll: its first bytes are 'GET / HT'"},
      {"\x1b[2J\n", R"('\x1b[2J\x0a')"},
      {"CQPL\x01\x00\xff\xff"s, "longer than 8192"},
      {hello("tiny"), "too short"},
      {hello(""), "no limits"},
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

TEST_F(Protocol, OversizedPacketOnTcpEndsItsConnection) {
  const Host on_tcp(AsGiven{{.backend = Backend::tcp}});
  const Listener its_listener = on_tcp.listen(observer);
  const Socket socket(its_listener.address());
  socket.write(hello(limits_field() + field(3, "")));
  EXPECT_EQ(socket.read(6), "CQPL\x01\x00"s);
  socket.write(wire(8U) + packet(0, "", 0, kPing) + wire(8U) + packet(1, "", 8, kOpen));
  const Connection connection = observer.opened.take();
  socket.write(wire(65'533U));
  EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, "longer than 65532"));
}

TEST_F(Protocol, ServerMayChooseOnlyWhatWasOffered) {
  const Socket server;
  for (const std::string& choice : {field(3, ""), field(2, "\x02" + wire(std::uint64_t{7}) + std::string(32, 'u'))}) {
    const Connection connection = host.transport.start_connect(server.address(), observer.handlers());
    const int accepted = server.accept();
    const std::string reply = hello(limits_field() + choice);
    EXPECT_EQ(::write(accepted, reply.data(), reply.size()), std::ssize(reply));
    EXPECT_TRUE(says(observer.closed.take(), Errc::protocol_error, "not offered"));
    ::close(accepted);
  }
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
    return error_of([&] { return Transport(host.runtime, on_path_under_test(options)); });
  };
  EXPECT_TRUE(says(open({.device = "none0"}), Errc::no_device, host.transport.device()));
  EXPECT_TRUE(says(open({.port = 9}), Errc::no_device, "no port 9"));
  EXPECT_TRUE(says(open({.gid_index = 30}), Errc::no_device, "no GID 30"));
  EXPECT_TRUE(says(open({.device = "a:x"}), Errc::invalid_option, "NAME[:PORT[:GID_INDEX]]"));
  EXPECT_TRUE(says(open({.sq_size = 0}), Errc::invalid_option, "sq_size"));

  Mailbox<Error> from_callback;
  host.runtime.group().pollers()[0].post([&] { from_callback.put(connect(listener.address())); });
  EXPECT_TRUE(says(from_callback.take(), Errc::would_deadlock, "start_connect"));
}

}  // namespace
}  // namespace cqpoll::test
