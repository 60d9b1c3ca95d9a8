// The contract of gRPC's EventEngine::Endpoint, with a bare cqpoll connection at the other end.
#include <arpa/inet.h>

#include "tests/grpc/grpc_hosts.h"

namespace cqpoll::test {
namespace {

using namespace std::chrono_literals;
using grpc_event_engine::experimental::EventEngine;
using grpc_event_engine::experimental::Slice;
using grpc_event_engine::experimental::SliceBuffer;
using EndpointOrFailure = absl::StatusOr<std::unique_ptr<EventEngine::Endpoint>>;

struct ChannelConfig final : grpc_event_engine::experimental::EndpointConfig {
  std::optional<int> GetInt(absl::string_view /*key*/) const override { return std::nullopt; }
  std::optional<absl::string_view> GetString(absl::string_view key) const override {
    return key == "grpc.server_uri" ? std::optional("test") : std::nullopt;
  }
  void* GetVoidPointer(absl::string_view /*key*/) const override { return nullptr; }
};

EndpointOrFailure connect(const std::shared_ptr<EventEngine>& engine, const std::string& address,
                          EventEngine::Duration timeout = kPatience) {
  const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.find(':') + 1)));
  const sockaddr_in name{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  Mailbox<EndpointOrFailure> outcome;
  engine->Connect([&](EndpointOrFailure result) { outcome.put(std::move(result)); },
                  {reinterpret_cast<const sockaddr*>(&name), sizeof(name)}, ChannelConfig(), {}, timeout);
  return outcome.take();
}

struct GrpcEndpoint : GrpcTest {
  explicit GrpcEndpoint(const GrpcOptions& options = {}) : host(options, {.linger = kPatience}) {}

  auto report() {
    return [this](absl::Status status) {
      was_on_poller = PollerHandle::is_any_current();
      outcomes.put(std::move(status));
    };
  }
  absl::Status read() { return endpoint->Read(report(), &received, {}) ? absl::OkStatus() : outcomes.take(); }
  bool start_write(const std::string& text) {
    unsent.Append(Slice::FromCopiedBuffer(text));
    return endpoint->Write(report(), &unsent, {});
  }

  Mailbox<absl::Status> outcomes;
  std::atomic<bool> was_on_poller{false};
  SliceBuffer received;
  SliceBuffer unsent;
  Observer at_peer;
  const Host peer_host{Waiting::event, {.send_queue_bytes = 256 * 1024}};
  const Listener listener = peer_host.listen(at_peer, {.data = "grpc\r\n\r\n"});
  const GrpcHost host;
  std::unique_ptr<EventEngine::Endpoint> endpoint = connect(host.engine, listener.address()).value();
  const Connection peer = at_peer.opened.take();
};

// Sends until the peer's queue is full or `most` bytes have gone, and returns how many have.
std::size_t fill(const Connection& connection, const std::string& text, std::size_t most) {
  std::size_t sent = 0;
  while (sent < most && !connection.send(text)) sent += text.size();
  return sent;
}

TEST_F(GrpcEndpoint, PendingReadCompletesOnThePoller) {
  ASSERT_FALSE(endpoint->Read(report(), &received, {}));
  peer.send("hello");
  EXPECT_TRUE(outcomes.take().ok());
  EXPECT_TRUE(was_on_poller);
  EXPECT_EQ(received[0].as_string_view(), "hello");
}

struct GrpcEndpointOnPool : GrpcEndpoint {
  GrpcEndpointOnPool() : GrpcEndpoint({.read_on_pollers = false}) {}
};

TEST_F(GrpcEndpointOnPool, PendingReadCompletesOffThePoller) {
  ASSERT_FALSE(endpoint->Read(report(), &received, {}));
  peer.send("hello");
  EXPECT_TRUE(outcomes.take().ok());
  EXPECT_FALSE(was_on_poller);
}

