// Looks at every device, and tries what a program would.
#include <fstream>
#include <sstream>

#include "tools/cqpoll/doctor/findings.h"
#include "transport/backend_api/link.h"
#include "transport/backends/rdma/rdma_provider.h"

namespace cqpoll::tool {
namespace {

using detail::OpenedPort;

// A port that the options choose is tested with the address that they choose.
void try_port(const DeviceFindings& device, PortFindings& port, TransportOptions options,
              const std::vector<OpenedPort>& chosen) {
  options.backend = device.backend;
  options.device = device.name + ":" + std::to_string(port.number);
  options.gid_index.reset();
  for (const OpenedPort& each : chosen) {
    if (each.device != device.name || each.port->number() != port.number) continue;
    port.is_chosen = true;
    options.gid_index = each.port->address_index();
  }
  if (!port.is_active || port.addresses.empty()) return;
  std::vector<std::string> passed_over;
  for (const OpenedPort& opened : detail::open_ports(device.backend, options, passed_over))
    port.address_index = opened.port->address_index();
  if (device.reaches_itself) port.self_test = test_loopback(options);
}

DeviceFindings examine_device(Backend backend, const std::string& name, const TransportOptions& options,
                              const std::vector<OpenedPort>& chosen) {
  DeviceFindings device{name, backend};
  try {
    const detail::nic::DeviceInfo survey = detail::driver_of(backend).query(name);
    device.facts = survey.facts;
    device.reaches_itself = survey.reaches_itself;
    if (int node = -1; std::ifstream(survey.sysfs_path + "/device/numa_node") >> node && node >= 0)
      device.numa_node = node;
    device.near_cpus = detail::cpus_near(survey.sysfs_path);
    for (const auto& port : survey.ports)
      try_port(device, device.ports.emplace_back(PortFindings{port}), options, chosen);
  } catch (const Error& error) {
    device.failure = error.what();
  }
  return device;
}

std::vector<std::string> device_names(Backend backend) try {
  return detail::driver_of(backend).device_names();
} catch (const Error&) {
  return {};  // the choice gives the reason
}

Choice choose(const RuntimeOptions& runtime_options, const TransportOptions& options) {
  const Runtime runtime(runtime_options);
  Choice choice{.poller_cpus = runtime.group().cpus()};
  try {
    const Transport transport(runtime, options);
    choice.backend = transport.backend();
    choice.device = transport.device();
    std::istringstream lines(transport.explain());
    for (std::string line; std::getline(lines, line);) choice.reasons.push_back(line);
  } catch (const Error& error) {
    if (error.code() == Errc::invalid_option) throw;
    choice.reasons.emplace_back(error.what());
  }
  choice.reasons.push_back(runtime.group().explain());
  return choice;
}

}  // namespace

Findings examine(const RuntimeOptions& runtime, const TransportOptions& transport) {
  Findings findings{.host = examine_host(), .choice = choose(runtime, transport)};
  for (const Backend backend : {Backend::verbs, Backend::urma}) {
    std::vector<std::string> passed_over;
    std::vector<OpenedPort> chosen;
    if (findings.choice.backend == detail::name_of(backend))
      chosen = detail::open_ports(backend, transport, passed_over);
    for (const std::string& name : device_names(backend))
      findings.devices.push_back(examine_device(backend, name, transport, chosen));
  }
  TransportOptions on_tcp = transport;
  on_tcp.backend = Backend::tcp;
  findings.tcp_self_test = test_loopback(on_tcp);
  return findings;
}

}  // namespace cqpoll::tool
