#include "transport/backend.h"

#include <fstream>

#include "runtime/cpus.h"
#include "transport/verbs/verbs_device.h"

namespace cqpoll::detail {

Devices open_devices(const TransportOptions& options, const PollerHandle& background, const Devices& known,
                     std::vector<std::string>& passed_over) {
  if (options.backend == Backend::urma) {
    passed_over.emplace_back("this build has no urma back end; choose auto, verbs or tcp");
    return {};
  }
  std::vector<std::pair<std::string, unsigned>> taken;
  for (const auto& device : known) {
    taken.emplace_back(device->name(), static_cast<const VerbsDevice&>(*device).port().number);
  }
  Devices devices;
  for (ChosenPort& port : choose_ports(options, taken, passed_over)) {
    const std::string name = ibv_get_device_name(port.context->device);
    try {
      devices.push_back(std::make_shared<VerbsDevice>(options, background, std::move(port)));
    } catch (const Error& error) {
      passed_over.push_back(name + ": " + error.what());
    }
  }
  return devices;
}

std::string_view name_of(Backend backend) noexcept {
  switch (backend) {
    case Backend::automatic: return "auto";
    case Backend::verbs: return "verbs";
    case Backend::urma: return "urma";
    case Backend::tcp: return "tcp";
  }
  return "unknown";
}

}  // namespace cqpoll::detail

std::vector<int> cqpoll::cpus_near_device(const TransportOptions& options) try {
  const detail::Permit permit;
  if (!permit || options.backend == Backend::tcp) return {};
  std::vector<std::string> passed_over;
  const std::vector<detail::ChosenPort> ports = detail::choose_ports(options, {}, passed_over);
  std::string list;
  if (!ports.empty())
    std::ifstream(std::string(ports[0].context->device->ibdev_path) + "/device/local_cpulist") >> list;
  return detail::parse_cpu_list(list);
} catch (const Error&) {
  return {};
}
