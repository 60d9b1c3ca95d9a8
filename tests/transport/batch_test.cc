// Batches on one rail, or on a back end that has none.
#include "tests/transport/batches.h"
#include "tests/transport/first_release.h"

namespace cqpoll::test {
namespace {

struct Batches : testing::TestWithParam<Waiting> {
  ~Batches() override { peers.client_host.runtime.stop(); }

  // For a write without a notice. Each end maps a ring of shared memory at its own address, so ThreadSanitizer cannot
  // see that the server's copy came before the client's `done`.
  bool has_landed(const Scattered& written) const {
    peers.server.poller().synchronize();
    return written.are_sides_equal();
  }

  Peers peers{GetParam()};
  Scattered pages{peers.client_host.transport, peers.server_host.transport, 700};
};
IN_EVERY_WAITING_MODE(Batches);

TEST(PieceLists, MergeOnlyWhatContinuesOnBothSides) {
  PieceList list;
  const std::array<std::uint32_t, 5> local{0, 1, 2, 3, 9};
  const std::array<std::uint32_t, 5> remote{4, 5, 7, 8, 9};
  list.add_pages({local, 10, 100}, {remote, 10}, 10);
  list.add({200, 100, 0});
  list.add({200, 100, 5});
  std::string text;
  for (const auto& [here, there, length] : list.pieces())
    text += std::to_string(here) + ">" + std::to_string(there) + "x" + std::to_string(length) + " ";
  EXPECT_EQ(text, "100>40x20 120>70x20 190>90x15 ");
  EXPECT_TRUE(says(error_of([&] {
                     list.add_pages({local, 10}, {}, 10);
                   }),
                   Errc::invalid_option, "5 local pages with 0"));
}

TEST_P(Batches, NoticeComesOnceEveryByteIsInPlace) {
  ASSERT_FALSE(pages.write(peers.client, pages.batch("written")));
  EXPECT_EQ(peers.at_server.next_text(), "written");
  EXPECT_TRUE(pages.are_sides_equal());
  EXPECT_TRUE(pages.succeeds());

  pages.change_near_side();
  ASSERT_FALSE(pages.read(peers.client, pages.batch("read")));
  EXPECT_TRUE(pages.succeeds());
  EXPECT_TRUE(pages.are_sides_equal());
  EXPECT_EQ(peers.at_server.next_text(), "read");
  const Traffic traffic = peers.client.stats().traffic;
  EXPECT_EQ(traffic.bytes_written, 700 * PagedText::kPage);
  EXPECT_EQ(traffic.bytes_read, 700 * PagedText::kPage);
  EXPECT_EQ(traffic.emulated_operations, is_on_device() ? 0 : 2);
  EXPECT_TRUE(comes_true([&] { return peers.client.queued_bytes() == 0; }));
}

TEST_P(Batches, ServerStartsOneTooAndCloseWaitsForIt) {
  Scattered back(peers.server_host.transport, peers.client_host.transport, 2, (2 << 20) + 3);
  ASSERT_FALSE(back.write(peers.server, back.batch("written")));
  peers.server.close();
  EXPECT_FALSE(peers.at_client.closed.take());
  EXPECT_EQ(peers.at_client.next_text(), "written");
  EXPECT_TRUE(back.succeeds() && back.are_sides_equal());
  EXPECT_EQ(peers.server.stats().traffic.emulated_operations, is_on_device() ? 0 : 1);
}

TEST_P(Batches, MayHaveVeryManyPiecesOrNone) {
  Scattered tiny(peers.client_host.transport, peers.server_host.transport,
                 GetParam() == Waiting::adaptive ? 100'000 : 1000, 3);
  ASSERT_FALSE(tiny.write(peers.client, tiny.batch()));
  EXPECT_TRUE(tiny.succeeds() && has_landed(tiny));
  ASSERT_FALSE(tiny.write(peers.client, {.notice = Message("nothing"), .notice_stream = 3}));
  EXPECT_TRUE(tiny.succeeds());
  EXPECT_EQ(peers.at_server.next_text(), "nothing");
}

TEST_P(Batches, RefusedOneStaysWithTheCaller) {
  const Exposure read_only = peers.server_host.transport.expose(pages.far.bytes(), Access::read);
  Batch batch = pages.batch("kept");
  // NOLINTBEGIN(bugprone-use-after-move)
  EXPECT_EQ(peers.client.write_batch(read_only.key(), pages.memory, std::move(batch), pages.noted()),
            Errc::access_denied);
  EXPECT_EQ(peers.client.write_batch("nonsense", pages.memory, std::move(batch), pages.noted()), Errc::invalid_option);
  EXPECT_EQ(Connection().write_batch(pages.key, pages.memory, std::move(batch), pages.noted()), Errc::closed);
  EXPECT_TRUE(batch.notice && batch.pieces.pieces().size() == 700);
  // NOLINTEND(bugprone-use-after-move)
  const auto with = [&](const PieceList::Piece& piece) {
    Batch one;
    one.pieces.add(piece);
    return pages.write(peers.client, std::move(one));
  };
  EXPECT_EQ(with({0, pages.far.size() - 7, 8}), Errc::access_denied);
  EXPECT_EQ(with({0, UINT64_MAX - 3, 8}), Errc::access_denied);
  EXPECT_EQ(with({pages.near.size() - 7, 0, 8}), Errc::invalid_option);
  EXPECT_EQ(with({UINT64_MAX - 3, 0, 8}), Errc::invalid_option);
  Batch wrapping;
  wrapping.pieces.add_pages({pages.in_a_row, 1}, {std::vector<std::uint32_t>(700, 2), std::uint64_t{1} << 63}, 1);
  EXPECT_EQ(pages.write(peers.client, std::move(wrapping)), Errc::access_denied);
  EXPECT_EQ(pages.write(peers.client, {.notice_stream = Connection::kStreams}), Errc::invalid_option);
  EXPECT_TRUE(pages.outcomes.empty());
}

TEST_P(Batches, OneThatWasTakenCanBeFilledAgain) {
  Batch batch = pages.batch();
  ASSERT_FALSE(pages.write(peers.client, std::move(batch)));
  batch.pieces.add({0, 699 * PagedText::kPage, 1});  // NOLINT(bugprone-use-after-move)
  ASSERT_FALSE(pages.write(peers.client, std::move(batch)));
  EXPECT_TRUE(pages.succeeds() && pages.succeeds() && has_landed(pages));
  EXPECT_EQ(peers.client.stats().traffic.bytes_written, 700 * PagedText::kPage + 1);
}

TEST_P(Batches, StaleKeyFailsOnlyItsOwnBatch) {
  for (const auto start : {&Scattered::write, &Scattered::read}) {
    Scattered evicted(peers.client_host.transport, peers.server_host.transport, 100);
    evicted.exposure.revoke();
    pages.change_near_side();
    peers.client.send("before");
    ASSERT_FALSE(pages.write(peers.client, pages.batch()));
    ASSERT_FALSE((evicted.*start)(peers.client, evicted.batch("must not come")));
    EXPECT_TRUE(says(evicted.outcomes.take(), Errc::access_denied, "revoked"));
    EXPECT_TRUE(pages.succeeds() && has_landed(pages));
    EXPECT_TRUE(evicted.far.text() == random_text(evicted.far.size(), 2));
    peers.client.send("after");
    EXPECT_EQ(peers.at_server.next_text(), "before");
    EXPECT_EQ(peers.at_server.next_text(), "after");
  }
  EXPECT_EQ(peers.client.stats().traffic.rail_failures, 0);
}

// Without the peer's poller there is neither a rail nor an emulation.
TEST_P(Batches, DeadlineAndCancellationEndOneThatCannotGoOn) {
  Blockade stuck(peers.server.poller());
  std::stop_source cancel;
  Batch cancelled = pages.batch("must not come");
  cancelled.cancel = cancel.get_token();
  Batch late = pages.batch("must not come");
  late.timeout = std::chrono::milliseconds(20);
  ASSERT_FALSE(pages.write(peers.client, std::move(cancelled)));
  ASSERT_FALSE(pages.write(peers.client, std::move(late)));
  EXPECT_EQ(pages.outcomes.take().code(), Errc::timed_out);
  EXPECT_GT(peers.client.queued_bytes(), 700 * sizeof(PieceList::Piece));
  cancel.request_stop();
  EXPECT_EQ(pages.outcomes.take().code(), Errc::cancelled);

  pages.change_near_side();
  ASSERT_FALSE(pages.write(peers.client, pages.batch("next")));
  stuck.release();
  EXPECT_EQ(peers.at_server.next_text(), "next");
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
}

TEST_P(Batches, EachEndsOnceHoweverItEnds) {
  Blockade stuck(peers.server.poller());
  Blockade together(peers.client.poller());
  ASSERT_FALSE(pages.read(peers.client, pages.batch()));
  peers.client.cancel_waiting();
  for (int i = 0; i < 3; ++i) ASSERT_FALSE(pages.read(peers.client, pages.batch()));
  together.release();
  EXPECT_EQ(pages.outcomes.take().code(), Errc::cancelled);
  peers.client.abort();
  for (int i = 0; i < 3; ++i) EXPECT_EQ(pages.outcomes.take().code(), Errc::aborted);
  peers.at_client.closed.take();
  EXPECT_EQ(pages.read(peers.client, pages.batch()), Errc::aborted);
  EXPECT_TRUE(pages.outcomes.empty());
}

TEST_P(Batches, PausedSideStillFinishesItsOwn) {
  peers.client.pause();
  ASSERT_FALSE(pages.read(peers.client, pages.batch()));
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
}

TEST_P(Batches, StopSendsTheBatchThatItHadTaken) {
  ASSERT_FALSE(pages.write(peers.client, pages.batch("written")));
  peers.client_host.runtime.stop();
  EXPECT_TRUE(pages.succeeds());
  EXPECT_EQ(peers.at_server.next_text(), "written");
  EXPECT_TRUE(pages.are_sides_equal());
}

TEST_P(Batches, EmulationCanBeForbidden) {
  Peers strict(GetParam(), {.allow_emulation = false});
  Scattered own(strict.client_host.transport, strict.server_host.transport, 3);
  const std::string without_devices = own.key.substr(0, 28) + std::string(4, '\0');
  EXPECT_EQ(strict.client.read(without_devices, 0, own.memory, own.near.bytes(), own.noted()), Errc::needs_device);
  ASSERT_FALSE(strict.client.read_batch(without_devices, own.memory, own.batch(), own.noted()));
  EXPECT_TRUE(says(own.outcomes.take(), Errc::needs_device, "allow_emulation"));
  ASSERT_FALSE(own.read(strict.client, own.batch()));
  EXPECT_EQ(own.outcomes.take().code(), is_on_device() ? std::error_code() : Errc::needs_device);
  EXPECT_EQ(strict.client.stats().traffic.emulated_operations, 0);
  EXPECT_TRUE(strict.client.is_open());
}

TEST_P(Batches, PeerWithoutThemGetsOrdinaryOperations) {
  if (path_has("shm")) GTEST_SKIP() << "the first release has no shm";
  Observer observer;
  const Connection connection = connect_without_bulk(peers.client_host, peers.listener, observer.handlers());
  ASSERT_FALSE(pages.write(connection, pages.batch("written")));
  EXPECT_EQ(peers.at_server.next_text(), "written");
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
  pages.change_near_side();
  ASSERT_FALSE(pages.read(connection, pages.batch()));
  EXPECT_TRUE(pages.succeeds() && pages.are_sides_equal());
  EXPECT_TRUE(connection.stats().rails.empty());
  EXPECT_EQ(connection.stats().traffic.bytes_read, 700 * PagedText::kPage);
  if (!is_on_device()) return;

  // The operations wait behind a message that the paused peer gives no credit for.
  peers.at_server.opened.take().pause();
  peers.server.poller().synchronize();
  connection.send(std::string(4 << 20, 'x'));
  Batch late = pages.batch();
  late.timeout = std::chrono::milliseconds(20);
  ASSERT_FALSE(pages.write(connection, std::move(late)));
  EXPECT_EQ(pages.outcomes.take().code(), Errc::timed_out);
  connection.abort();
}

}  // namespace
}  // namespace cqpoll::test
