#include "mock_verbs/fabric/machine_keys.h"

#include <arpa/inet.h>
#include <regex.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <memory>
#include <vector>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

struct LimitKey {
  const char* name;
  std::uint32_t Limits::*member;
  std::uint32_t least;
};
constexpr std::array<LimitKey, 13> kLimitKeys{{{"max_qp", &Limits::max_qp, 0},
                                               {"max_cq", &Limits::max_cq, 0},
                                               {"max_srq", &Limits::max_srq, 0},
                                               {"max_pd", &Limits::max_pd, 0},
                                               {"max_mr", &Limits::max_mr, 0},
                                               {"max_qp_wr", &Limits::max_qp_wr, 1},
                                               {"max_srq_wr", &Limits::max_srq_wr, 1},
                                               {"max_cqe", &Limits::max_cqe, 1},
                                               {"max_sge", &Limits::max_sge, 1},
                                               {"max_sge_rd", &Limits::max_sge_rd, 1},
                                               {"max_inline", &Limits::max_inline, 0},
                                               {"max_rd_atomic", &Limits::max_rd_atomic, 0},
                                               {"max_message", &Limits::max_message, 1}}};

bool parse_choice(std::string_view value, std::initializer_list<const char*> yes,
                  std::initializer_list<const char*> no) {
  const auto is_among = [word = lowered(value)](auto words) {
    return std::count(words.begin(), words.end(), word) != 0;
  };
  if (is_among(yes) || is_among(no)) return is_among(yes);
  refuse(EINVAL, in_quotes(value) + " is neither " + *yes.begin() + " nor " + *no.begin());
}

bool parse_yes_or_no(std::string_view value) { return parse_choice(value, {"yes", "true"}, {"no", "false"}); }

// Returns the word's position in `words`.
std::size_t parse_one_of(std::string_view value, std::initializer_list<const char*> words) {
  const auto* found = std::find(words.begin(), words.end(), lowered(value));
  if (found == words.end()) refuse(EINVAL, in_quotes(value) + " is none of " + listed(words));
  return static_cast<std::size_t>(found - words.begin());
}

// Returns whether the whole of `text` matches the extended regular expression.
bool matches(const std::string& pattern, std::string_view text) {
  regex_t compiled;
  if (::regcomp(&compiled, ("^" + pattern + "$").c_str(), REG_EXTENDED | REG_NOSUB) != 0) throw std::bad_alloc();
  const std::unique_ptr<regex_t, void (*)(regex_t*)> owner(&compiled, ::regfree);
  return ::regexec(&compiled, std::string(text).c_str(), 0, nullptr, 0) == 0;
}

ibv_mtu parse_mtu(std::string_view value) {
  const std::uint64_t bytes = parse_number(value, 256, 4096);
  if (!std::has_single_bit(bytes)) {
    refuse(EINVAL, "an RDMA MTU is 256, 512, 1024, 2048 or 4096, not " + in_quotes(value));
  }
  return static_cast<ibv_mtu>(std::countr_zero(bytes / 128));
}

LinkRate parse_rate(std::string_view value) {
  constexpr std::array<LinkRate, 8> kRates{{{10, 1, 4, {"QDR"}},
                                            {25, 1, 32, {"EDR"}},
                                            {40, 4, 4, {"QDR"}},
                                            {50, 1, 64, {"HDR"}},
                                            {56, 4, 16, {"FDR"}},
                                            kDefaultRate,
                                            {200, 4, 64, {"HDR"}},
                                            {400, 4, 128, {"NDR"}}}};
  std::vector<std::string> known;
  for (const LinkRate& rate : kRates) {
    if (known.emplace_back(std::to_string(rate.gbps)) == value) return rate;
  }
  refuse(EINVAL, in_quotes(value) + " is not a rate in Gb/s; choose from " + listed(known));
}

void set_netdev(PortSpec& port, std::string_view name) {
  if (name.size() >= port.netdev.size() || !matches("[[:alnum:]_][[:alnum:]_.-]*", name)) {
    refuse(EINVAL, "a netdev's name is 1 to 15 letters, digits, _, . or -, which " + in_quotes(name) + " is not");
  }
  port.netdev = {};
  name.copy(port.netdev.data(), name.size());
}

void set_pci_path(DeviceSpec& device, std::string_view path) {
  const std::string bus = "[0-9a-f]{4}:[0-9a-f]{2}";
  if (path.size() >= device.pci_path.size() || !matches("pci" + bus + "(/" + bus + ":[01][0-9a-f]\\.[0-7])+", path)) {
    refuse(EINVAL, in_quotes(path) + " is not a folder of /sys/devices, such as pci0000:3a/0000:3a:00.0/0000:3b:00.0");
  }
  path.copy(device.pci_path.data(), path.size());
}

}  // namespace

std::string take_word(std::string_view& text) {
  const std::size_t end = std::min({text.find_first_of(" \t"), text.find("\xc2\xa0"), text.size()});
  std::string word(text.substr(0, end));
  text = trimmed(text.substr(end));
  return word;
}

