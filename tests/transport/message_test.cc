#include <thread>

#include "tests/transport/peers.h"

namespace cqpoll::test {
namespace {

TEST(Message, CopiesAnyRangeAcrossPieces) {
  Message message("abc");
  message.append(Message("defg"));
  ASSERT_EQ(message.piece_count(), 2);
  std::string out = "....";
  EXPECT_EQ(message.copy_to(std::as_writable_bytes(std::span(out)), 2), 4);
  EXPECT_EQ(out, "cdef");
  EXPECT_EQ(message.copy_to(std::as_writable_bytes(std::span(out)), 6), 1);
  EXPECT_EQ(message.copy_to(std::as_writable_bytes(std::span(out)), 99), 0);
}

TEST(Message, SharingCopiesNoBytesAndMovingKeepsThemInPlace) {
  Message message("payload");
  const std::byte* bytes = message.piece(0).data();
  EXPECT_EQ(message.share().piece(0).data(), bytes);
  const Message moved = std::move(message);
  EXPECT_EQ(moved.piece(0).data(), bytes);
}

// Each message has pieces of 1, 2, 3, 4 and 5 bytes.
TEST(Message, SlicesAndDropsAtEveryOffsetWithoutCopying) {
  const std::string text = "abbcccddddeeeee";
  Message whole;
  for (std::size_t size = 1, at = 0; size <= 5; at += size++)
    whole.append(Message::borrow(std::as_bytes(std::span(text).subspan(at, size))));
  for (std::size_t front = 0; front <= text.size() + 1; ++front) {
    for (std::size_t back = 0; back <= text.size() + 1; ++back) {
      const std::string rest = text.substr(std::min(front, text.size()));
      EXPECT_EQ(whole.slice(front, back).to_string(), rest.substr(0, back));
      Message cut = whole.share();
      cut.drop_front(front);
      cut.drop_back(back);
      const std::string expected = rest.substr(0, rest.size() - std::min(back, rest.size()));
      EXPECT_TRUE(cut.empty() || cut.piece(0).data() == reinterpret_cast<const std::byte*>(&text[front]));
      cut.append("+");
      EXPECT_EQ(cut.to_string(), expected + "+");
    }
  }
}

TEST(Message, AppendingAfterADropLeavesBorrowedBytesAlone) {
  const std::string text = "borrowed";
  bool is_released = false;
  Message message = Message::borrow(std::as_bytes(std::span(text)), [&] { is_released = true; });
  message.drop_back(2);
  message.append("XY");
  EXPECT_EQ(message.to_string() + text, "borrowXYborrowed");
  message.drop_front(6);
  EXPECT_TRUE(is_released);
}

TEST(Message, ContiguousFrontCopiesOnlyAHeaderThatIsSplit) {
  for (std::size_t length = 0; length <= 10; ++length) {
    Message message("abc");
    for (const char* more : {"de", "fghi"}) message.append(Message(more));
    const std::byte* const first = message.piece(0).data();
    const std::span<const std::byte> front = message.contiguous_front(length);
    EXPECT_EQ(Message(front).to_string(), std::string("abcdefghi").substr(0, length));
    EXPECT_EQ(message.piece(0).data() == first, length <= 3);
    EXPECT_EQ(message.to_string(), "abcdefghi");
  }
  Message large(std::string(2 << 20, 'x'));
  EXPECT_THROW(large.contiguous_front(large.size()), std::length_error);
}

TEST(Message, MayHaveMorePiecesThanAnyBlockCanList) {
  const Message piece("x");
  Message message;
  for (int i = 0; i < 100'000; ++i) message.append(piece);
  EXPECT_EQ(message.to_string(), std::string(100'000, 'x'));
}

TEST(Message, MayDieOnAnotherThreadOrAfterItsThreadsCache) {
  Message outlives_thread;
  std::thread([&] {
    static thread_local Message outlives_cache;  // made before the pool's thread cache, so destroyed after it
    outlives_cache = Message("late");
    outlives_thread = outlives_cache.share();
    outlives_cache.append(random_text(5000, 1));
  }).join();
  EXPECT_EQ(outlives_thread.to_string(), "late");
}

TEST(Messages, ExtendGivesRoomAtTheEndButNeverInSharedOrBorrowedBytes) {
  const std::string borrowed = "borrowed";
  Message message("own");
  const Message shared = message.share();
  std::ranges::fill(message.extend(2), std::byte{'-'});
  message.append(Message::borrow(std::as_bytes(std::span(borrowed)).first(6)));
  for (std::size_t left = 200'000; left != 0;) {
    const std::span<std::byte> room = message.extend(left);
    std::ranges::fill(room, std::byte{'x'});
    left -= room.size();
  }
  EXPECT_TRUE(message.extend(0).empty());
  EXPECT_TRUE(message.to_string() == "own--borrow" + std::string(200'000, 'x'));
  EXPECT_EQ(shared.to_string() + borrowed, "ownborrowed");
}

}  // namespace
}  // namespace cqpoll::test
