#include "transport/backends/rdma/rdma_provider.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "runtime/cpus.h"
#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

using nic::DeviceSelector;

// Parses "NAME[:PORT[:GID_INDEX]]". A number that the text leaves out comes from the options.
std::optional<DeviceSelector> parse_selector(std::string_view text, const TransportOptions& options) {
  DeviceSelector selector{std::string(text.substr(0, text.find(':'))), options.port, options.gid_index};
  const char* next = text.data() + selector.name.size();
  const char* const end = text.data() + text.size();
  for (std::optional<unsigned>* number : {&selector.port, &selector.address_index}) {
    if (next == end || *next != ':') break;
    const auto parsed = std::from_chars(next + 1, end, number->emplace());
    if (parsed.ec == std::errc()) next = parsed.ptr;
  }
  if (selector.name.empty() || next != end) return std::nullopt;
  return selector;
}

// A selector with no name matches any device.
std::vector<DeviceSelector> parse_selectors(const TransportOptions& options) {
  if (options.device.empty() || options.device == "all") return {{"", options.port, options.gid_index}};
  std::vector<DeviceSelector> selectors;
  std::istringstream list(options.device + ",");
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(" \t\r") + 1);
    const std::optional<DeviceSelector> selector = parse_selector(item, options);
    if (!selector) {
      throw Error(Errc::invalid_option,
                  quoted(options.device) + " is not a list of devices; write NAME[:PORT[:GID_INDEX]],... or all");
    }
    selectors.push_back(*selector);
  }
  return selectors;
}

}  // namespace

std::vector<OpenedPort> RdmaProvider::open_ports(const TransportOptions& options,
                                                 std::vector<std::string>& passed_over) const {
  const std::vector<DeviceSelector> selectors = parse_selectors(options);
  std::vector<std::string> names;
  try {
    names = library().device_names();
  } catch (const Error& error) {
    passed_over.emplace_back(error.what());
    return {};
  }

  std::vector<OpenedPort> ports;
  for (const DeviceSelector& selector : selectors) {
    const bool is_named = !selector.name.empty();
    if (is_named && std::ranges::count(names, selector.name) == 0) {
      passed_over.push_back("there is no " + quoted(selector.name) + "; choose from " + joined(names, ", "));
    }
    for (const std::string& name : names) {
      if (is_named && selector.name != name) continue;
      try {
        ports.push_back({name, library().open({name, selector.port, selector.address_index}), is_named});
        if (options.device != "all") break;
      } catch (const Error& error) {
        passed_over.push_back(name + ": " + error.what());
      }
    }
  }
  return ports;
}

Devices RdmaProvider::open(const TransportOptions& options, const BlockingPool& blocking,
                           std::vector<std::string>& passed_over) const {
  Devices devices;
  for (OpenedPort& opened : open_ports(options, passed_over)) {
    devices.push_back(std::make_shared<RdmaDevice>(*this, std::move(opened), options, blocking));
  }
  return devices;
}

std::optional<std::vector<int>> RdmaProvider::cpus_near_device(const TransportOptions& options) const {
  std::vector<std::string> passed_over;
  const std::vector<OpenedPort> ports = open_ports(options, passed_over);
  if (ports.empty()) return std::nullopt;
  return cpus_near_sysfs_device(ports[0].port->sysfs_path());
}

}  // namespace cqpoll::detail
