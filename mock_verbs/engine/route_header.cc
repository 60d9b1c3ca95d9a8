#include "mock_verbs/engine/route_header.h"

#include <netinet/in.h>
#include <netinet/ip.h>

#include <bit>
#include <numeric>

namespace cqpoll::mock {
namespace {

constexpr std::uint8_t kInfinibandTransport = 0x1b;
constexpr std::size_t kTransportBytes = 12 + 8 + 4;  // These are the BTH, the DETH and the ICRC.
constexpr std::size_t kUdpBytes = 8;
constexpr std::uint32_t kFlowLabelMask = 0xfffff;

struct Ipv4Form {
  std::array<std::byte, 20> unused;
  iphdr header;
};

std::uint16_t checksum_of(const iphdr& header) {
  const auto words = std::bit_cast<std::array<std::uint16_t, sizeof(iphdr) / 2>>(header);
  std::uint32_t sum = std::accumulate(words.begin(), words.end(), 0U);
  sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<std::uint16_t>(~(sum + (sum >> 16)));
}

}  // namespace

ibv_grh route_header(const GidEntry& source, const ibv_global_route& route, std::size_t payload_bytes) {
  const bool is_routable = source.type == IBV_GID_TYPE_ROCE_V2;
  const std::size_t length = (payload_bytes + 3) / 4 * 4 + kTransportBytes + (is_routable ? kUdpBytes : 0);
  if (!is_routable || !is_ipv4(source.gid)) {
    return {htonl(6U << 28 | std::uint32_t{route.traffic_class} << 20 | (route.flow_label & kFlowLabelMask)),
            htons(static_cast<std::uint16_t>(length)),
            is_routable ? std::uint8_t{IPPROTO_UDP} : kInfinibandTransport,
            route.hop_limit,
            std::bit_cast<ibv_gid>(source.gid),
            route.dgid};
  }
  Ipv4Form form{};
  form.header.version = 4;
  form.header.ihl = sizeof(iphdr) / 4;
  form.header.tos = route.traffic_class;
  form.header.tot_len = htons(static_cast<std::uint16_t>(length + sizeof(iphdr)));
  form.header.frag_off = htons(IP_DF);
  form.header.ttl = route.hop_limit;
  form.header.protocol = IPPROTO_UDP;
  form.header.saddr = ipv4_of(source.gid);
  form.header.daddr = ipv4_of(std::bit_cast<Gid>(route.dgid));
  form.header.check = checksum_of(form.header);
  return std::bit_cast<ibv_grh>(form);
}

ReturnPath return_path_of(const ibv_grh& header) {
  if (const std::uint32_t first = ntohl(header.version_tclass_flow); first >> 28 == 6) {
    return {{header.sgid, first & kFlowLabelMask, 0, 0xff, static_cast<std::uint8_t>(first >> 20)},
            std::bit_cast<Gid>(header.dgid),
            header.next_hdr == IPPROTO_UDP};
  }
  const iphdr ip = std::bit_cast<Ipv4Form>(header).header;
  return {{std::bit_cast<ibv_gid>(gid_of_ipv4(ip.saddr)), 0, 0, ip.ttl, ip.tos}, gid_of_ipv4(ip.daddr), true};
}

}  // namespace cqpoll::mock
