// The connection manager.
#include <fcntl.h>

#include <future>

#include "tests/conformance/cm_fixture.h"

namespace cqpoll::test {
namespace {

using namespace std::string_literals;

struct Cm : testing::Test, CmPeers {};

// Returns what arrives, after the header that datagrams have.
std::string carry(rdma_cm_id* from, rdma_cm_id* to, std::string words, const rdma_ud_param* service = nullptr) {
  std::string buffer(100, '\0');
  const Mr mr(rdma_reg_msgs(to, buffer.data(), buffer.size()));
  must(rdma_post_recv(to, nullptr, buffer.data(), buffer.size(), mr.get()), "rdma_post_recv");
  ibv_ah_attr path = service != nullptr ? service->ah_attr : ibv_ah_attr{};
  const Ah ah(service != nullptr ? ibv_create_ah(from->pd, &path) : nullptr);
  must(ah ? rdma_post_ud_send(from, nullptr, words.data(), words.size(), nullptr, IBV_SEND_INLINE, ah.get(),
                              service->qp_num)
          : rdma_post_send(from, nullptr, words.data(), words.size(), nullptr, IBV_SEND_INLINE),
       "sending");
  EXPECT_TRUE(completes(from->send_cq, 0));
  const std::size_t length = next_completion(to->recv_cq).byte_len;
  return buffer.substr(0, length).substr(ah ? sizeof(ibv_grh) : 0);
}

TEST_F(Cm, ConnectsWithPaddedPrivateDataBothWays) {
  call("hello");
  const CmEvent request = take_request();
  EXPECT_EQ(request.listen_id, listener.get());
  EXPECT_EQ(request.data, "hello" + std::string(51, '\0'));
  EXPECT_EQ(callee->context, listener->context);
  EXPECT_EQ(callee->verbs, caller->verbs);
  EXPECT_EQ(rdma_get_dst_port(callee.get()), rdma_get_src_port(caller.get()));
  accept("welcome");
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_ESTABLISHED).data, "welcome" + std::string(189, '\0'));
  expect_event(server, RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(carry(caller.get(), callee.get(), "there"), "there");
  EXPECT_EQ(carry(callee.get(), caller.get(), "back"), "back");
}

TEST_F(Cm, RefusesTooMuchPrivateData) { EXPECT_THROW(call(std::string(57, 'x')), std::runtime_error); }

TEST_F(Cm, RejectionCarriesItsData) {
  call();
  take_request();
  ASSERT_EQ(rdma_reject(callee.get(), "no", 2), 0);
  const CmEvent rejection = expect_event(client, RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(rejection.status, 28);
  EXPECT_TRUE(rejection.data.starts_with("no\0"s));
}

TEST_F(Cm, OptionsAreCheckedAndReachTheQueuePair) {
  caller = make_id(client);
  std::uint8_t timeout = 17;
  EXPECT_EQ(rdma_set_option(caller.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &timeout, 1), -1);
  EXPECT_EQ(rdma_set_option(caller.get(), RDMA_OPTION_ID, 99, &timeout, 1), -1);
  call();
  take_request();
  ASSERT_EQ(rdma_set_option(callee.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1), 0);
  accept();
  ibv_qp_attr attributes{};
  ibv_qp_init_attr made_with{};
  ASSERT_EQ(ibv_query_qp(callee->qp, &attributes, IBV_QP_TIMEOUT, &made_with), 0);
  EXPECT_EQ(attributes.timeout, timeout);
}

TEST_F(Cm, IdIsOnAListedDeviceAndMayHaveASharedQueue) {
  int count = 0;
  ibv_context** devices = rdma_get_devices(&count);
  EXPECT_EQ(std::count(devices, devices + count, listener->verbs), 1);
  rdma_free_devices(devices);
  caller = routed();
  ibv_srq_init_attr wanted{.attr = {4, 1, 0}};
  ASSERT_EQ(rdma_create_srq(caller.get(), nullptr, &wanted), 0);
  EXPECT_EQ(caller->srq->pd, caller->pd);
  rdma_destroy_srq(caller.get());
}

TEST_F(Cm, PortWithNoListenerRejects) {
  listener.reset();
  call();
  EXPECT_EQ(expect_event(client, RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST_F(Cm, ListenerThatGoesRejectsItsUnreadRequests) {
  call();
  ASSERT_TRUE(readable(server->fd));
  listener.reset();
  expect_event(client, RDMA_CM_EVENT_REJECTED);
  EXPECT_FALSE(readable(server->fd, {}));
}

TEST_F(Cm, CallerThatGoesBeforeTheAcceptRaisesNoEvent) {
  call();
  take_request();
  call();  // in place of the first
  const CmId forsaken = std::move(callee);
  take_request();
  EXPECT_FALSE(readable(server->fd, kBriefly));
}

TEST_F(Cm, PortIsTakenUntilItsIdGoesButOnlyInItsOwnSpace) {
  const CmId rival = make_id(client);
  sockaddr_in any{AF_INET, address.sin_port};
  EXPECT_EQ(rdma_bind_addr(rival.get(), reinterpret_cast<sockaddr*>(&any)), -1);
  EXPECT_EQ(errno, EADDRNOTAVAIL);
  EXPECT_EQ(rdma_bind_addr(rival.get(), where()), -1);
  EXPECT_EQ(errno, EADDRINUSE);
  CmPeers datagrams(RDMA_PS_UDP);
  datagrams.listener.reset();
  EXPECT_EQ(rdma_bind_addr(datagrams.make_id(client).get(), where()), 0);
  listener.reset();
  EXPECT_EQ(rdma_bind_addr(rival.get(), where()), 0);
}

TEST_F(Cm, DisconnectReachesBothAndFlushesTheQp) {
  connect();
  ASSERT_EQ(try_receive(caller->qp, {{5}}).error, 0);
  ASSERT_EQ(rdma_disconnect(caller.get()), 0);
  expect_event(server, RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(rdma_disconnect(callee.get()), 0);
  expect_event(client, RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_TRUE(completes(caller->recv_cq, 5, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(Cm, DestroyingAnIdDisconnectsItsPeer) {
  connect();
  callee.reset();
  expect_event(client, RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(Cm, CallsInTheWrongOrderAreInvalid) {
  const CmId id = routed();
  EXPECT_EQ(rdma_listen(id.get(), 1), -1);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_EQ(rdma_disconnect(id.get()), -1);
}

TEST_F(Cm, NonBlockingChannelSaysWhenItIsEmpty) {
  ASSERT_EQ(::fcntl(server->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* event = nullptr;
  EXPECT_EQ(rdma_get_cm_event(server.get(), &event), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST_F(Cm, UnreadEventsMoveWithTheirId) {
  const CmId id = make_id(client);
  ASSERT_EQ(rdma_resolve_addr(id.get(), nullptr, where(), 2000), 0);
  ASSERT_TRUE(readable(client->fd));
  ASSERT_EQ(rdma_migrate_id(id.get(), server.get()), 0);
  EXPECT_FALSE(readable(client->fd, {}));
  EXPECT_EQ(expect_event(server, RDMA_CM_EVENT_ADDR_RESOLVED).id, id.get());
}

TEST_F(Cm, SynchronousEndpointsConnect) {
  listener.reset();
  const std::string host = inet_ntoa(address.sin_addr);
  const auto endpoint = [&](int flags) {
    const rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* found = nullptr;
    must(rdma_getaddrinfo(host.c_str(), std::to_string(ntohs(address.sin_port)).c_str(), &hints, &found), "lookup");
    ibv_qp_init_attr wanted = small_qp();
    rdma_cm_id* id = nullptr;
    must(rdma_create_ep(&id, found, nullptr, &wanted), "rdma_create_ep");
    rdma_freeaddrinfo(found);
    return CmId(id);
  };
  EXPECT_EQ(rdma_connect(endpoint(0).get(), nullptr), -1);
  listener = endpoint(RAI_PASSIVE);
  ASSERT_EQ(rdma_listen(listener.get(), 0), 0);
  auto serving = std::async(std::launch::async, [&] {
    rdma_cm_id* id = nullptr;
    must(rdma_get_request(listener.get(), &id), "rdma_get_request");
    callee.reset(id);
    must(rdma_accept(id, nullptr), "rdma_accept");
  });
  caller = endpoint(0);
  ASSERT_EQ(rdma_connect(caller.get(), nullptr), 0);
  serving.get();
  EXPECT_EQ(carry(caller.get(), callee.get(), "in step"), "in step");
}

TEST(CmDatagrams, LookupGivesTheWayToTheService) {
  CmPeers peers(RDMA_PS_UDP);
  peers.call("who");
  EXPECT_TRUE(peers.take_request().data.starts_with("who"));
  peers.accept("me");
  const CmEvent answer = expect_event(peers.client, RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_TRUE(answer.data.starts_with("me"));
  EXPECT_EQ(answer.param.ud.qkey, unsigned{RDMA_UDP_QKEY});
  EXPECT_EQ(carry(peers.caller.get(), peers.callee.get(), "datagram", &answer.param.ud), "datagram");
  EXPECT_EQ(rdma_disconnect(peers.caller.get()), 0);
  peers.listener.reset();
  peers.call();
  expect_event(peers.client, RDMA_CM_EVENT_UNREACHABLE);
}

}  // namespace
}  // namespace cqpoll::test
