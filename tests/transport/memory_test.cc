// A user's own memory: sent in place, and read and written by peers.
#include "cqpoll/scope.h"
#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

std::span<std::byte> bytes_in(std::string& text) { return std::as_writable_bytes(std::span(text)); }

struct OwnMemory : testing::TestWithParam<Waiting> {
  static constexpr std::size_t kSize = (2 << 20) + 2 * PagedText::kPage;  // several chunks by either path

  Connection::Done noted() {
    return [this](const Error& error) { outcomes.put(error); };
  }
  Exposure expose(Access access) { return peers.server_host.transport.expose(far.bytes(), access); }

  std::string near = random_text(kSize, 1);
  const PagedText far{random_text(kSize, 2)};
  Mailbox<Error> outcomes;
  Signal released;
  Peers peers{GetParam()};
  Memory memory = peers.client_host.transport.register_memory(bytes_in(near));
};
IN_EVERY_WAITING_MODE(OwnMemory);

TEST_P(OwnMemory, SenderHasItsBufferBackOnceAndOnlyWhenItIsFree) {
  for (const bool is_registered : {true, false}) {
    const std::string sent = near;
    Blockade reader(peers.server.poller());
    const auto on_release = [&] {
      for (char& each : near) ++each;
      released.raise();
    };
    Message message("header");
    message.append(is_registered ? memory.message(bytes_in(near), on_release)
                                 : Message::borrow(bytes_in(near), on_release));
    message.append("trailer");
    ASSERT_FALSE(peers.client.send(std::move(message)));
    peers.client.poller().synchronize();
    reader.release();
    released.wait();
    EXPECT_TRUE(peers.at_server.next_text() == "header" + sent + "trailer");
    EXPECT_FALSE(released.is_raised());
  }
  EXPECT_EQ(error_of([&] { memory.message(far.bytes()); }).code(), Errc::invalid_option);
}

TEST_P(OwnMemory, StaysRegisteredWhileAMessageUsesIt) {
  Message message = with_scope([&] {
    return peers.client_host.transport.register_memory(far.bytes(), [&] { released.raise(); }).message(far.bytes());
  });
  EXPECT_FALSE(released.is_raised());
  ASSERT_FALSE(peers.client.send(std::move(message)));
  EXPECT_TRUE(peers.at_server.next_text() == far.text());
  released.wait();
}

TEST_P(OwnMemory, WriteIsInPlaceWhenALaterMessageArrivesAndReadBringsItBack) {
  const Exposure exposure = expose(Access::read_write);
  const std::string before = far.text();
  peers.client.send("before");
  ASSERT_FALSE(peers.client.write(exposure.key(), 5, memory, bytes_in(near).first(kSize - 9), noted()));
  peers.client.send("after");
  EXPECT_EQ(peers.at_server.next_text(), "before");
  EXPECT_EQ(peers.at_server.next_text(), "after");
  EXPECT_TRUE(far.text() == before.substr(0, 5) + near.substr(0, kSize - 9) + before.substr(kSize - 4));
  ASSERT_FALSE(outcomes.take());

  ASSERT_FALSE(peers.client.read(exposure.key(), kSize, memory, {}, noted()));
  ASSERT_FALSE(peers.client.read(exposure.key(), 0, memory, bytes_in(near), noted()));
  peers.server.close();
  EXPECT_FALSE(outcomes.take());
  EXPECT_FALSE(outcomes.take());
  EXPECT_TRUE(near == far.text());
  EXPECT_FALSE(peers.at_client.closed.take());
}

TEST_P(OwnMemory, PausedSideCanStillRead) {
  const Exposure exposure = expose(Access::read);
  peers.client.pause();
  ASSERT_FALSE(peers.client.read(exposure.key(), 0, memory, bytes_in(near), noted()));
  EXPECT_FALSE(outcomes.take());
}

