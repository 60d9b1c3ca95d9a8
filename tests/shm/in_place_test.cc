// Messages that the receiver reads where the sender wrote them.
#include "tests/shm/mappings.h"

namespace cqpoll::test {
namespace {

constexpr std::size_t kBlock = 256 * 1024;
const TransportOptions kFourBlocks{.shm = {.in_place_bytes = 4 * kBlock}};

Message filled_for(const Connection& connection, std::string_view text, Message message = {}) {
  while (!text.empty()) {
    const std::span<std::byte> room = connection.extend(message, text.size());
    text.remove_prefix(text.copy(reinterpret_cast<char*>(room.data()), room.size()));
  }
  return message;
}

// Only the peer's blocks are mapped read-only.
std::size_t bytes_in_place(const Message& message) {
  std::size_t bytes = 0;
  for (const Mapping& mapping : mappings_of()) {
    for (std::size_t index = 0; index < message.piece_count(); ++index) {
      if (!mapping.is_writable && mapping.contains(message.piece(index).data())) bytes += message.piece(index).size();
    }
  }
  return bytes;
}

struct InPlace : OnShm {
  Message pass(Message message) {
    EXPECT_FALSE(peers->client.send(std::move(message)));
    return peers->at_server.messages.take();
  }
  // After this, the server has returned the blocks that it has released, and the client has let go of what it has sent.
  void settle() {
    pass(Message("there"));
    peers->server.send("back");
    peers->at_client.messages.take();
    for (int turn = 0; turn < 2; ++turn) peers->server.poller().synchronize();
  }

  std::optional<Peers> peers{std::in_place, Waiting::event, kFourBlocks, kFourBlocks};
};

TEST_F(InPlace, NeedsBothSidesToAgree) {
  const std::string text = random_text(2 * kBlock, 1);
  for (const bool is_client_willing : {true, false}) {
    peers.emplace(Waiting::event, is_client_willing ? kFourBlocks : TransportOptions(),
                  is_client_willing ? TransportOptions() : kFourBlocks);
    const Message copied = pass(filled_for(peers->client, text));
    EXPECT_EQ(bytes_in_place(copied), 0U);
    EXPECT_TRUE(copied.to_string() == text);
  }
}

TEST_F(InPlace, MixesWithCopiedBytesInOneMessage) {
  const std::string body = random_text(kBlock + 20'000, 1);
  Message message = filled_for(peers->client, body, Message("head"));
  message.append("tail");
  const Message received = pass(std::move(message));
  EXPECT_EQ(bytes_in_place(received), body.size());
  EXPECT_TRUE(received.to_string() == "head" + body + "tail");
}

TEST_F(InPlace, KeptMessagesStayAsTheyAreAndFurtherOnesAreCopied) {
  std::vector<Message> kept;
  for (std::uint32_t index = 0; index < 8; ++index) {
    kept.push_back(pass(filled_for(peers->client, random_text(kBlock, index))));
    settle();
  }
  for (std::uint32_t index = 0; index < kept.size(); ++index) {
    EXPECT_EQ(bytes_in_place(kept[index]), index < 4 ? kBlock : 0) << index;
    EXPECT_TRUE(kept[index].to_string() == random_text(kBlock, index)) << index;
  }
  kept.clear();
  settle();
  EXPECT_EQ(bytes_in_place(pass(filled_for(peers->client, random_text(4 * kBlock, 9)))), 4 * kBlock);
}

TEST_F(InPlace, BlockThatWasSentTwiceIsKeptUntilBothMessagesHaveGone) {
  Message twice = filled_for(peers->client, random_text(kBlock, 1));
  pass(twice.share());
  settle();
  peers->server.pause();
  peers->server.poller().synchronize();
  peers->client.send(std::move(twice));
  for (int turn = 0; turn < 2; ++turn) peers->client.poller().synchronize();
  const Message others = filled_for(peers->client, random_text(4 * kBlock, 2));
  peers->server.resume();
  EXPECT_TRUE(peers->at_server.next_text() == random_text(kBlock, 1));
}

TEST_F(InPlace, MessageOutlivesItsConnectionAndIsNeverAppendedToInPlace) {
  const std::string text = random_text(kBlock / 2, 1);
  Message received = pass(filled_for(peers->client, text));
  peers->client.abort();
  peers.reset();
  ASSERT_TRUE(comes_true([] { return mappings_of("cqpoll-doorbell").empty(); }));
  received.append("more");
  EXPECT_EQ(bytes_in_place(received), text.size());
  EXPECT_TRUE(received.to_string() == text + "more");
}

TEST_F(InPlace, MessageIsCopiedWhenItGoesAnywhereElse) {
  Peers others(Waiting::event, kFourBlocks, kFourBlocks);
  const std::string text = random_text(kBlock, 1);
  others.client.send(filled_for(peers->client, text));
  peers->server.send(pass(filled_for(peers->client, text)));
  for (Observer* observer : {&others.at_server, &peers->at_client}) {
    const Message copied = observer->messages.take();
    EXPECT_EQ(bytes_in_place(copied), 0U);
    EXPECT_TRUE(copied.to_string() == text);
  }
}

TEST_F(InPlace, ThreadsNeverGetTheSameBlock) {
  constexpr int kEach = 300;
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c'}) {
    threads.emplace_back([this, letter] {
      for (int left = kEach; left > 0; --left)
        peers->client.send_beyond_limit(filled_for(peers->client, std::string(20'000, letter)));
    });
  }
  for (int left = 3 * kEach; left > 0; --left) {
    const std::string text = peers->at_server.next_text();
    ASSERT_TRUE(text == std::string(20'000, text[0]));
  }
}

}  // namespace
}  // namespace cqpoll::test
