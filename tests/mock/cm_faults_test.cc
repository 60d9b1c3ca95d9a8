// librdmacm and datagrams under the instruments, and beside processes that die or stop.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "cqpoll/mock_gtest.h"
#include "tests/conformance/cm_fixture.h"

namespace cqpoll::test {
namespace {

struct CmFaults : mock::MockTest, CmPeers {};

// Runs `life`, which never returns, in a new process.
class Child {
 public:
  explicit Child(const std::function<void()>& life) : pid_(::fork()) {
    if (pid_ != 0) return;
    try {
      life();
    } catch (const std::exception&) {
    }
    ::_exit(1);
  }
  ~Child() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
  void stop() const {
    ::kill(pid_, SIGSTOP);
    ::waitpid(pid_, nullptr, WUNTRACED);
  }
  void resume() const { ::kill(pid_, SIGCONT); }

 private:
  pid_t pid_;
};

// The children are forked first, while this process has one thread.
struct AcrossProcesses : mock::MockTest {
  AcrossProcesses() { EXPECT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0); }
  ~AcrossProcesses() override {
    for (const int end : ends) ::close(end);
  }
  void tell(std::size_t end, std::uint32_t number) const { must(::write(ends[end], &number, 4) != 4, "write"); }
  std::uint32_t hear(std::size_t end) const {
    std::uint32_t number = 0;
    must(!readable(ends[end]) || ::read(ends[end], &number, 4) != 4, "read");
    return number;
  }

  std::array<int, 2> ends{};
};

TEST_F(AcrossProcesses, DeathDisconnectsRejectsAndFreesThePort) {
  std::optional<Child> child;
  child.emplace([&] {
    CmPeers theirs;
    tell(0, theirs.address.sin_port);
    theirs.take_request();
    theirs.accept();
    for (;;) ::pause();
  });
  const auto port = static_cast<in_port_t>(hear(1));
  CmPeers ours;
  ours.address.sin_port = port;
  ours.call();
  expect_event(ours.client, RDMA_CM_EVENT_ESTABLISHED);
  const CmId connected = std::move(ours.caller);
  ours.call();
  child.reset();
  EXPECT_EQ(expect_event(ours.client, RDMA_CM_EVENT_DISCONNECTED).id, connected.get());
  EXPECT_EQ(expect_event(ours.client, RDMA_CM_EVENT_REJECTED).id, ours.caller.get());
  EXPECT_EQ(rdma_bind_addr(ours.make_id(ours.server).get(), ours.where()), 0);
}

TEST_F(AcrossProcesses, DatagramsWaitForABusyReceiverAndAreDroppedForAStoppedOne) {
  constexpr std::uint32_t kBurst = 1000;
  const QpOptions options{.cap = {kBurst, kBurst, 1, 1, 0}, .type = IBV_QPT_UD};
  const Child child([&] {
    Device device;
    const Buffer& sink = device.add_buffer(100);
    Endpoint endpoint(device, options);
    endpoint.connect({});
    for (std::uint32_t i = 0; i < kBurst; ++i) endpoint.receive({i, {sink.sge()}});
    tell(0, endpoint.address().qp_number);
    std::uint32_t in_order = 0;
    while (in_order < kBurst && next_completion(endpoint.recv_cq()).imm_data == in_order) ++in_order;
    tell(0, in_order);
    for (;;) ::pause();
  });
  const std::uint32_t qpn = hear(1);
  Device device;
  const Ah ah = device.make_ah();
  Endpoint endpoint(device, options);
  endpoint.connect({});
  const auto burst = [&] {
    for (std::uint32_t i = 0; i < kBurst; ++i)
      endpoint.send({.opcode = IBV_WR_SEND_WITH_IMM, .id = i, .immediate = i, .to = {ah.get(), qpn, kQkey}});
  };
  for (const bool resumes : {true, false}) {
    child.stop();
    burst();
    if (resumes) child.resume();
    for (std::uint32_t i = 0; i < kBurst; ++i) ASSERT_TRUE(completes(endpoint.send_cq(), i));
    if (resumes) {
      EXPECT_EQ(hear(1), kBurst);
    }
  }
}

TEST_F(CmFaults, RequestWaitsOutAShortOutageAndTimesOutInALongOne) {
  for (const bool heals : {true, false}) {
    caller = routed();
    add_qp(caller);
    fabric.inject("blackhole");
    ASSERT_EQ(rdma_connect(caller.get(), nullptr), 0);
    EXPECT_FALSE(readable(server->fd, kBriefly));
    if (!heals) break;
    fabric.heal();
    take_request();
    callee.reset();
    expect_event(client, RDMA_CM_EVENT_REJECTED);
  }
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
}

TEST_F(CmFaults, ListenerThatComesAMomentLateStillGetsTheRequest) {
  listener.reset();
  call("early");
  ASSERT_FALSE(readable(client->fd, kBriefly));
  listener = make_id(server);
  ASSERT_EQ(rdma_bind_addr(listener.get(), where()), 0);
  ASSERT_EQ(rdma_listen(listener.get(), 1), 0);
  EXPECT_TRUE(take_request().data.starts_with("early"));
  accept();
  expect_event(client, RDMA_CM_EVENT_ESTABLISHED);
}

TEST_F(CmFaults, AddressOfAnotherMachineDoesNotResolve) {
  address.sin_addr.s_addr = inet_addr("203.0.113.9");  // reserved for documentation; nothing is sent
  const CmId id = make_id(client);
  EXPECT_EQ(rdma_bind_addr(id.get(), where()), -1);
  ASSERT_EQ(rdma_resolve_addr(id.get(), nullptr, where(), 100), 0);
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_ADDR_ERROR).status, -EHOSTUNREACH);
}

