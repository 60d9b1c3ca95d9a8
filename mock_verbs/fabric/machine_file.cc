#include "mock_verbs/fabric/machine_file.h"

#include <arpa/inet.h>
#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <set>
#include <vector>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

constexpr std::size_t kLargestFile = 1 << 20;

struct LimitKey {
  const char* name;
  std::uint32_t Limits::*member;
  std::uint32_t least;
};
constexpr std::array<LimitKey, 12> kLimitKeys{{{"max_qp", &Limits::max_qp, 0},
                                               {"max_cq", &Limits::max_cq, 0},
                                               {"max_srq", &Limits::max_srq, 0},
                                               {"max_pd", &Limits::max_pd, 0},
                                               {"max_mr", &Limits::max_mr, 0},
                                               {"max_qp_wr", &Limits::max_qp_wr, 1},
                                               {"max_srq_wr", &Limits::max_srq_wr, 1},
                                               {"max_cqe", &Limits::max_cqe, 1},
                                               {"max_sge", &Limits::max_sge, 1},
                                               {"max_inline", &Limits::max_inline, 0},
                                               {"max_rd_atomic", &Limits::max_rd_atomic, 0},
                                               {"max_message", &Limits::max_message, 1}}};

// Removes the first blank-separated word from `text`, and returns the word.
std::string take_word(std::string_view& text) {
  const std::size_t end = std::min({text.find_first_of(" \t"), text.find("\xc2\xa0"), text.size()});
  std::string word(text.substr(0, end));
  text = trimmed(text.substr(end));
  return word;
}

bool parse_choice(std::string_view value, std::initializer_list<const char*> yes,
                  std::initializer_list<const char*> no) {
  const auto is_among = [word = lowered(value)](auto words) {
    return std::count(words.begin(), words.end(), word) != 0;
  };
  if (is_among(yes) || is_among(no)) return is_among(yes);
  refuse(EINVAL, in_quotes(value) + " is neither " + *yes.begin() + " nor " + *no.begin());
}

GidEntry parse_gid(std::string_view value) {
  const std::string address = take_word(value);
  GidEntry entry;
  if (::inet_pton(AF_INET, address.c_str(), &entry.gid[12]) == 1) {
    entry.gid[10] = entry.gid[11] = 0xff;
  } else if (::inet_pton(AF_INET6, address.c_str(), entry.gid.data()) != 1) {
    refuse(EINVAL, in_quotes(address) + " is not an IPv4 or IPv6 address");
  }
  if (!value.empty() && parse_choice(value, {"v1"}, {"v2"})) entry.type = IBV_GID_TYPE_ROCE_V1;
  return entry;
}

class Parser {
 public:
  void read(std::string_view line) {
    line = trimmed(line.substr(0, line.find_first_of("#;")));
    if (line.empty()) return;
    if (line.starts_with('[') && line.ends_with(']')) {
      begin_section(trimmed(line.substr(1, line.size() - 2)));
      return;
    }
    if (line.find('=') == std::string_view::npos) {
      refuse(EINVAL, in_quotes(line) + " is not [device NAME], [port NUMBER] or KEY = VALUE");
    }
    if (device_ == nullptr) refuse(EINVAL, "a [device NAME] line must come first");
    std::string_view key = take_until(line, '=');
    std::string_view value = trimmed(line);
    if (value.size() >= 2 && value.front() == '"' && value.back() == '"') {
      value = trimmed(value.substr(1, value.size() - 2));
    }
    const std::string name = lowered(take_word(key));
    if ((name == "gid" || name == "eid") && port_ != nullptr) {
      set_gid(parse_number(key, 0, kMaxGids - 1), value);
      return;
    }
    const std::string whole_key = key.empty() ? name : name + " " + std::string(key);
    note_key(whole_key);
    if (port_ != nullptr) {
      set_port(whole_key, value);
    } else {
      set_device(whole_key, value);
    }
  }

  Machine finish() {
    if (machine_.device_count == 0) refuse(EINVAL, "it describes no device; begin with a line such as [device mock0]");
    for (std::uint32_t index = 0; index < machine_.device_count; ++index) {
      DeviceSpec& device = machine_.devices[index];
      device.port_count = std::max(device.port_count, 1U);
      const std::string title = "[device " + std::string(device.name.data()) + "]";
      if (device.api == Api::verbs && (!device.has_rc || device.uses_ctp)) {
        refuse(EINVAL, title + " sets jetties or path, so it needs api = urma");
      }
      if (device.api == Api::urma && (device.port_count > 1 || !device.ports[0].ethernet)) {
        refuse(EINVAL, title + " is for URMA, so give it one port and no link_layer");
      }
      for (std::uint32_t number = 1; number <= device.port_count; ++number) {
        PortSpec& port = device.ports[number - 1];
        if (!ports_with_gids_.contains(&port)) fill_default_gids(device, number);
        if (port.ethernet) continue;
        if (port.lid == 0) port.lid = static_cast<std::uint16_t>(index * kMaxPorts + number);
        for (GidEntry& entry : port.gids) entry.type = IBV_GID_TYPE_IB;
      }
    }
    return machine_;
  }

 private:
  void begin_section(std::string_view title) {
    const std::string kind = lowered(take_word(title));
    keys_.clear();
    if (kind == "device") {
      begin_device(title);
      return;
    }
    if (kind != "port") refuse(EINVAL, "a section is [device NAME] or [port NUMBER], not " + in_quotes(kind));
    if (device_ == nullptr) refuse(EINVAL, "a [device NAME] line must come first");
    if (parse_number(title, 1, kMaxPorts) != device_->port_count + 1) {
      refuse(EINVAL, "a device's ports count from 1, in order; this should be [port " +
                         std::to_string(device_->port_count + 1) + "]");
    }
    port_ = &device_->ports[device_->port_count++];
  }

