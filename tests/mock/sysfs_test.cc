// What sysfs shows of a fabric whose state changes. tests/tools/test_sysfs.py covers the ways to read it.
#include <filesystem>
#include <fstream>

#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

struct Sysfs : Instrumented {
  Sysfs() : Instrumented({.machine = "[device one]\n[port 1]\nrate = 25\n[device other]"}) {}

  static std::string attribute(const std::string& name, const std::string& device = "one") {
    std::string line;
    std::getline(std::ifstream("/sys/class/infiniband/" + device + "/ports/1/" + name), line);
    return line;
  }
};

TEST_F(Sysfs, ShowsTheMachineOfTheTestsOwnFabric) {
  EXPECT_EQ(std::string(device.context()->device->ibdev_path), "/sys/class/infiniband/one");
  EXPECT_EQ(attribute("rate"), "25 Gb/sec (1X EDR)");
  EXPECT_EQ(std::tuple(device.port().active_width, device.port().active_speed), std::tuple(1, 32));
  EXPECT_FALSE(std::filesystem::exists("/sys/class/infiniband/mock0"));
}

TEST_F(Sysfs, CountsTheWordsAndPacketsOfEachPort) {
  EXPECT_EQ(attribute("counters/port_xmit_data"), "0");
  Pair pair(device);
  ASSERT_EQ(pair.a.run({IBV_WR_RDMA_WRITE, 0, {source.sge(0, 2052)}, sink.remote()}), IBV_WC_SUCCESS);
  ASSERT_EQ(pair.a.run({IBV_WR_RDMA_READ, 0, {source.sge(0, 8)}, sink.remote()}), IBV_WC_SUCCESS);
  for (const std::string way : {"xmit", "rcv"}) {
    EXPECT_EQ(attribute("counters/port_" + way + "_data"), "515");
    EXPECT_EQ(attribute("counters/port_" + way + "_packets"), "4");
    EXPECT_EQ(attribute("counters/port_" + way + "_data", "other"), "0");
  }
}

TEST_F(Sysfs, CountsRetries) {
  Pair pair(device, {.rnr_retry = 2});
  ASSERT_EQ(pair.a.run({}), IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_EQ(attribute("hw_counters/rnr_nak_retry_err"), "3");
  EXPECT_EQ(attribute("hw_counters/local_ack_timeout_err"), "0");
  Pair unanswered(device, kImpatient);
  unanswered.b.destroy_qp();
  ASSERT_EQ(unanswered.a.run({}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_NE(attribute("hw_counters/local_ack_timeout_err"), "0");
}

TEST_F(Sysfs, FollowsThePortAndTheDevice) {
  EXPECT_EQ(attribute("state"), "4: ACTIVE");
  fabric.inject("flap:one/1,for=1000s");
  fabric.inject("remove:other");
  EXPECT_EQ(std::tuple(attribute("state"), attribute("counters/link_downed")), std::tuple("1: DOWN", "1"));
  EXPECT_FALSE(std::filesystem::exists("/sys/class/infiniband/other"));
  fabric.heal();
  EXPECT_EQ(std::tuple(attribute("state"), attribute("counters/link_downed")), std::tuple("4: ACTIVE", "1"));
  EXPECT_EQ(attribute("state", "other"), "4: ACTIVE");
}

}  // namespace
}  // namespace cqpoll::test