TEST_F(CmFaults, AddressDoesNotResolveWhileItsPortIsDown) {
  fabric.inject("flap:mock0,for=1000s");
  const CmId id = make_id(client);
  ASSERT_EQ(rdma_resolve_addr(id.get(), nullptr, where(), 100), 0);
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_ADDR_ERROR).status, -ETIMEDOUT);
}

TEST_F(CmFaults, EndpointThatCannotBeMadeLeavesNothingBehind) {
  const mock::LiveObjects before = fabric.live();
  rdma_addrinfo destination{
      .ai_qp_type = IBV_QPT_RC, .ai_port_space = RDMA_PS_TCP, .ai_dst_len = sizeof(address), .ai_dst_addr = where()};
  ibv_qp_init_attr wanted = small_qp();
  rdma_cm_id* id = nullptr;
  fabric.inject("fail:modify_qp,errno=ENETDOWN");
  EXPECT_EQ(rdma_create_ep(&id, &destination, nullptr, &wanted), -1);
  EXPECT_EQ(errno, ENETDOWN);
  EXPECT_EQ(fabric.live(), before);
}

TEST_F(CmFaults, MulticastIsNotSupported) {
  caller = routed();
  add_qp(caller);
  EXPECT_EQ(rdma_join_multicast(caller.get(), where(), nullptr), -1);
  EXPECT_EQ(errno, EOPNOTSUPP);
  const ibv_gid group{};
  EXPECT_EQ(ibv_attach_mcast(caller->qp, &group, 0), EOPNOTSUPP);
}

TEST_F(CmFaults, RemovalIsAnEventAndTheDeviceServesAgainWhenItIsBack) {
  fabric.inject("remove");
  expect_event(server, RDMA_CM_EVENT_DEVICE_REMOVAL);
  fabric.heal();
  CmPeers afterwards;
  afterwards.connect();
}

TEST_F(CmFaults, RequestsBeyondTheBacklogWaitTheirTurn) {
  ASSERT_EQ(rdma_listen(listener.get(), 1), 0);
  call("one");
  const CmId first = std::move(caller);
  call("two");
  EXPECT_FALSE(readable(client->fd, kBriefly));
  EXPECT_TRUE(take_request().data.starts_with("one"));
  EXPECT_TRUE(take_request().data.starts_with("two"));
}

TEST_F(CmFaults, CallerThatCannotBeGivenAnIdIsRejected) {
  ASSERT_EQ(rdma_migrate_id(listener.get(), nullptr), 0);
  fabric.inject("fail:rdma_create_event_channel");
  call("one");
  const CmId first = std::move(caller);
  call("two");
  rdma_cm_id* taken = nullptr;
  ASSERT_EQ(rdma_get_request(listener.get(), &taken), 0);
  callee.reset(taken);
  EXPECT_STREQ(static_cast<const char*>(taken->event->param.conn.private_data), "two");
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_REJECTED).id, first.get());
}

TEST_F(CmFaults, CallsAreCountedFailedAndCheckedLikeVerbs) {
  fabric.inject("fail:rdma_connect,errno=ENETDOWN");
  EXPECT_THROW(call(), std::runtime_error);
  EXPECT_EQ(fabric.calls("rdma_connect"), 1U);
  EXPECT_EQ(fabric.live().cm_ids, 2U);
  rdma_cm_id* destroyed = caller.get();
  caller.reset();
  EXPECT_EQ(fabric.live(), (mock::LiveObjects{.cm_channels = 2, .cm_ids = 1}));
  EXPECT_EQ(rdma_disconnect(destroyed), -1);
  rdma_destroy_event_channel(server.get());
  const std::vector<std::string> misuses = fabric.take_misuses();
  ASSERT_EQ(misuses.size(), 2U);
  EXPECT_TRUE(misuses[0].starts_with("rdma_disconnect on CM id"));
  EXPECT_TRUE(misuses[1].ends_with("destroy them first"));
}

TEST_F(CmFaults, QueuePairThatCannotConnectGivesAConnectErrorAndNothingMore) {
  call();
  take_request();
  accept();
  fabric.inject("fail:modify_qp");
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_CONNECT_ERROR).status, -EIO);
  callee.reset();
  ASSERT_TRUE(readable(client->fd));
  ASSERT_EQ(::fcntl(client->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* second = nullptr;
  EXPECT_EQ(rdma_get_cm_event(client.get(), &second), -1);
}

using DatagramFaults = mock::MockTest;

TEST_F(DatagramFaults, ApplyAsToConnections) {
  Device device;
  Ah ah = device.make_ah();
  Pair pair(device, {.type = IBV_QPT_UD}, {.type = IBV_QPT_UD});
  const Send request{.to = {ah.get(), pair.b.address().qp_number, kQkey}};
  pair.b.receive({1, {device.add_buffer(100).sge()}});
  fabric.inject("blackhole");
  EXPECT_EQ(pair.a.run(request), IBV_WC_SUCCESS);
  fabric.heal();
  fabric.inject("status:GENERAL_ERR,on=recv");
  EXPECT_EQ(pair.a.run(request), IBV_WC_SUCCESS);
  EXPECT_TRUE(completes(pair.b.recv_cq(), 1, IBV_WC_GENERAL_ERR));
  EXPECT_TRUE(fails(pair.b));
  ah.reset();
  EXPECT_EQ(try_send(pair.a.qp(), {request}).error, EINVAL);
  EXPECT_EQ(fabric.take_misuses().size(), 1U);
}

}  // namespace
}  // namespace cqpoll::test
