#include "mock_verbs/fabric/machine_file.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/machine_keys.h"
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/fabric/vendor.h"

namespace cqpoll::mock {
namespace {

constexpr std::size_t kLargestFile = 1 << 20;

class Parser {
 public:
  explicit Parser(std::string_view vendor) : vendor_(vendor) {}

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
    if (name == "pkey" && port_ != nullptr) {
      set_pkey(parse_number(key, 0, kMaxPkeys - 1), value);
      return;
    }
    const std::string whole_key = key.empty() ? name : name + " " + std::string(key);
    note_key(whole_key);
    if (port_ != nullptr) {
      set_port_key(*port_, whole_key, value);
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
      if (device.api == Api::verbs && (!device.has_rc || device.has_ctp)) {
        refuse(EINVAL, title + " sets jetties or path, so it needs api = urma");
      }
      if (device.api == Api::urma && (device.port_count > 1 || !device.ports[0].ethernet)) {
        refuse(EINVAL, title + " is for URMA, so give it one port and no link_layer");
      }
      if (device.is_bonding()) device.has_ctp = true;
      if (device.pci_path[0] == '\0') fill_default_pci_path(device, index);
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
    device_keys_.clear();
    rebuild_device();
  }

  void note_key(const std::string& key) {
    if (!keys_.insert(key).second) refuse(EINVAL, in_quotes(key) + " is set twice in this section; keep one");
  }

  // A vendor's profile is the base on which the other keys are set, in whatever order the keys come.
  void set_device(const std::string& key, std::string_view value) {
    device_keys_.emplace(key, value);
    rebuild_device();
  }

  void rebuild_device() {
    DeviceSpec rebuilt;
    if (device_keys_.contains("vendor")) {
      rebuilt = device_of_vendor(device_keys_["vendor"]);
    } else if (!vendor_.empty()) {
      const Api api = device_keys_.contains("api") ? parse_api(device_keys_["api"]) : Api::verbs;
      if (device_of_vendor(vendor_).api == api) rebuilt = device_of_vendor(vendor_);
    }
    const Api api_of_vendor = rebuilt.api;
    for (const auto& [key, value] : device_keys_) {
      if (key != "vendor") set_device_key(rebuilt, key, value);
    }
    if (device_keys_.contains("vendor") && rebuilt.api != api_of_vendor) {
      refuse(EINVAL, "that vendor's devices have the other api; leave api out");
    }
    rebuilt.name = device_->name;
    rebuilt.guid = device_->guid;
    *device_ = rebuilt;
  }

  void set_pkey(std::uint64_t index, std::string_view value) {
    note_key("pkey " + std::to_string(index));
    port_->pkeys[index] = parse_pkey(value);
    port_->pkey_count = std::max(port_->pkey_count, static_cast<std::uint32_t>(index + 1));
  }

  void set_gid(std::uint64_t index, std::string_view value) {
    note_key("gid " + std::to_string(index));
    port_->gids[index] = parse_gid(value);
    ports_with_gids_.insert(port_);
  }

  const std::string_view vendor_;
  Machine machine_;
  DeviceSpec* device_ = nullptr;
  PortSpec* port_ = nullptr;
  std::set<std::string> keys_;                      // The keys that have been set in the current section.
  std::map<std::string, std::string> device_keys_;  // These are the keys and values of the current device.
  std::set<std::string> device_names_;
  std::set<const PortSpec*> ports_with_gids_;
};

}  // namespace

Machine parse_machine(std::string_view text, std::string_view vendor) {
  if (text.find('\0') != std::string_view::npos) {
    refuse(EINVAL, "it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
  }
  const char line_end = text.find('\n') != std::string_view::npos ? '\n' : '\r';
  Parser parser(vendor);
  for (int number = 1; !text.empty(); ++number) {
    try {
      parser.read(take_until(text, line_end));
    } catch (const Refusal& refusal) {
      refuse(EINVAL, "line " + std::to_string(number) + ": " + refusal.what());
    }
  }
  return parser.finish();
}

Machine default_machine(std::string_view vendor) {
  return parse_machine("[device mock0]\n[device mockub0]\napi = urma", vendor);
}

Machine machine_of_vendor(std::string_view vendor) {
  const DeviceSpec device = device_of_vendor(vendor);
  const std::string title = "[device " + std::string(device.name.data()) + "]\n";
  return parse_machine(device.api == Api::verbs ? title : title + "api = urma\n[device bonding_dev_0]\napi = urma",
                       vendor);
}

Machine read_machine_file(const std::string& path, std::string_view vendor) try {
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
  return parse_machine({text.data(), size}, vendor);
} catch (const Refusal& refusal) {
  refuse(EINVAL, "machine file " + in_quotes(path) + ": " + refusal.what());
}

}  // namespace cqpoll::mock
