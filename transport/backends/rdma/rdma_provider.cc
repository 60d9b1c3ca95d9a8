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
                  in_quotes(options.device) + " is not a list of devices; write NAME[:PORT[:GID_INDEX]],... or all");
    }
    selectors.push_back(*selector);
  }
  return selectors;
}

const RdmaDevice& as_rdma(const std::shared_ptr<Device>& device) { return static_cast<const RdmaDevice&>(*device); }

bool is_selected(const DeviceSelector& selector, const nic::Port& port) {
  const bool has_address =
      !port.is_bound_to_address() || !selector.address_index || selector.address_index == port.address_index();
  return has_address && selector.port.value_or(port.number()) == port.number();
}

bool is_open(const Devices& devices, const DeviceSelector& selector) {
  return std::ranges::any_of(devices, [&](const auto& each) {
    return each->name() == selector.name && is_selected(selector, as_rdma(each).port());
  });
}

bool is_open(const Devices& devices, const OpenedPort& opened) {
  return is_open(devices, {opened.device, opened.port->number(), opened.port->address_index()});
}

bool has_nothing_new(const Devices& devices, const DeviceSelector& selector) {
  const auto known = std::ranges::find(devices, selector.name, &Device::name);
  return known != devices.end() && is_open(devices, selector) &&
         std::ranges::all_of(as_rdma(*known).port().choices(selector),
                             [&](const DeviceSelector& choice) { return is_open(devices, choice); });
}

// The selector's own choice comes first, and the device's other ports or EIDs stand by.
void open_device(nic::Library& library, const DeviceSelector& selector, bool is_named, const TransportOptions& options,
                 std::vector<OpenedPort>& ports, std::vector<std::string>& passed_over) try {
  const nic::Port& first =
      *ports.emplace_back(OpenedPort{selector.name, library.open(selector, options), is_named}).port;
  for (const DeviceSelector& choice : first.choices(selector)) {
    try {
      if (!is_selected(choice, first)) ports.push_back({selector.name, library.open(choice, options), false, true});
    } catch (const Error& error) {
      passed_over.push_back(selector.name + ": " + error.what());
    }
  }
} catch (const Error& error) {
  passed_over.push_back(selector.name + ": " + error.what());
}

// With no devices named, one is the transport's first choice: if possible, one that can reach beyond its own link.
void put_others_on_standby(std::vector<OpenedPort>& ports, bool has_first_choice) {
  auto first_choice = std::ranges::find_if(
      ports, [](const OpenedPort& each) { return each.port->paths_to({}).front().tier != Path::Tier::last_resort; });
  if (first_choice == ports.end()) first_choice = ports.begin();
  for (auto each = ports.begin(); each != ports.end(); ++each) {
    each->is_standby = has_first_choice || each != first_choice;
  }
}

}  // namespace

std::vector<OpenedPort> RdmaProvider::open_ports(const TransportOptions& options, std::vector<std::string>& passed_over,
                                                 const Devices& open_already) const {
  const std::vector<DeviceSelector> selectors = parse_selectors(options);
  std::vector<std::string> names;
  try {
    names = library().device_names();
  } catch (const Error& error) {
    passed_over.emplace_back(error.what());
    return {};
  }

  std::vector<OpenedPort> ports;
  for (const DeviceSelector& wanted : selectors) {
    const bool is_named = !wanted.name.empty();
    if (is_named && std::ranges::count(names, wanted.name) == 0) {
      passed_over.push_back("there is no " + in_quotes(wanted.name) + "; choose from " + joined(names, ", "));
    }
    for (const std::string& name : names) {
      const DeviceSelector selector{name, wanted.port, wanted.address_index};
      if ((is_named && wanted.name != name) || has_nothing_new(open_already, selector)) continue;
      open_device(library(), selector, is_named, options, ports, passed_over);
    }
  }
  std::erase_if(ports, [&](const OpenedPort& each) { return is_open(open_already, each); });
  if (options.device.empty()) put_others_on_standby(ports, !std::ranges::all_of(open_already, &Device::is_standby));
  return ports;
}

Devices RdmaProvider::open(const TransportOptions& options, const BlockingPool& blocking, const Devices& open_already,
                           std::vector<std::string>& passed_over) const {
  Devices devices;
  for (OpenedPort& opened : open_ports(options, passed_over, open_already)) {
    if (is_open(devices, opened)) continue;  // the options name it twice
    devices.push_back(std::make_shared<RdmaDevice>(*this, std::move(opened), options, blocking));
  }
  return devices;
}

std::vector<std::string> RdmaProvider::unknown_names(const TransportOptions& options) const {
  std::vector<std::string> unknown;
  for (const DeviceSelector& selector : parse_selectors(options)) {
    if (!selector.name.empty()) unknown.push_back(selector.name);
  }
  if (unknown.empty()) return unknown;
  try {
    for (const std::string& name : library().device_names()) std::erase(unknown, name);
  } catch (const Error&) {
    return unknown;  // it has no device at all
  }
  return unknown;
}

std::optional<std::vector<int>> RdmaProvider::cpus_near_device(const TransportOptions& options) const {
  std::vector<std::string> passed_over;
  const std::vector<OpenedPort> ports = open_ports(options, passed_over);
  const auto first_choice = std::ranges::find(ports, false, &OpenedPort::is_standby);
  if (first_choice == ports.end()) return std::nullopt;
  return cpus_near_sysfs_device(first_choice->port->sysfs_path());
}

}  // namespace cqpoll::detail