Api parse_api(std::string_view value) { return parse_choice(value, {"verbs"}, {"urma"}) ? Api::verbs : Api::urma; }

void set_device_key(DeviceSpec& device, const std::string& key, std::string_view value) {
  std::vector<const char*> known{"vendor",  "api",        "transport",    "jetties",       "path",     "openable",
                                 "part_id", "sysfs_path", "comp_vectors", "distinct_keys", "pci_path", "numa_node"};
  for (const LimitKey& limit : kLimitKeys) {
    known.push_back(limit.name);
    if (key != limit.name) continue;
    device.limits.*limit.member = static_cast<std::uint32_t>(parse_number(value, limit.least, Limits{}.*limit.member));
    return;
  }
  if (key == "api") {
    device.api = parse_api(value);
  } else if (key == "transport") {
    device.transport = static_cast<Transport>(parse_one_of(value, {"ib", "iwarp", "efa"}));
  } else if (key == "jetties") {
    device.has_rc = parse_choice(value, {"rc"}, {"rm"});
  } else if (key == "path") {
    const std::size_t path = parse_one_of(value, {"rtp", "both", "ctp"});
    device.has_rtp = path <= 1;
    device.has_ctp = path >= 1;
  } else if (key == "openable") {
    device.openable = parse_yes_or_no(value);
  } else if (key == "distinct_keys") {
    device.has_distinct_keys = parse_yes_or_no(value);
  } else if (key == "sysfs_path") {
    if (value.size() >= device.sysfs_path.size()) refuse(EINVAL, "sysfs_path is at most 199 bytes");
    value.copy(device.sysfs_path.data(), value.size());
  } else if (key == "pci_path") {
    set_pci_path(device, lowered(value));
  } else if (key == "numa_node") {
    device.numa_node = value == "-1" ? -1 : static_cast<std::int32_t>(parse_number(value, 0, 1023));
  } else if (key == "part_id") {
    device.part_id = static_cast<std::uint32_t>(parse_number(value, 0, 0xffff));
  } else if (key == "comp_vectors") {
    device.comp_vectors = static_cast<std::uint32_t>(parse_number(value, 1, 1024));
  } else {
    refuse(EINVAL, "a device has no key " + in_quotes(key) + "; its keys are " + listed(known) +
                       "; a port's go under [port 1]");
  }
}

void set_port_key(PortSpec& port, const std::string& key, std::string_view value) {
  if (key == "state") {
    port.active = parse_choice(value, {"active", "up"}, {"down"});
  } else if (key == "link_layer") {
    port.ethernet = parse_choice(value, {"ethernet", "roce"}, {"infiniband", "ib"});
  } else if (key == "lid") {
    port.lid = static_cast<std::uint16_t>(parse_number(value, 1, 0xbfff));
  } else if (key == "mtu") {
    port.mtu = parse_mtu(value);
  } else if (key == "switch_mtu") {
    port.switch_mtu = parse_mtu(value);
  } else if (key == "rate") {
    port.rate = parse_rate(value);
  } else if (key == "bandwidth") {
    port.bandwidth = parse_number(value, 1024, std::uint64_t{1} << 40);
  } else if (key == "netdev") {
    set_netdev(port, value);
  } else if (key == "network") {
    port.network = static_cast<std::uint32_t>(parse_number(value, 0, 0xffff));
  } else {
    refuse(EINVAL, "a port has no key " + in_quotes(key) +
                       "; its keys are state, link_layer, mtu, switch_mtu, network, lid, rate, bandwidth, netdev, gid "
                       "INDEX and pkey INDEX; a device's go before its ports");
  }
}

GidEntry parse_gid(std::string_view value) {
  const std::string address = take_word(value);
  GidEntry entry;
  if (::inet_pton(AF_INET, address.c_str(), &entry.gid[12]) == 1) {
    entry.gid[10] = entry.gid[11] = 0xff;
  } else if (::inet_pton(AF_INET6, address.c_str(), entry.gid.data()) != 1) {
    refuse(EINVAL, in_quotes(address) + " is not an IPv4 or IPv6 address");
  }
  if (value.empty()) return entry;
  if (std::string_view rest = value; lowered(take_word(rest)) == "cable") {
    entry.kind = GidEntry::Kind::port;
    entry.cable = static_cast<std::uint16_t>(parse_number(rest, 0, 0xffff));
    return entry;
  }
  const std::size_t kind = parse_one_of(value, {"v1", "v2", "primary", "cable NUMBER"});
  if (kind == 0) entry.type = IBV_GID_TYPE_ROCE_V1;
  if (kind == 2) entry.kind = GidEntry::Kind::primary;
  return entry;
}

std::uint16_t parse_pkey(std::string_view value) {
  std::uint16_t pkey = 0;
  const std::string_view digits = lowered(value).starts_with("0x") ? value.substr(2) : "";
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), pkey, 16);
  if (error != std::errc() || end != digits.end()) refuse(EINVAL, in_quotes(value) + " is not a P_Key such as 0x8001");
  return pkey;
}

}  // namespace cqpoll::mock
