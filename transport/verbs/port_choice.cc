#include "transport/verbs/port_choice.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <span>
#include <sstream>
#include <tuple>

#include "runtime/log.h"
#include "transport/wire.h"

namespace cqpoll::detail {
namespace {

using Taken = std::vector<std::pair<std::string, unsigned>>;

[[noreturn]] void pass_over(const std::string& reason) { throw Error(Errc::no_device, reason); }

struct Wish {
  std::string name;  // empty: any
  std::optional<unsigned> port;
  std::optional<unsigned> gid_index;
};

std::vector<Wish> parse_wishes(const TransportOptions& options) {
  if (options.device.empty() || options.device == "all") return {{"", options.port, options.gid_index}};
  std::vector<Wish> wishes;
  std::istringstream list(options.device + ",");
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(" \t\r") + 1);
    Wish& wish = wishes.emplace_back(Wish{item.substr(0, item.find(':')), options.port, options.gid_index});
    const char* next = item.data() + wish.name.size();
    const char* end = item.data() + item.size();
    for (std::optional<unsigned>* number : {&wish.port, &wish.gid_index}) {
      if (next == end || *next != ':') break;
      const auto parsed = std::from_chars(next + 1, end, number->emplace());
      if (parsed.ec == std::errc()) next = parsed.ptr;
    }
    if (wish.name.empty() || next != end) {
      throw Error(Errc::invalid_option,
                  quoted(options.device) + " is not a list of devices; write NAME[:PORT[:GID_INDEX]],... or all");
    }
  }
  return wishes;
}

// In a container the GID table also holds the addresses of others, which are not this namespace's to use.
bool is_own_address(const in6_addr& address) {
  ifaddrs* found = nullptr;
  if (::getifaddrs(&found) != 0) return false;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> list(found, ::freeifaddrs);
  for (const ifaddrs* each = found; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET && IN6_IS_ADDR_V4MAPPED(&address)) {
      if (load<sockaddr_in>(each->ifa_addr).sin_addr.s_addr == address.s6_addr32[3]) return true;
    } else if (family == AF_INET6) {
      if (const auto own = load<sockaddr_in6>(each->ifa_addr); IN6_ARE_ADDR_EQUAL(&own.sin6_addr, &address))
        return true;
    }
  }
  return false;
}

struct Merits {
  explicit Merits(const ibv_gid_entry& entry) {
    const auto address = load<in6_addr>(entry.gid.raw);
    is_v4 = IN6_IS_ADDR_V4MAPPED(&address);
    is_routable = is_v4 ? entry.gid.raw[12] != 169 || entry.gid.raw[13] != 254 : !IN6_IS_ADDR_LINKLOCAL(&address);
    is_own = is_routable && is_own_address(address);
    is_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
  }
  // In order of weight.
  auto rank() const { return std::tuple(is_routable, is_own, is_v2, is_v4); }

  std::string describe() const {
    return std::string(is_routable ? "routable" : "link-local") + (is_own ? ", an address of this host" : "") +
           (is_v2 ? ", RoCE v2" : ", RoCE v1") + (is_v4 ? ", IPv4" : ", IPv6");
  }

  bool is_routable = false;
  bool is_own = false;
  bool is_v2 = false;
  bool is_v4 = false;
};

void choose_gid(ChosenPort& port) {
  std::optional<Merits> best;
  for (unsigned index = 0; index < static_cast<unsigned>(port.attributes.gid_tbl_len); ++index) {
    ibv_gid_entry entry{};
    if (port.wanted_gid.value_or(index) != index) continue;
    if (ibv_query_gid_ex(port.context.get(), port.number, index, &entry, 0) != 0) continue;
    if (const Merits merits(entry); !best || merits.rank() > best->rank()) {
      best = merits;
      port.gid = entry;
    }
  }
  if (!best)
    pass_over("port " + std::to_string(port.number) +
              (port.wanted_gid ? " has no GID " + std::to_string(*port.wanted_gid) : " has no GID"));
  const bool is_ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  port.why_gid = port.wanted_gid ? "as asked"
                 : is_ethernet   ? "the best in the table: " + best->describe()
                                 : "InfiniBand routes by LID";
}

ChosenPort try_device(ibv_device* device, const Wish& wish, const Taken& taken) {
  if (device->transport_type != IBV_TRANSPORT_IB) pass_over("it is neither InfiniBand nor RoCE");
  ChosenPort port{.context = ContextHandle(made_by("ibv_open_device", ibv_open_device(device))),
                  .wanted_gid = wish.gid_index};
  if (const int error = ibv_query_device(port.context.get(), &port.device))
    throw verbs_failure("ibv_query_device", error);

  std::string reasons;
  for (unsigned number = 1; number <= port.device.phys_port_cnt; ++number) {
    if (wish.port.value_or(number) != number) continue;
    port.number = static_cast<std::uint8_t>(number);
    try {
      port.refresh();
    } catch (const Error& error) {
      reasons += (reasons.empty() ? "" : ", ") + std::string(error.what());
      continue;
    }
    if (std::ranges::count(taken, Taken::value_type(device->name, number)) != 0) port.context.reset();
    port.why_device =
        (wish.name.empty() ? "it has an active port" : "as asked") + (reasons.empty() ? "" : "; " + reasons);
    return port;
  }
  pass_over(reasons.empty() ? "it has no port " + std::to_string(wish.port.value_or(1)) : reasons);
}

}  // namespace

void ChosenPort::refresh() {
  const std::string name = "port " + std::to_string(number);
  if (const int error = ibv_query_port(context.get(), number, &attributes)) {
    throw Error(std::error_code(error, std::generic_category()), name + " cannot be queried");
  }
  if (attributes.state != IBV_PORT_ACTIVE) pass_over(name + " is not active");
  ibv_gid_entry now{};
  const bool is_unchanged = gid.port_num == number &&
                            ibv_query_gid_ex(context.get(), number, gid.gid_index, &now, 0) == 0 &&
                            std::memcmp(now.gid.raw, gid.gid.raw, sizeof(now.gid)) == 0 && now.gid_type == gid.gid_type;
  if (!is_unchanged) choose_gid(*this);
}

std::vector<ChosenPort> choose_ports(const TransportOptions& options, const Taken& taken,
                                     std::vector<std::string>& passed_over) {
  const std::vector<Wish> wishes = parse_wishes(options);
  int count = 0;
  const std::unique_ptr<ibv_device*, Destroy<ibv_free_device_list>> list(ibv_get_device_list(&count));
  if (!list || count == 0) {
    passed_over.emplace_back(
        "none was found; to run without hardware, start the program with `cqpoll mock -- COMMAND`");
    return {};
  }

  std::vector<ChosenPort> ports;
  for (const Wish& wish : wishes) {
    std::string others;
    bool is_listed = false;
    for (ibv_device* device : std::span(list.get(), static_cast<std::size_t>(count))) {
      const std::string name = ibv_get_device_name(device);
      others += (others.empty() ? "" : ", ") + name;
      if (!wish.name.empty() && wish.name != name) continue;
      is_listed = true;
      try {
        if (ChosenPort port = try_device(device, wish, taken); port.context) ports.push_back(std::move(port));
        if (options.device != "all") break;
      } catch (const Error& error) {
        passed_over.push_back(name + ": " + error.what());
      }
    }
    if (!is_listed) passed_over.push_back("there is no " + quoted(wish.name) + "; choose from " + others);
  }
  return ports;
}

}  // namespace cqpoll::detail