TEST_F(GrpcEndpoint, SlicesAreThePoolsBuffersAndOutliveTheEndpoint) {
  const std::string text = random_text(200'000, 1);
  const std::size_t before = pool_usage().in_use;
  std::vector<Slice> kept;
  std::string expected;
  for (std::size_t arrived = 0; expected.size() < 32'000'000; expected += text) {
    ASSERT_FALSE(peer.send_beyond_limit(Message(text)));
    while (arrived < expected.size() + text.size()) {
      ASSERT_TRUE(read().ok());
      arrived += received.Length();
      while (received.Count() != 0) kept.push_back(received.TakeFirst());
    }
  }
  EXPECT_GT(pool_usage().in_use, before + expected.size() / 2);
  endpoint.reset();
  EXPECT_FALSE(at_peer.closed.take());
  std::string all;
  for (const Slice& slice : kept) all += slice.as_string_view();
  EXPECT_TRUE(all == expected);
  kept.clear();
  EXPECT_LT(pool_usage().in_use, before + expected.size() / 2);
}

TEST_F(GrpcEndpoint, EndpointThatIsNotReadPushesBack) {
  constexpr std::size_t kFarTooMuch = 200'000'000;
  const std::string text = random_text(100'000, 2);
  // The sender is taken to be stuck once many turns of both pollers have freed no room.
  std::size_t sent = 0;
  for (int turns = 0; turns < 50 && sent < kFarTooMuch; ++turns) {
    if (const std::size_t more = fill(peer, text, kFarTooMuch); more != 0) sent += more, turns = 0;
    peer.poller().synchronize();
    host.runtime.group().pollers().front().synchronize();
  }
  EXPECT_LT(sent, kFarTooMuch);
  for (std::size_t arrived = 0; arrived < sent; arrived += received.Length()) ASSERT_TRUE(read().ok());
}

TEST_F(GrpcEndpoint, WriteWaitsAfterAboutAMegabyteAndLosesNothing) {
  const std::string text = random_text(3'000'000, 3);
  Blockade sender(host.runtime.group().pollers().front());
  ASSERT_FALSE(start_write(text));
  EXPECT_GT(unsent.Length(), 1'000'000);
  sender.release();
  ASSERT_TRUE(outcomes.take().ok());
  endpoint.reset();
  std::string arrived;
  while (arrived.size() < text.size()) arrived += at_peer.next_text();
  EXPECT_TRUE(arrived == text);
  EXPECT_FALSE(at_peer.closed.take());
}

TEST_F(GrpcEndpoint, BytesThatASliceDoesNotOwnAreCopiedBeforeTheWriteCompletes) {
  std::string text(10'000, 'a');
  Blockade sender(host.runtime.group().pollers().front());
  unsent.Append(Slice(grpc_slice_from_static_buffer(text.data(), text.size())));
  ASSERT_TRUE(endpoint->Write(report(), &unsent, {}));
  std::ranges::fill(text, 'b');
  sender.release();
  EXPECT_TRUE(at_peer.next_text() == std::string(10'000, 'a'));
}

TEST_F(GrpcEndpoint, LastBytesAreReadBeforeAnyWriteReportsTheEnd) {
  peer.send("goodbye");
  peer.close();
  ASSERT_FALSE(at_peer.closed.take());
  ASSERT_TRUE(comes_true([&] { return host.transport.stats().connections.empty(); }));
  EXPECT_TRUE(start_write("a window update"));
  ASSERT_TRUE(read().ok());
  EXPECT_EQ(received[0].as_string_view(), "goodbye");
  EXPECT_TRUE(absl::IsUnavailable(read()));
  EXPECT_EQ(received.Length(), 0);
  ASSERT_FALSE(start_write("too late"));
  EXPECT_TRUE(absl::IsUnavailable(outcomes.take()));
}

TEST_F(GrpcEndpoint, WriteThatAStopRefusesDoesNotDiscardTheOneBefore) {
  const PollerHandle poller = host.runtime.group().pollers().front();
  Blockade sender(poller);
  const std::string text = random_text(900'000, 4);
  ASSERT_TRUE(start_write(text));
  poller.request_stop();
  start_write("too late");
  sender.release();
  std::string arrived;
  while (arrived.size() < text.size()) arrived += at_peer.next_text();
  EXPECT_TRUE(arrived.starts_with(text));
}

TEST_F(GrpcEndpoint, DestructorCancelsBothOperationsWithoutWaitingForThePoller) {
  const Blockade stuck(host.runtime.group().pollers().front());
  ASSERT_FALSE(endpoint->Read(report(), &received, {}));
  ASSERT_FALSE(start_write(std::string(3'000'000, 'x')));
  endpoint.reset();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(absl::IsCancelled(outcomes.take()));
  EXPECT_TRUE(host.engine.connections().empty());
}

TEST_F(GrpcEndpoint, CallbackMayDestroyTheEndpoint) {
  const auto destroy = [&](absl::Status status) {
    endpoint.reset();
    outcomes.put(std::move(status));
  };
  ASSERT_FALSE(endpoint->Read(destroy, &received, {}));
  peer.send("hello");
  EXPECT_TRUE(outcomes.take().ok());
  EXPECT_FALSE(at_peer.closed.take());
}

TEST_F(GrpcEndpoint, ConnectHonoursItsTimeout) {
  const GrpcHost trusting({}, {.peer_timeout = 1h});
  const Blockade silent(peer_host.runtime.background());
  for (const auto timeout : {0ms, 50ms}) {
    EXPECT_TRUE(absl::IsDeadlineExceeded(connect(trusting.engine, listener.address(), timeout).status()));
  }
}

}  // namespace
}  // namespace cqpoll::test
