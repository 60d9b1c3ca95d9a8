#include "transport/rdma/device_choice.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

#include "runtime/cpus.h"
#include "runtime/log.h"
#include "runtime/process.h"
#include "transport/rdma/urma_loader.h"
#include "transport/verbs/verbs_port.h"

namespace cqpoll::detail {
namespace {

using driver::Wish;

// One with no name stands for any device.
std::vector<Wish> parse_wishes(const TransportOptions& options) {
  if (options.device.empty() || options.device == "all") return {{"", options.port, options.gid_index}};
  std::vector<Wish> wishes;
  std::istringstream list(options.device + ",");
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(" \t\r") + 1);
    Wish& wish = wishes.emplace_back(Wish{item.substr(0, item.find(':')), options.port, options.gid_index});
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

driver::Driver& driver_of(Backend kind) { return kind == Backend::verbs ? verbs_driver() : load_urma_driver(); }

std::vector<int> cpus_near(const std::string& sysfs_path) {
  std::string list;
  return std::ifstream(sysfs_path + "/device/local_cpulist") >> list ? parse_cpu_list(list) : std::vector<int>();
}

std::vector<OpenedPort> open_ports(Backend kind, const TransportOptions& options,
                                   std::vector<std::string>& passed_over) {
  const std::vector<Wish> wishes = parse_wishes(options);
  driver::Driver* driver = nullptr;
  std::vector<std::string> names;
  try {
    driver = &driver_of(kind);
    names = driver->device_names();
  } catch (const Error& error) {
    passed_over.emplace_back(error.what());
    return {};
  }

  std::vector<OpenedPort> ports;
  for (const Wish& wish : wishes) {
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
  const detail::Permit permit;
  if (!permit) return {};
  for (const Backend kind : detail::kinds_allowed(options)) {
    std::vector<std::string> passed_over;
    const std::vector<detail::OpenedPort> ports = detail::open_ports(kind, options, passed_over);
    if (!ports.empty()) return detail::cpus_near(ports[0].port->sysfs_path());
  }
  return {};
} catch (const Error&) {
  return {};
}
