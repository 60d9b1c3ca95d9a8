// The quirks of the vendor profiles, and the rules of the fabric that all hardware has, as a verbs program meets them.
#include <arpa/inet.h>

#include "tests/mock/instrumented.h"

namespace cqpoll::test {
namespace {

using std::chrono::milliseconds;

struct Machine final : Instrumented {
  explicit Machine(const std::string& keys, std::optional<std::uint64_t> chaos_seed = {})
      : Instrumented({.machine = "[device a]\n" + keys, .chaos_seed = chaos_seed}) {}
  void TestBody() override {}
  using Instrumented::fabric;

  Send read(std::uint64_t id = 0) const { return {IBV_WR_RDMA_READ, id, {sink.sge(0, 64)}, source.remote()}; }
};

constexpr ibv_qp_cap kOneSge{.max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1};

ibv_gid gid_of(const char* text) {
  ibv_gid gid{};
  ::inet_pton(AF_INET6, text, gid.raw);
  return gid;
}

TEST(Vendor, ProfileIsTheBaseForTheOtherKeysInAnyOrder) {
  for (const char* keys : {"vendor = irdma\nmax_qp = 7", "max_qp = 7\nvendor = \" IRDMA\""}) {
    const ibv_device_attr limits = Machine(keys).device.limits();
    EXPECT_EQ(std::tuple(limits.vendor_id, limits.max_qp, limits.max_srq), std::tuple(0x8086U, 7, 0));
  }
  EXPECT_TRUE(mentions(refusal_of([] { Machine("vendor = mlx6"); }), {"line 2", "'mlx6' is not a vendor", "bnxt_re"}));
  EXPECT_TRUE(mentions(refusal_of([] { Machine("vendor = hns\napi = urma"); }), {"the other api"}));
}

TEST(Vendor, BroadcomRefusesAnInlineSizeAndLeavesErrnoAlone) {
  const Machine machine("vendor = bnxt_re");
  const Cq cq = machine.device.make_cq(8);
  ibv_qp_init_attr wanted{.send_cq = cq.get(), .recv_cq = cq.get(), .cap = {1, 1, 1, 1, 97}, .qp_type = IBV_QPT_RC};
  errno = EXDEV;
  EXPECT_EQ(ibv_create_qp(machine.device.pd(), &wanted), nullptr);
  EXPECT_EQ(errno, EXDEV);
  wanted.cap.max_inline_data = 96;
  EXPECT_TRUE(Qp(ibv_create_qp(machine.device.pd(), &wanted)));
}

TEST(Vendor, BroadcomHidesASharedReceiveThatWasFlushed) {
  for (const bool hides : {false, true}) {
    Machine machine(hides ? "vendor = bnxt_re" : "vendor = mlx5");
    const Srq srq = machine.device.make_srq(4);
    Pair pair(machine.device, {}, {.srq = srq.get()});
    post_receive(srq.get(), {7, {machine.sink.sge()}});
    machine.fabric.inject("status:WR_FLUSH_ERR,on=recv");
    EXPECT_NE(pair.a.run({.local = {machine.source.sge(0, 8)}}), IBV_WC_SUCCESS);
    EXPECT_EQ(try_completion(pair.b.recv_cq(), milliseconds(hides ? 20 : 10'000)).has_value(), !hides);
  }
}

TEST(Vendor, HuaweiTakesLessInlineThanItReports) {
  Machine machine("vendor = hns");
  for (const std::uint32_t sges : {4U, 10U}) {
    Pair pair(machine.device, {.cap = {8, 8, sges, 1, 128}});
    EXPECT_EQ(pair.a.granted().max_inline_data, 128U);
    Send write = machine.write();
    write.flags |= IBV_SEND_INLINE;
    EXPECT_EQ(try_send(pair.a.qp(), {write}).error, sges == 4 ? EINVAL : 0);
  }
  EXPECT_TRUE(machine.diagnosed({"16 * (max_send_sge - 2)"}));
}

TEST(Vendor, IntelLosesASendThatIsPostedInTheErrorStateBehindAnUnsignalledOne) {
  for (const bool is_queue_empty : {true, false}) {
    const Machine machine("vendor = irdma");
    Pair pair(machine.device);
    Send write = machine.write();
    write.flags = 0;
    if (!is_queue_empty) pair.a.send(write);
    ASSERT_TRUE(is_queue_empty || machine.has_arrived());
    pair.a.enter(IBV_QPS_ERR);
    pair.a.send({.id = 9});
    EXPECT_EQ(try_completion(pair.a.send_cq(), milliseconds(is_queue_empty ? 10'000 : 20)).has_value(), is_queue_empty);
  }
}

TEST(Vendor, ErdmaRefusesPostsInTheErrorStateWithANegativeNumber) {
  const Machine machine("vendor = erdma");
  Pair pair(machine.device, {.cap = kOneSge}, {.cap = kOneSge});
  pair.a.enter(IBV_QPS_ERR);
  EXPECT_EQ(try_send(pair.a.qp(), {{}}).error, -EIO);
  EXPECT_EQ(try_receive(pair.a.qp(), {{}}).error, -EIO);
}

TEST(Vendor, DestroyingAQueuePairPurgesItsCompletionsExceptOnErdma) {
  for (const std::string vendor : {"mlx5", "bnxt_re", "irdma", "hns", "erdma"}) {
    const Machine machine("vendor = " + vendor);
    Pair pair(machine.device, {.cap = kOneSge}, {.cap = kOneSge});
    pair.a.receive({1});
    pair.a.enter(IBV_QPS_ERR);
    pair.a.destroy_qp();
    const bool keeps = vendor == "erdma";
    EXPECT_EQ(try_completion(pair.a.recv_cq(), milliseconds(keeps ? 10'000 : 1)).has_value(), keeps) << vendor;
    EXPECT_EQ(ibv_reg_mr(machine.device.pd(), machine.sink.data(), 0, 0), nullptr) << "an empty region";
  }
}

TEST(Vendor, ReadScattersNoFurtherThanMaxSgeRd) {
  Machine machine("vendor = hns");
  Pair pair(machine.device);
  Send read = machine.read();
  read.local.push_back(machine.sink.sge(64, 64));
  EXPECT_EQ(try_send(pair.a.qp(), {read}).error, EINVAL);
  EXPECT_TRUE(machine.diagnosed({"max_sge_rd"}));
}

TEST(Vendor, MoveToRtrFailsIfNobodyHasTheGid) {
  const Machine machine("vendor = mlx5");
  Endpoint lonely(machine.device);
  lonely.enter(IBV_QPS_INIT);
  EXPECT_EQ(lonely.try_modify(lonely.transition(IBV_QPS_RTR, {gid_of("::ffff:10.9.9.9"), 0, 5})), ETIMEDOUT);
  EXPECT_EQ(lonely.state(), IBV_QPS_INIT);
}

TEST(Vendor, IwarpAndEfaDevicesAreListedAsSuch) {
  EXPECT_EQ(Machine("transport = iwarp").device.context()->device->transport_type, IBV_TRANSPORT_IWARP);
  EXPECT_EQ(Machine("transport = efa").device.context()->device->transport_type, IBV_TRANSPORT_UNSPECIFIED);
}

// Connects two queue pairs with each step changed as given, and returns the status of a WRITE of that size.
ibv_wc_status write_across(Machine& machine, const std::function<void(ibv_qp_attr&, bool is_sender)>& change,
                           std::size_t size = 64) {
  Endpoint sender(machine.device, kImpatient);
  Endpoint receiver(machine.device, kImpatient);
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    for (const auto& [own, peer] : {std::pair{&sender, &receiver}, {&receiver, &sender}}) {
      Transition step = own->transition(state, peer->address());
      change(step.attributes, own == &sender);
      EXPECT_EQ(own->try_modify(step), 0);
    }
  }
  return sender.run({IBV_WR_RDMA_WRITE, 0, {machine.source.sge(0, size)}, machine.sink.remote()});
}

TEST(FabricRules, GidsMustAgreeInFamilyScopeAndVersionInBothDirections) {
  Machine machine("[port 1]\ngid 0 = fe80::1\ngid 1 = 10.0.0.1\ngid 2 = 10.0.0.2 v1\ngid 3 = 2001:db8::1");
  const auto with = [&](std::uint8_t source, const char* destination, bool on_sender) {
    return write_across(machine, [=](ibv_qp_attr& step, bool is_sender) {
      if (is_sender == on_sender) step.ah_attr.grh = {.dgid = gid_of(destination), .sgid_index = source};
    });
  };
  for (const bool on_sender : {true, false}) {
    EXPECT_EQ(with(3, "2001:db8::1", on_sender), IBV_WC_SUCCESS);
    EXPECT_EQ(with(2, "::ffff:10.0.0.1", on_sender), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(with(0, "2001:db8::1", on_sender), IBV_WC_RETRY_EXC_ERR);
  }
  Endpoint mixed(machine.device);
  mixed.enter(IBV_QPS_INIT);
  EXPECT_EQ(mixed.try_modify(mixed.transition(IBV_QPS_RTR, {gid_of("2001:db8::1"), 0, 5})), EINVAL);
  EXPECT_TRUE(machine.diagnosed({"both be IPv4, or both IPv6"}));
}

TEST(FabricRules, PartitionsMustMatchAndHaveAFullMember) {
  Machine machine("[port 1]\npkey 0 = 0x7fff\npkey 1 = 0xffff\npkey 2 = 0x8001");
  const auto with = [&](std::uint16_t of_sender, std::uint16_t of_receiver) {
    return write_across(
        machine, [=](ibv_qp_attr& step, bool is_sender) { step.pkey_index = is_sender ? of_sender : of_receiver; });
  };
  EXPECT_EQ(with(0, 1), IBV_WC_SUCCESS);
  EXPECT_EQ(with(0, 0), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(with(2, 1), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(ibv_get_pkey_index(machine.device.context(), 1, htobe16(0x8001)), 2);
}

TEST(FabricRules, SwitchDropsOnlyPacketsAboveItsMtu) {
  Machine machine("[port 1]\nswitch_mtu = 512");
  const auto with = [&](ibv_mtu mtu, std::size_t size) {
    return write_across(
        machine, [=](ibv_qp_attr& step, bool) { step.path_mtu = mtu; }, size);
  };
  EXPECT_EQ(with(IBV_MTU_1024, 512), IBV_WC_SUCCESS);
  EXPECT_EQ(with(IBV_MTU_1024, 513), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(with(IBV_MTU_512, 4096), IBV_WC_SUCCESS);
}

TEST(FabricRules, ReadNeedsALimitAboveZeroAtBothEnds) {
  Machine machine("");
  EXPECT_EQ(Pair(machine.device, {.reads_in_flight = 0}).a.run(machine.read()), IBV_WC_LOC_QP_OP_ERR);
  EXPECT_TRUE(machine.diagnosed({"but max_rd_atomic is 0"}));
  EXPECT_EQ(Pair(machine.device, {}, {.reads_in_flight = 0}).a.run(machine.read()), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_TRUE(machine.diagnosed({"max_dest_rd_atomic is 0"}));
}

TEST(FabricRules, UnderChaosASendPassesAReadUnlessItIsFenced) {
  for (const bool is_fenced : {false, true}) {
    Machine machine("", 1);
    Pair pair(machine.device);
    const Bytes before = machine.source.bytes(0, 64);
    pair.b.receive({1});
    machine.fabric.inject(is_fenced ? "delay:30ms,nth=1" : "delay:1s,nth=1");
    pair.a.send(machine.read(1));
    pair.a.send({.id = 2, .flags = IBV_SEND_SIGNALED | (is_fenced ? unsigned{IBV_SEND_FENCE} : 0U)});
    ASSERT_TRUE(completes(pair.b.recv_cq(), 1));
    machine.source.store(Bytes(64, 0xee));
    pair.a.state();  // takes the lock that the READ will take, which tells ThreadSanitizer of the order
    EXPECT_TRUE(completes(pair.a.send_cq(), 1));
    EXPECT_TRUE(completes(pair.a.send_cq(), 2));
    EXPECT_EQ(machine.sink.bytes(0, 64), is_fenced ? before : Bytes(64, 0xee));
  }
}

TEST(FabricRules, DistinctKeysCannotBeSwapped) {
  Machine machine("distinct_keys = yes");
  EXPECT_EQ(Pair(machine.device).a.run(machine.write()), IBV_WC_SUCCESS);
  Send swapped = machine.write();
  swapped.remote.rkey = machine.sink.mr()->lkey;
  EXPECT_EQ(Pair(machine.device).a.run(swapped), IBV_WC_REM_ACCESS_ERR);
  swapped = machine.write();
  swapped.local[0].lkey = machine.source.mr()->rkey;
  EXPECT_EQ(Pair(machine.device).a.run(swapped), IBV_WC_LOC_PROT_ERR);
  EXPECT_TRUE(machine.diagnosed({"not a live region"}));
}

TEST(FabricRules, ControlCallsCanBeSingledOut) {
  Machine machine("");
  Pair pair(machine.device);
  machine.fabric.inject("delay:1us,call=control");
  EXPECT_EQ(pair.a.run(machine.write()), IBV_WC_SUCCESS);
  EXPECT_EQ(machine.fabric.unfired_faults().size(), 1U);
  pair.a.enter(IBV_QPS_ERR);
  EXPECT_TRUE(machine.fabric.unfired_faults().empty());
}

}  // namespace
}  // namespace cqpoll::test
