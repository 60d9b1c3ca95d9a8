// What the connections of one poller share must not let one peer hurt another.
#include <cstring>

#include "tests/support/on_mock.h"
#include "tests/transport/socket.h"
#include "tests/transport/wire.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kLargest = 2 << 20;

// A peer on TCP that begins a message and never finishes it. It stays alive by sending one more byte now and then.
class TricklingPeer {
 public:
  TricklingPeer(const std::string& server, std::size_t first_bytes) : socket_(server) {
    socket_.write(hello(limits_field() + field(3, "")));
    const std::string preamble = socket_.read(8);
    socket_.read(number_at<std::uint16_t>(preamble, 6));
    send("", kPing);
    read_packet();
    send("", kOpen);
    for (std::size_t sent = 0; sent < first_bytes; sent += kPart) send_part(kPart);
    trickle_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested() && send_part(1)) std::this_thread::sleep_for(milliseconds(20));
    });
  }

 private:
  static constexpr std::size_t kPart = 32 * 1024;

  template <class Number>
  static Number number_at(const std::string& bytes, std::size_t offset) {
    Number number = 0;
    std::memcpy(&number, &bytes.at(offset), sizeof(number));
    return number;
  }

  void send(const std::string& frames, char flags) {
    const std::string bytes = packet(sequence_++, frames, 0, flags);
    socket_.write(wire(static_cast<std::uint32_t>(bytes.size())) + bytes);
  }

  // The server has no credit, and so sends only headers. Returns false once it has hung up.
  bool read_packet() {
    const std::string record = socket_.read(12);
    if (record.size() == 12) credits_ += number_at<std::uint16_t>(record, 6);
    return record.size() == 12;
  }

  bool send_part(std::size_t size) {
    while (credits_ == 0) {
      if (!read_packet()) return false;
    }
    --credits_;
    send(frame(2, std::string(size, 'x')), 0);
    return true;
  }

  Socket socket_;
  std::uint32_t sequence_ = 0;
  std::size_t credits_ = 0;
  std::jthread trickle_;
};

struct Reassembly : OnMock {
  // The budget has room for one message, which the trickling peer can reach because the server takes TCP too.
  static AsGiven server_options(milliseconds peer_timeout) {
    return {{.max_message_size = kLargest,
             .peer_timeout = peer_timeout,
             .reassembly_bytes = kLargest,
             .backends = {backend_under_test(), Backend::tcp}}};
  }

  Observer at_server;
  Host client_host{Waiting::event};
};

TEST_F(Reassembly, LargeSendersThatTogetherExceedTheBudgetTakeTurns) {
  for (const std::size_t budget : {kLargest, 2 * kLargest}) {
    Observer at_clients;
    const Host server(Waiting::event, {.max_message_size = kLargest, .reassembly_bytes = budget});
    const Listener listener = server.listen(at_server);
    const std::string text = random_text(kLargest, 1);
    std::vector<Connection> clients;
    for (int i = 0; i < 6; ++i)
      clients.push_back(client_host.transport.connect(listener.address(), at_clients.handlers()));
    Blockade all_at_once(clients[0].poller());
    for (const Connection& client : clients) {
      for (int i = 0; i < 2; ++i) ASSERT_FALSE(client.send(Message::borrow(std::as_bytes(std::span(text)))));
      client.close();
    }
    all_at_once.release();
    for (int i = 0; i < 6; ++i) EXPECT_STREQ(at_clients.closed.take().what(), "no error");
    for (int i = 0; i < 12; ++i) EXPECT_TRUE(at_server.next_text() == text);
  }
}

TEST_F(Reassembly, MessagesOfUpTo256KiBPassAPeerThatHoldsTheWholeBudget) {
  const Host server(server_options(std::chrono::hours(1)));
  const Listener listener = server.listen(at_server);
  const TricklingPeer holder(listener.address(), kLargest / 2);
  const Connection small = client_host.transport.connect(listener.address(), {});
  for (const std::size_t size : {1024U, 256U * 1024}) {
    small.send(random_text(size, 1));
    EXPECT_TRUE(at_server.next_text() == random_text(size, 1));
  }
  EXPECT_TRUE(at_server.closed.empty());
}

TEST_F(Reassembly, PeerThatStallsInsideAMessageLosesItsConnectionOnlyOnceOthersWait) {
  const Host server(server_options(milliseconds(1000)));
  const Listener listener = server.listen(at_server);
  const TricklingPeer holder(listener.address(), kLargest / 2);
  Signal has_stalled;
  server.transport.call_after(milliseconds(1500), [&] { has_stalled.raise(); });
  has_stalled.wait();
  EXPECT_TRUE(at_server.closed.empty());

  const Connection client = client_host.transport.connect(listener.address(), {});
  client.send(random_text(kLargest, 1));
  EXPECT_TRUE(at_server.next_text() == random_text(kLargest, 1));
  EXPECT_TRUE(says(at_server.closed.take(), Errc::timed_out, "stalled inside a message"));
  EXPECT_TRUE(client.is_open());
}

}  // namespace
}  // namespace cqpoll::test