TEST_P(OwnMemory, WhatTheKeyDoesNotAllowIsRefusedAtOnce) {
  const Exposure exposure = expose(Access::read);
  const auto part = bytes_in(near).first(8);
  EXPECT_EQ(peers.client.write(exposure.key(), 0, memory, part, noted()), Errc::access_denied);
  EXPECT_EQ(peers.client.read(exposure.key(), kSize - 7, memory, part, noted()), Errc::access_denied);
  EXPECT_EQ(peers.client.read(exposure.key(), ~std::uint64_t{0}, memory, part, noted()), Errc::access_denied);
  EXPECT_EQ(peers.client.read("nonsense", 0, memory, part, noted()), Errc::invalid_option);
  EXPECT_EQ(peers.client.read(exposure.key(), 0, memory, far.bytes(), noted()), Errc::invalid_option);
  EXPECT_TRUE(peers.client.is_open() && outcomes.empty());
}

TEST_P(OwnMemory, ForgedOrRevokedKeyReachesNothingAndCostsOnlyThatConnection) {
  const std::string before = far.text();
  const auto half = far.bytes().first(kSize / 2);
  const Exposure read_only = peers.server_host.transport.expose(half, Access::read);
  const Exposure writable = peers.server_host.transport.expose(half, Access::write);
  const Exposure revoked = with_scope([&](ResourceScope& scope) {
    Exposure exposure = expose(Access::write);
    scope.close();
    return exposure;
  });
  const std::array<std::pair<std::string, std::size_t>, 3> attempts{
      {{read_only.key().replace(24, 1, "\x03"), 0},           // its rights
       {writable.key().replace(23, 1, "\x01"), half.size()},  // its length
       {revoked.key(), 0}}};
  for (const auto& [key, offset] : attempts) {
    const Connection connection = peers.client_host.transport.connect(peers.listener.address(), {});
    ASSERT_FALSE(connection.write(key, offset, memory, bytes_in(near).first(64), noted()));
    const Error error = outcomes.take();
    EXPECT_TRUE(error.code() == Errc::access_denied || error.code() == Errc::peer_lost) << error.what();
  }
  EXPECT_TRUE(far.text() == before);
  peers.client.send("unharmed");
  EXPECT_EQ(peers.at_server.next_text(), "unharmed");
}

TEST_P(OwnMemory, EachOperationEndsOnceHoweverItEnds) {
  const Exposure exposure = expose(Access::read);
  const auto start_three = [&] {
    for (int i = 0; i < 3; ++i) ASSERT_FALSE(peers.client.read(exposure.key(), 0, memory, bytes_in(near), noted()));
  };
  Blockade together(peers.client.poller());
  start_three();
  peers.client.cancel_waiting();
  start_three();
  peers.client.abort();
  together.release();
  for (int i = 0; i < 6; ++i) EXPECT_EQ(outcomes.take().code(), i < 3 ? Errc::cancelled : Errc::aborted);
  peers.at_client.closed.take();
  EXPECT_TRUE(outcomes.empty());
  EXPECT_EQ(peers.client.read(exposure.key(), 0, memory, {}, noted()), Errc::aborted);
}

TEST_P(OwnMemory, CancellingDropsTheMessagesBehindAnOperationToo) {
  const Exposure exposure = expose(Access::read);
  Mailbox<std::size_t> dropped;
  Blockade together(peers.client.poller());
  for (int i = 0; i < 20; ++i) ASSERT_FALSE(peers.client.read(exposure.key(), 0, memory, bytes_in(near), noted()));
  ASSERT_FALSE(peers.client.send("withdrawn"));
  peers.client.cancel_waiting([&](std::size_t count) { dropped.put(count); });
  together.release();
  EXPECT_EQ(dropped.take(), 1U);
  ASSERT_FALSE(peers.client.send("kept"));
  EXPECT_EQ(peers.at_server.next_text(), "kept");
  for (int i = 0; i < 20; ++i) outcomes.take();
}

TEST_P(OwnMemory, AssigningOverAHandleReleasesWhatItHeld) {
  memory = peers.client_host.transport.register_memory(bytes_in(near), [this] { released.raise(); });
  memory = peers.client_host.transport.register_memory(bytes_in(near));
  released.wait();
  Exposure exposure = expose(Access::read);
  const std::string old_key = exposure.key();
  exposure = {};
  ASSERT_FALSE(peers.client.read(old_key, 0, memory, bytes_in(near).first(8), noted()));
  EXPECT_TRUE(outcomes.take());
  EXPECT_TRUE(near == random_text(kSize, 1));
}

}  // namespace
}  // namespace cqpoll::test
