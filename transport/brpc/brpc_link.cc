#include "transport/brpc/brpc_link.h"

#include <infiniband/verbs.h>
#include <netinet/tcp.h>

#include <algorithm>

#include "transport/backends/rdma/verbs/verbs_address.h"

namespace cqpoll::detail {

const Provider& provider_for_brpc(const DeviceSet& devices) {
  for (const Provider* provider : devices.allowed_providers()) {
    if (provider->backend() == Backend::verbs) return *provider;
    if (provider->is_in_band()) break;
  }
  throw Error(Errc::no_device, "brpc's wire runs only on verbs and TCP, and this side is not set to use verbs");
}

BrpcHello::Offer offer_of(const Link& link, const TransportOptions& options) {
  const VerbsAddress address = VerbsAddress::parse(link.local_address());
  const LinkLimits limits = link.limits();
  const BrpcHello::Offer offer{.block_size = static_cast<std::uint32_t>(options.buffer_size),
                               .send_depth = std::min(limits.send_depth, BrpcHello::kGreatestDepth),
                               .receive_depth = std::min(limits.receive_depth, BrpcHello::kGreatestDepth),
                               .lid = address.has(VerbsAddress::ethernet) ? std::uint16_t{0} : address.lid,
                               .gid = address.gid,
                               .qp_number = address.qpn};
  if (!offer.is_valid() || address.mtu < IBV_MTU_1024) {
    throw Error(
        Errc::invalid_option,
        "brpc's RDMA needs a buffer_size and an MTU of at least 1024, and an sq_size and rq_size of at least 16");
  }
  return offer;
}

LinkLayer link_layer_of(const Link& link) {
  return VerbsAddress::parse(link.local_address()).has(VerbsAddress::ethernet) ? LinkLayer::ethernet
                                                                               : LinkLayer::infiniband;
}

Hello translate_no_offer() { return {.max_message_size = UINT64_MAX}; }

// brpc fixes the PSN and the MTU, and never retries on RNR.
Hello translate(const BrpcHello::Offer& offer, const Provider& verbs, LinkLayer layer) {
  const int flags = VerbsAddress::own_receives | (layer == LinkLayer::ethernet ? VerbsAddress::ethernet : 0);
  const VerbsAddress address{.qpn = offer.qp_number,
                             .psn = 0,
                             .lid = offer.lid,
                             .mtu = IBV_MTU_1024,
                             .flags = static_cast<std::uint8_t>(flags),
                             .gid = offer.gid};
  Hello hello = translate_no_offer();
  hello.buffer_size = offer.block_size;
  hello.link = {.backend = *verbs.code(), .address = bytes_of(address)};
  return hello;
}

// The spare receives are for the packets that only grant credits.
Lane::Config windows_for(const BrpcHello::Offer& own, const BrpcHello::Offer& peer) {
  constexpr std::uint32_t kSpareReceives = 3;
  return {.max_window = std::min(peer.send_depth, own.receive_depth) - kSpareReceives,
          .peer_window = std::min(own.send_depth, peer.receive_depth) - kSpareReceives};
}

void have_kernel_watch_peer(int socket, std::chrono::milliseconds peer_timeout) noexcept {
  const auto set = [socket](int level, int name, int value) {
    ::setsockopt(socket, level, name, &value, sizeof(value));
  };
  const auto timeout_ms = static_cast<int>(peer_timeout.count());
  const int interval_s = std::max(timeout_ms / 4000, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval_s);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval_s);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, timeout_ms);
}

}  // namespace cqpoll::detail
