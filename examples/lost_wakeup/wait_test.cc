#include "wait.h"

#include <cqpoll/mock_gtest.h>

#include "loopback.h"

struct WorstMoment : cqpoll::mock::MockTest {
  WorstMoment() {
    fabric.hold(cqpoll::mock::Completions::all);               // the poll finds nothing,
    fabric.before_arm([this](ibv_cq*) { fabric.release(); });  // and the completion comes just before the arming
    loopback.post_write();
  }

  Loopback loopback;
  ibv_wc completion{};
};

TEST_F(WorstMoment, BuggyWaitSleepsThroughIt) { EXPECT_FALSE(wait_with_bug(loopback.cq(), completion)); }
TEST_F(WorstMoment, CorrectWaitFindsIt) { EXPECT_TRUE(wait_correctly(loopback.cq(), completion)); }
