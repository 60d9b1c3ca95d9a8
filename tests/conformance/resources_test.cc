// Queries, memory registration, and the rules for creating and destroying objects.
#include <endian.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include <thread>

#include "tests/conformance/verbs_fixture.h"

namespace cqpoll::test {
namespace {

using Query = VerbsTest;
using Creation = VerbsTest;
using MisuseEarlyDestroy = VerbsTest;

struct Registration : VerbsTest {
  // Zero if the range can be registered, otherwise errno.
  int error_from(void* address, std::size_t length, unsigned access) const {
    errno = 0;
    const Mr mr(ibv_reg_mr(device.pd(), address, length, access));
    return mr ? 0 : errno;
  }

  std::size_t page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  Pages pages{3 * page};
};

TEST_F(Query, DeviceListEndsWithNullAndAgreesWithTheOpenDevice) {
  int count = 0;
  ibv_device** list = ibv_get_device_list(&count);
  ASSERT_NE(list, nullptr);
  ASSERT_GE(count, 1);
  EXPECT_EQ(list[count], nullptr);
  EXPECT_STREQ(ibv_get_device_name(list[0]), ibv_get_device_name(device.context()->device));
  EXPECT_EQ(ibv_get_device_guid(list[0]), device.limits().node_guid);
  ibv_free_device_list(list);
}

TEST_F(Query, DeviceOffersWhatReliableConnectionsNeed) {
  const ibv_device_attr limits = device.limits();
  EXPECT_NE(limits.node_guid, 0U);
  EXPECT_GE(limits.phys_port_cnt, kPort);
  EXPECT_NE(limits.atomic_cap, IBV_ATOMIC_NONE);
  for (const int limit : {limits.max_pd, limits.max_mr, limits.max_cq, limits.max_cqe, limits.max_qp, limits.max_qp_wr,
                          limits.max_sge, limits.max_qp_rd_atom, limits.max_qp_init_rd_atom, limits.max_srq,
                          limits.max_srq_wr, limits.max_srq_sge, device.context()->num_comp_vectors}) {
    EXPECT_GT(limit, 0);
  }
}

TEST_F(Query, ExtendedDeviceQueryAgreesWithThePlainOne) {
  ibv_device_attr_ex extended{};
  ASSERT_EQ(ibv_query_device_ex(device.context(), nullptr, &extended), 0);
  EXPECT_EQ(extended.orig_attr.node_guid, device.limits().node_guid);
  EXPECT_EQ(extended.orig_attr.max_qp_wr, device.limits().max_qp_wr);
}

TEST_F(Query, PortIsActiveWithAUsableMtu) {
  const ibv_port_attr port = device.port();
  EXPECT_EQ(port.state, IBV_PORT_ACTIVE);
  EXPECT_GE(port.active_mtu, IBV_MTU_1024);
  EXPECT_LE(port.active_mtu, port.max_mtu);
  EXPECT_GE(port.max_msg_sz, 4U << 20);
  EXPECT_GT(port.gid_tbl_len, kGidIndex);
}

TEST_F(Query, PortsOutsideTheDeviceAreRefused) {
  for (const auto number : {std::uint8_t{0}, static_cast<std::uint8_t>(device.limits().phys_port_cnt + 1)}) {
    ibv_port_attr port{};
    ibv_gid gid{};
    __be16 pkey = 0;
    EXPECT_EQ(ibv_query_port(device.context(), number, &port), EINVAL);
    EXPECT_EQ(ibv_query_gid(device.context(), number, 0, &gid), -1);
    EXPECT_EQ(ibv_query_pkey(device.context(), number, 0, &pkey), -1);
  }
}

TEST_F(Query, BothGidQueriesGiveTheSameEntry) {
  const ibv_gid gid = device.gid();
  ibv_gid_entry entry{};
  ASSERT_EQ(ibv_query_gid_ex(device.context(), kPort, kGidIndex, &entry, 0), 0);
  EXPECT_NE(gid.global.interface_id, 0U);
  EXPECT_EQ(std::memcmp(entry.gid.raw, gid.raw, sizeof gid.raw), 0);
  EXPECT_EQ(entry.gid_index, kGidIndex);
  EXPECT_EQ(entry.port_num, kPort);
}

TEST_F(Query, IndexesPastTheGidAndPkeyTablesAreRefused) {
  const ibv_port_attr port = device.port();
  ibv_gid_entry entry{};
  __be16 pkey = 0;
  EXPECT_EQ(ibv_query_gid(device.context(), kPort, port.gid_tbl_len, &entry.gid), -1);
  EXPECT_EQ(ibv_query_gid_ex(device.context(), kPort, static_cast<std::uint32_t>(port.gid_tbl_len), &entry, 0), EINVAL);
  EXPECT_EQ(ibv_query_pkey(device.context(), kPort, port.pkey_tbl_len, &pkey), -1);
}

TEST_F(Query, FirstPkeyIsTheDefaultPartition) {
  __be16 pkey = 0;
  ASSERT_EQ(ibv_query_pkey(device.context(), kPort, 0, &pkey), 0);
  // The top bit only says whether membership is full or limited.
  EXPECT_EQ(be16toh(pkey) & 0x7fff, 0x7fff);
  EXPECT_EQ(ibv_get_pkey_index(device.context(), kPort, pkey), 0);
}

TEST_F(Registration, OverlappingRegionsKeepTheirRangeAndGetTheirOwnKeys) {
  const Mr whole(ibv_reg_mr(device.pd(), pages.data(), pages.size(), kFullAccess));
  const Mr part(ibv_reg_mr(device.pd(), pages.data() + 3, 101, kFullAccess));
  ASSERT_TRUE(whole && part);
  EXPECT_EQ(part->context, device.context());
  EXPECT_EQ(part->pd, device.pd());
  EXPECT_EQ(part->addr, pages.data() + 3);
  EXPECT_EQ(part->length, 101U);
  EXPECT_NE(part->lkey, whole->lkey);
  EXPECT_NE(part->rkey, whole->rkey);
}

TEST_F(Registration, RemoteWriteAndAtomicRightsNeedLocalWrite) {
  for (const unsigned right : {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC}) {
    EXPECT_EQ(error_from(pages.data(), page, right), EINVAL);
    EXPECT_EQ(error_from(pages.data(), page, right | IBV_ACCESS_LOCAL_WRITE), 0);
  }
  EXPECT_EQ(error_from(pages.data(), page, IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(error_from(pages.data(), page, 0), 0);
}

TEST_F(Registration, UnknownRightsAreRefusedButOptionalOnesAreNot) {
  EXPECT_EQ(error_from(pages.data(), page, kFullAccess | 1U << 19), EINVAL);
  EXPECT_EQ(error_from(pages.data(), page, kFullAccess | IBV_ACCESS_RELAXED_ORDERING), 0);
}

TEST_F(Registration, RangeWithAnUnmappedPageIsRefused) {
  // New mappings fill a gap from the top, so the bottom of a large one stays empty.
  constexpr std::size_t kGap = 256 << 20;
  void* start = mmap(nullptr, page + kGap, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(start, MAP_FAILED);
  void* gap = static_cast<char*>(start) + page;
  ASSERT_EQ(munmap(gap, kGap), 0);
  EXPECT_EQ(error_from(start, page, kFullAccess), 0);
  EXPECT_EQ(error_from(start, page + 1, kFullAccess), EFAULT);
  EXPECT_EQ(error_from(gap, page, 0), EFAULT);
  EXPECT_EQ(error_from(nullptr, page, kFullAccess), EFAULT);
  munmap(start, page);
}

TEST_F(Registration, ReadOnlyMemoryCannotBeRegisteredForWriting) {
  ASSERT_EQ(mprotect(pages.data(), page, PROT_READ), 0);
  EXPECT_EQ(error_from(pages.data(), page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
  EXPECT_EQ(error_from(pages.data(), page, IBV_ACCESS_REMOTE_READ), 0);
}

TEST_F(Creation, CqIsAtLeastAsDeepAsAskedAndStartsEmpty) {
  int tag = 0;
  const Channel channel = device.make_channel();
  const Cq cq = device.make_cq(100, channel.get(), &tag);
  EXPECT_GE(cq->cqe, 100);
  EXPECT_EQ(cq->context, device.context());
  EXPECT_EQ(cq->channel, channel.get());
  EXPECT_EQ(cq->cq_context, &tag);
  EXPECT_FALSE(try_completion(cq.get()));
}

TEST_F(Creation, CqWithAnImpossibleDepthOrVectorIsRefused) {
  const auto error_from = [&](int depth, int vector) {
    const Cq cq(ibv_create_cq(device.context(), depth, nullptr, nullptr, vector));
    return cq ? 0 : errno;
  };
  EXPECT_EQ(error_from(0, 0), EINVAL);
  EXPECT_EQ(error_from(device.limits().max_cqe + 1, 0), EINVAL);
  EXPECT_EQ(error_from(1, device.context()->num_comp_vectors), EINVAL);
}

TEST_F(Creation, ThreadThatPollsWithoutPauseDoesNotKeepOutSetUp) {
  const Cq cq = device.make_cq(256);
  const std::jthread poller([&](const std::stop_token& stop) {
    for (ibv_wc completion{}; !stop.stop_requested();) ibv_poll_cq(cq.get(), 1, &completion);
  });
  for (int round = 0; round < 20; ++round) {
    EXPECT_EQ(Pair(device, {.recv_cq = cq.get()}).a.state(), IBV_QPS_RTS);
  }
}

TEST_F(Creation, QpStartsInResetWithAtLeastTheCapacityAsked) {
  const Endpoint endpoint(device, {.cap = {10, 20, 2, 3, 40}});
  EXPECT_EQ(endpoint.state(), IBV_QPS_RESET);
  EXPECT_GE(endpoint.granted().max_send_wr, 10U);
  EXPECT_GE(endpoint.granted().max_recv_wr, 20U);
  EXPECT_GE(endpoint.granted().max_send_sge, 2U);
  EXPECT_GE(endpoint.granted().max_recv_sge, 3U);
  EXPECT_GE(endpoint.granted().max_inline_data, 40U);
  // Numbers have 24 bits, and 0 and 1 belong to the management QPs.
  EXPECT_GT(endpoint.qp()->qp_num, 1U);
  EXPECT_LT(endpoint.qp()->qp_num, 1U << 24);
}

TEST_F(Creation, QpBeyondTheDeviceLimitsIsRefused) {
  const Cq cq = device.make_cq(16);
  const auto error_from = [&](const ibv_qp_cap& cap) {
    ibv_qp_init_attr init{nullptr, cq.get(), cq.get(), nullptr, cap, IBV_QPT_RC, 0};
    const Qp qp(ibv_create_qp(device.pd(), &init));
    return qp ? 0 : errno;
  };
  const auto too_deep = static_cast<std::uint32_t>(device.limits().max_qp_wr) + 1;
  const auto too_wide = 4 * static_cast<std::uint32_t>(device.limits().max_sge);
  EXPECT_EQ(error_from({1, 1, 1, 1, 0}), 0);
  EXPECT_EQ(error_from({too_deep, 1, 1, 1, 0}), EINVAL);
  EXPECT_EQ(error_from({1, too_deep, 1, 1, 0}), EINVAL);
  EXPECT_EQ(error_from({1, 1, too_wide, 1, 0}), EINVAL);
  EXPECT_EQ(error_from({1, 1, 1, too_wide, 0}), EINVAL);
  EXPECT_EQ(error_from({1, 1, 1, 1, 1 << 20}), EINVAL);
}

// In these tests the handles check afterwards that the refused object can still be destroyed in the right order.
TEST_F(MisuseEarlyDestroy, PdIsBusyWhileARegionUsesIt) { EXPECT_EQ(ibv_dealloc_pd(device.pd()), EBUSY); }

TEST_F(MisuseEarlyDestroy, PdIsBusyWhileAQpUsesIt) {
  ibv_pd* pd = device.add_pd();
  const Endpoint endpoint(device, {.pd = pd});
  EXPECT_EQ(ibv_dealloc_pd(pd), EBUSY);
}

TEST_F(MisuseEarlyDestroy, PdIsBusyWhileAnSrqUsesIt) {
  const Device bare;
  const Srq srq = bare.make_srq(4);
  EXPECT_EQ(ibv_dealloc_pd(bare.pd()), EBUSY);
}

TEST_F(MisuseEarlyDestroy, CqIsBusyWhileAQpUsesItAndGoesOnWorking) {
  Pair pair(device);
  ASSERT_EQ(ibv_destroy_cq(pair.a.send_cq()), EBUSY);
  ASSERT_EQ(ibv_destroy_cq(pair.b.recv_cq()), EBUSY);
  pair.b.receive({.id = 1});
  EXPECT_EQ(pair.a.run({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(pair.b.recv_cq(), 1));
}

TEST_F(MisuseEarlyDestroy, ChannelIsBusyWhileACqUsesIt) {
  const Channel channel = device.make_channel();
  const Cq cq = device.make_cq(4, channel.get());
  EXPECT_EQ(ibv_destroy_comp_channel(channel.get()), EBUSY);
}

TEST_F(MisuseEarlyDestroy, SrqIsBusyWhileAQpUsesIt) {
  const Srq srq = device.make_srq(4);
  const Endpoint endpoint(device, {.srq = srq.get()});
  EXPECT_EQ(ibv_destroy_srq(srq.get()), EBUSY);
}

}  // namespace
}  // namespace cqpoll::test
