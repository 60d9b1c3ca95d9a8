// Looks at every device, and tries what a program would.
#include <algorithm>
#include <sstream>

#include "runtime/topology.h"
#include "tools/cqpoll/doctor/findings.h"
#include "tools/cqpoll/loopback.h"
#include "transport/backends/providers.h"
#include "transport/backends/rdma/rdma_provider.h"
#include "transport/backends/rdma/verbs/verbs_queue_pair.h"
#include "transport/setup/device_set.h"

namespace cqpoll::tool {
namespace {

using detail::OpenedPort;
using detail::RdmaProvider;

// If the options choose this port, it is tested with the address that the options choose. If they leave several EIDs
// open, the test finds one that works, as a connection would.
void try_port(const RdmaProvider& provider, const DeviceFindings& device, PortFindings& port, TransportOptions options,
              const std::vector<OpenedPort>& chosen) {
  options.backend = provider.backend();
  options.device = device.name + ":" + std::to_string(port.number);
  options.gid_index.reset();
  const auto is_this_port = [&](const OpenedPort& each) {
    return each.device == device.name && each.port->number() == port.number;
  };
  for (const OpenedPort& each : chosen) {
    if (!is_this_port(each)) continue;
    port.is_chosen = port.is_chosen || !each.is_standby;
    if (std::ranges::count_if(chosen, is_this_port) == 1) options.gid_index = each.port->address_index();
  }
  if (!port.is_active || port.addresses.empty()) return;
  std::vector<std::string> passed_over;
  if (const std::vector<OpenedPort> opened = provider.open_ports(options, passed_over); !opened.empty()) {
    port.address_index = opened.front().port->address_index();
  }
  if (device.reaches_itself) port.self_test = test_loopback(options);
}

DeviceFindings examine_device(const RdmaProvider& provider, const std::string& name, const TransportOptions& options,
                              const std::vector<OpenedPort>& chosen) {
  DeviceFindings device{name, provider.name()};
  try {
    const detail::nic::DeviceInfo info = provider.library().query(name);
    device.facts = info.facts;
    const bool must_use_ctp = provider.backend() == Backend::urma && options.urma.path == UrmaSettings::Path::ctp;
    device.reaches_itself = info.reaches_itself && !must_use_ctp;
    device.reports_port_states = info.reports_port_states;
    device.numa_node = detail::numa_node_of_sysfs_device(info.sysfs_path);
    device.near_cpus = detail::cpus_near_sysfs_device(info.sysfs_path);
    for (const auto& port : info.ports) {
      try_port(provider, device, device.ports.emplace_back(PortFindings{port}), options, chosen);
    }
  } catch (const Error& error) {
    device.failure = error.what();
  }
  return device;
}

std::vector<std::string> device_names(const RdmaProvider& provider) try {
  return provider.library().device_names();
} catch (const Error&) {
  return {};  // the choice gives the reason
}

Choice choose(const RuntimeOptions& runtime_options, const TransportOptions& options) {
  const Runtime runtime(runtime_options);
  Choice choice{.poller_cpus = runtime.group().cpus(),
                .unknown_devices = detail::unknown_device_names(detail::all_providers(), options),
                .fabric = options.fabric,
                .ack_timeout = std::chrono::nanoseconds(4096LL << detail::ack_timeout_code(options))};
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
  // After shm, the first RDMA back end that has a port is chosen too, for peers on other hosts.
  const detail::Providers allowed = detail::allowed_providers(detail::all_providers(), transport);
  const auto has_port = [&](const detail::Provider* any) {
    std::vector<std::string> passed_over;
    return any->is_rdma() && !static_cast<const RdmaProvider*>(any)->open_ports(transport, passed_over).empty();
  };
  std::string_view rdma_backend = findings.choice.backend;
  if (rdma_backend == "shm") {
    if (const auto next = std::ranges::find_if(allowed, has_port); next != allowed.end())
      rdma_backend = (*next)->name();
  }

  for (const detail::Provider* any_provider : detail::all_providers()) {
    const auto* provider = dynamic_cast<const RdmaProvider*>(any_provider);
    if (provider == nullptr) continue;  // only an RDMA back end has ports and addresses to report
    std::vector<std::string> passed_over;
    std::vector<OpenedPort> chosen;
    if (rdma_backend == provider->name()) chosen = provider->open_ports(transport, passed_over);
    for (const std::string& name : device_names(*provider)) {
      findings.devices.push_back(examine_device(*provider, name, transport, chosen));
    }
  }
  TransportOptions on_tcp = transport;
  on_tcp.backend = Backend::tcp;
  if (const auto address = loopback_address()) findings.tcp_self_test = test_loopback(on_tcp, address);
  TransportOptions on_shm = transport;
  on_shm.backend = Backend::shm;
  findings.shm_self_test = test_loopback(on_shm);
  return findings;
}

}  // namespace cqpoll::tool
