#include "cqpoll/scope.h"

#include <coroutine>
#include <thread>

#include "tests/runtime/counting_source.h"
#include "tests/support/waiting.h"

namespace cqpoll::test {
namespace {

struct Scope : testing::Test {
  Owned<char> own(ResourceScope& scope, char name) {
    return scope.adopt(name, [this](char each) { released += each; });
  }
  Registration open() const { return poller.handle().add(std::make_shared<CountingSource>()); }

  std::string released;
  Poller poller;
};

TEST_F(Scope, ReleasesChildrenBeforeParentsAndNewestFirst) {
  ResourceScope outer;
  own(outer, 'a');
  ResourceScope inner(&outer);
  own(inner, 'b');
  own(outer, 'c');
  own(inner, 'd');
  outer.close();
  outer.close();
  EXPECT_EQ(released, "dbca");
  own(inner, 'e');
  EXPECT_EQ(released, "dbcae");
}

TEST_F(Scope, ReleasesOnAnExceptionAndPassesThatOn) {
  const auto fail = [&](ResourceScope& scope) {
    own(scope, 'a');
    scope.adopt(0, [](int) { return EBUSY; });
    throw Error(Errc::aborted, "from the body");
  };
  EXPECT_TRUE(says(error_of([&] { with_scope(fail); }), Errc::aborted, "from the body"));
  EXPECT_EQ(released, "a");
}

TEST_F(Scope, ReleasesTheRestWhenOneFailsAndReportsTheFirst) {
  ResourceScope scope;
  own(scope, 'a');
  scope.adopt(0, [](int) { throw std::logic_error("second"); });
  own(scope, 'b');
  scope.adopt(0, [](int) { return EBUSY; });
  EXPECT_TRUE(says(error_of([&] { scope.close(); }), make_error_code(std::errc::device_or_resource_busy), "deleter"));
  EXPECT_EQ(released, "ba");
}

TEST_F(Scope, ResourceReleasedEarlyLeavesIt) {
  const auto token = std::make_shared<int>();
  ResourceScope scope;
  const Owned<int> early = scope.adopt(1, [token, this](int) { released += 'a'; });
  early.release();
  early.release();
  EXPECT_EQ(token.use_count(), 1);

  const std::weak_ptr<Registration> adopted = scope.adopt(open());
  adopted.lock()->remove({});
  poller.poll_once();
  EXPECT_TRUE(adopted.expired());
  scope.close();
  EXPECT_EQ(released, "a");
}

TEST_F(Scope, HandleKeptPastItIsClosed) {
  Owned<char> owned;
  Registration registration;
  with_scope([&](ResourceScope& scope) {
    owned = own(scope, 'a');
    registration = open();
    EXPECT_EQ(owned.get(), 'a');
  });
  EXPECT_FALSE(owned || registration);
  EXPECT_EQ(error_of([&] { owned.get(); }).code(), Errc::closed);
  bool done = false;
  registration.remove([&] { done = true; });
  poller.poll_once();
  EXPECT_TRUE(done);
}

TEST_F(Scope, WhatIsReturnedOrLetOutMovesOneScopeOut) {
  Owned<char> escaped;
  std::optional<Registration> inside;
  with_scope([&](ResourceScope& outer) {
    auto [registration, many] = with_scope([&](ResourceScope& inner) {
      inner.let_out(escaped = own(inner, 'a'));
      own(inner, 'x');
      return std::pair(std::optional(open()), std::vector{own(inner, 'b'), own(inner, 'c')});
    });
    EXPECT_EQ(released, "x");
    EXPECT_TRUE(*registration);
    inside = std::move(registration);
    outer.let_out(escaped);
  });
  EXPECT_EQ(released, "xcb");
  EXPECT_FALSE(*inside);
  escaped = {};
  EXPECT_EQ(released, "xcba");
}

TEST_F(Scope, IsCurrentOnlyOnItsThreadAndUpToASuspension) {
  struct Coroutine {
    struct promise_type {  // NOLINT(readability-identifier-naming)
      Coroutine get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
      std::suspend_never initial_suspend() { return {}; }
      std::suspend_never final_suspend() noexcept { return {}; }
      void return_void() {}
      void unhandled_exception() {}
    };
    std::coroutine_handle<> resume;
  };
  std::array<Registration, 3> opened;
  ResourceScope scope;
  const auto body = [&]() -> Coroutine {
    opened[0] = open();
    std::thread([&] { opened[1] = open(); }).join();
    co_await std::suspend_always();
    opened[2] = open();
  };
  scope.run(body).resume();
  scope.close();
  EXPECT_TRUE(!opened[0] && opened[1] && opened[2]);
}

TEST_F(Scope, ClosingWaitsForARunningCallback) {
  const PollerGroup group(group_options(Waiting::event));
  ResourceScope scope;
  const auto source = std::make_shared<CountingSource>();
  scope.adopt(source.get(), [&](CountingSource*) { released = source.use_count() == 1 ? "after" : "too early"; });
  scope.adopt(group.pollers()[0].add(source));
  Blockade blockade(group.pollers()[0]);
  std::thread closer([&] { scope.close(); });
  blockade.release();
  closer.join();
  EXPECT_EQ(released, "after");
}

TEST_F(Scope, DeleterWaitsForARemoveThatIsUnderWayEvenIfTheCloseCannot) {
  const PollerGroup group(group_options(Waiting::event));
  Mailbox<char> deleted;
  const auto note = [&](char name) { deleted.put(name); };
  ResourceScope outer;
  ResourceScope inner(&outer);
  outer.adopt('a', note);
  inner.adopt('b', note);
  const auto registration = inner.adopt(group.pollers()[0].add(std::make_shared<CountingSource>()));
  const auto elsewhere = outer.adopt(open());
  Blockade blockade(group.pollers()[0]);
  registration->remove({});
  poller.handle().post([&] { outer.close(); });
  poller.poll_once();
  EXPECT_FALSE(*elsewhere);
  poller.poll_once();
  poller.poll_once();
  EXPECT_TRUE(deleted.empty());
  blockade.release();
  EXPECT_EQ(deleted.take(), 'b');
  EXPECT_EQ(deleted.take(), 'a');
  group.pollers()[0].synchronize();
}

TEST_F(Scope, CallbackMayCloseOneThatIsWaitingForThatCallback) {
  const PollerGroup group(group_options(Waiting::event));
  Signal inside;
  Signal closing;
  ResourceScope scope;
  own(scope, 'a');
  scope.adopt(group.pollers()[0].add(std::make_shared<CountingSource>()));
  scope.adopt(0, [&](int) { closing.raise(); });
  group.pollers()[0].post([&] {
    inside.raise();
    closing.wait();
    scope.close();
    released += '!';
  });
  inside.wait();
  scope.close();
  EXPECT_EQ(released, "!a");
}

}  // namespace
}  // namespace cqpoll::test
