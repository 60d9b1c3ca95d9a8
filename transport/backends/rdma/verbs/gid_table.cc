#include "transport/backends/rdma/verbs/gid_table.h"

#include <ifaddrs.h>

#include <algorithm>
#include <bit>
#include <memory>

#include "transport/backends/rdma/verbs/handles.h"

namespace cqpoll::detail {
namespace {

int prefix_bits_of(const ifaddrs& interface) {
  const std::optional<IpAddress> mask = ip_address_of(interface.ifa_netmask);
  if (!mask) return 128;
  const bool has_32_bits = interface.ifa_netmask->sa_family == AF_INET;
  int bits = has_32_bits ? 96 : 0;
  for (const std::uint8_t byte : std::span(*mask).last(has_32_bits ? 4 : 16)) bits += std::popcount(byte);
  return bits;
}

void find_interfaces(std::vector<Gid>& gids) {
  ifaddrs* found = nullptr;
  if (::getifaddrs(&found) != 0) return;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(found, ::freeifaddrs);
  for (const ifaddrs* each = found; each != nullptr; each = each->ifa_next) {
    for (Gid& gid : gids) {
      const bool is_routable_roce = gid.type != IBV_GID_TYPE_IB && !is_link_local(gid.address);
      if (is_routable_roce && ip_address_of(each->ifa_addr) == gid.address) gid.prefix_bits = prefix_bits_of(*each);
    }
  }
}

}  // namespace

bool is_ipv4(const IpAddress& address) {
  const auto six = std::bit_cast<in6_addr>(address);
  return IN6_IS_ADDR_V4MAPPED(&six);
}

bool is_link_local(const IpAddress& address) {
  const auto six = std::bit_cast<in6_addr>(address);
  return is_ipv4(address) ? address[12] == 169 && address[13] == 254 : IN6_IS_ADDR_LINKLOCAL(&six);
}

std::string Gid::describe() const {
  return std::string(is_link_local(address) ? "link-local" : "routable") +
         (is_own() ? ", an address of this host" : "") + (type == IBV_GID_TYPE_ROCE_V2 ? ", RoCE v2" : ", RoCE v1") +
         (is_ipv4(address) ? ", IPv4" : ", IPv6");
}

std::vector<Gid> read_gid_table(ibv_context* context, unsigned port, std::size_t most_of_device,
                                const std::vector<Gid>& known) {
  std::vector<ibv_gid_entry> entries(std::max<std::size_t>(most_of_device, 1));
  const ssize_t count = ibv_query_gid_table(context, entries.data(), entries.size(), 0);
  if (count < 0) throw verbs_failure("ibv_query_gid_table", static_cast<int>(count));
  std::vector<Gid> gids;
  for (const ibv_gid_entry& entry : std::span(entries).first(static_cast<std::size_t>(count))) {
    if (entry.port_num == port) gids.push_back({entry.gid_index, std::to_array(entry.gid.raw), entry.gid_type});
  }
  const auto entry_of = [](const Gid& gid) { return std::tuple(gid.index, gid.address, gid.type); };
  if (std::ranges::is_permutation(gids, known, {}, entry_of, entry_of)) return known;
  find_interfaces(gids);
  std::ranges::stable_sort(gids, std::greater(), &Gid::rank);
  return gids;
}

}  // namespace cqpoll::detail
