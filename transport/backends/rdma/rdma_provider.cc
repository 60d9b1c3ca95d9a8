#include "transport/backends/rdma/rdma_provider.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

#include "runtime/cpus.h"
#include "runtime/log.h"
#include "runtime/process.h"
#include "transport/backends/rdma/urma/urma_loader.h"
#include "transport/backends/rdma/verbs/verbs_port.h"

namespace cqpoll::detail {
namespace {

using nic::DeviceSelector;

// One with no name stands for any device.
std::vector<DeviceSelector> parse_wishes(const TransportOptions& options) {
  if (options.device.empty() || options.device == "all") return {{"", options.port, options.gid_index}};
  std::vector<DeviceSelector> wishes;
  std::istringstream list(options.device + ",");
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(" \t\r") + 1);
    DeviceSelector& wish =
        wishes.emplace_back(DeviceSelector{item.substr(0, item.find(':')), options.port, options.gid_index});
    const char* next = item.data() + wish.name.size();
    const char* end = item.data() + item.size();
    for (std::optional<unsigned>* number : {&wish.port, &wish.address_index}) {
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

}  // namespace

std::vector<Backend> kinds_allowed(const TransportOptions& options) {
  if (options.backend == Backend::automatic) return {Backend::verbs, Backend::urma};
  return std::vector<Backend>(options.backend != Backend::tcp ? 1 : 0, options.backend);
}

nic::Library& driver_of(Backend kind) { return kind == Backend::verbs ? verbs_library() : load_urma_library(); }

std::vector<int> cpus_near(const std::string& sysfs_path) {
  std::string list;
  return std::ifstream(sysfs_path + "/device/local_cpulist") >> list ? parse_cpu_list(list) : std::vector<int>();
}

std::vector<OpenedPort> open_ports(Backend kind, const TransportOptions& options,
                                   std::vector<std::string>& passed_over) {
  const std::vector<DeviceSelector> wishes = parse_wishes(options);
  nic::Library* driver = nullptr;
  std::vector<std::string> names;
  try {
    driver = &driver_of(kind);
    names = driver->device_names();
  } catch (const Error& error) {
    passed_over.emplace_back(error.what());
    return {};
  }

  std::vector<OpenedPort> ports;
  for (const DeviceSelector& wish : wishes) {
    if (!wish.name.empty() && std::ranges::count(names, wish.name) == 0) {
      passed_over.push_back("there is no " + quoted(wish.name) + "; choose from " + joined(names, ", "));
    }
    for (const std::string& name : names) {
      if (!wish.name.empty() && wish.name != name) continue;
      try {
        ports.push_back({name, driver->open({name, wish.port, wish.address_index}), !wish.name.empty()});
        if (options.device != "all") break;
      } catch (const Error& error) {
        passed_over.push_back(name + ": " + error.what());
      }
    }
  }
  return ports;
}

}  // namespace cqpoll::detail

std::vector<int> cqpoll::cpus_near_device(const TransportOptions& options) try {
  const detail::LibraryCallGuard guard;
  if (!guard) return {};
  for (const Backend kind : detail::kinds_allowed(options)) {
    std::vector<std::string> passed_over;
    const std::vector<detail::OpenedPort> ports = detail::open_ports(kind, options, passed_over);
    if (!ports.empty()) return detail::cpus_near(ports[0].port->sysfs_path());
  }
  return {};
} catch (const Error&) {
  return {};
}
