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