  void begin_device(std::string_view name) {
    const auto is_plain = [](char each) {
      return std::isalnum(static_cast<unsigned char>(each)) != 0 || each == '_' || each == '-';
    };
    if (name.empty() || name.size() >= sizeof(DeviceSpec::name) || !std::all_of(name.begin(), name.end(), is_plain)) {
      refuse(EINVAL, "a device's name is 1 to 31 letters, digits, _ or -, which " + in_quotes(name) + " is not");
    }
    if (!device_names_.emplace(name).second) refuse(EINVAL, "there is a device " + in_quotes(name) + " already");
    if (machine_.device_count == kMaxDevices) refuse(EINVAL, "a machine has at most 8 devices");
    device_ = &machine_.devices[machine_.device_count];
    device_->guid = guid_of_device(machine_.device_count++);
    name.copy(device_->name.data(), name.size());
    port_ = nullptr;
  }

  void note_key(const std::string& key) {
    if (!keys_.insert(key).second) refuse(EINVAL, in_quotes(key) + " is set twice in this section; keep one");
  }

  void set_device(const std::string& key, std::string_view value) {
    std::vector<const char*> known{"api", "jetties", "path", "openable", "part_id", "sysfs_path"};
    for (const LimitKey& limit : kLimitKeys) {
      known.push_back(limit.name);
      if (key != limit.name) continue;
      device_->limits.*limit.member =
          static_cast<std::uint32_t>(parse_number(value, limit.least, Limits{}.*limit.member));
      return;
    }
    if (key == "api") {
      device_->api = parse_choice(value, {"verbs"}, {"urma"}) ? Api::verbs : Api::urma;
    } else if (key == "jetties") {
      device_->has_rc = parse_choice(value, {"rc"}, {"rm"});
    } else if (key == "path") {
      device_->uses_ctp = parse_choice(value, {"ctp"}, {"rtp"});
    } else if (key == "openable") {
      device_->openable = parse_choice(value, {"yes", "true"}, {"no", "false"});
    } else if (key == "sysfs_path") {
      if (value.size() >= device_->sysfs_path.size()) refuse(EINVAL, "sysfs_path is at most 199 bytes");
      value.copy(device_->sysfs_path.data(), value.size());
    } else if (key == "part_id") {
      device_->part_id = static_cast<std::uint32_t>(parse_number(value, 0, 0xffff));
    } else {
      refuse(EINVAL, "a device has no key " + in_quotes(key) + "; its keys are " + listed(known) +
                         "; a port's go under [port 1]");
    }
  }

  void set_port(const std::string& key, std::string_view value) {
    if (key == "state") {
      port_->active = parse_choice(value, {"active", "up"}, {"down"});
    } else if (key == "link_layer") {
      port_->ethernet = parse_choice(value, {"ethernet", "roce"}, {"infiniband", "ib"});
    } else if (key == "lid") {
      port_->lid = static_cast<std::uint16_t>(parse_number(value, 1, 0xbfff));
    } else if (key == "mtu") {
      const std::uint64_t bytes = parse_number(value, 256, 4096);
      if (!std::has_single_bit(bytes)) {
        refuse(EINVAL, "an RDMA MTU is 256, 512, 1024, 2048 or 4096, not " + in_quotes(value));
      }
      port_->mtu = static_cast<ibv_mtu>(std::countr_zero(bytes / 128));
    } else {
      refuse(EINVAL, "a port has no key " + in_quotes(key) +
                         "; its keys are state, link_layer, mtu, lid and gid INDEX; a device's go before its ports");
    }
  }

  void set_gid(std::uint64_t index, std::string_view value) {
    note_key("gid " + std::to_string(index));
    port_->gids[index] = parse_gid(value);
    ports_with_gids_.insert(port_);
  }

  Machine machine_;
  DeviceSpec* device_ = nullptr;
  PortSpec* port_ = nullptr;
  std::set<std::string> keys_;  // The keys that have been set in the current section.
  std::set<std::string> device_names_;
  std::set<const PortSpec*> ports_with_gids_;
};

}  // namespace

Machine parse_machine(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    refuse(EINVAL, "it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
  }
  const char line_end = text.find('\n') != std::string_view::npos ? '\n' : '\r';
  Parser parser;
  for (int number = 1; !text.empty(); ++number) {
    try {
      parser.read(take_until(text, line_end));
    } catch (const Refusal& refusal) {
      refuse(EINVAL, "line " + std::to_string(number) + ": " + refusal.what());
    }
  }
  return parser.finish();
}

Machine read_machine_file(const std::string& path) try {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot open it");
  std::string text(kLargestFile + 1, '\0');
  std::size_t size = 0;
  for (;;) {
    const ssize_t count = ::read(file.get(), &text[size], text.size() - size);
    if (count < 0) refuse_for_errno("cannot read it");
    if (count == 0) break;
    size += static_cast<std::size_t>(count);
  }
  if (size > kLargestFile) refuse(EINVAL, "it is larger than 1 MiB; is it the right file?");
  return parse_machine({text.data(), size});
} catch (const Refusal& refusal) {
  refuse(EINVAL, "machine file " + in_quotes(path) + ": " + refusal.what());
}

}  // namespace cqpoll::mock
