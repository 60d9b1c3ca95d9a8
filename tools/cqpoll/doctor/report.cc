#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <iomanip>
#include <iostream>

#include "runtime/cpus.h"
#include "tools/cqpoll/doctor/findings.h"
#include "transport/backends/rdma/library_calls.h"

namespace cqpoll::tool {
namespace {

namespace json = boost::json;

std::string verdict(const std::optional<SelfTest>& test) {
  if (!test) return "not run";
  return test->failure.empty() ? "passed" : "failed: " + test->failure;
}

template <class Value>
json::value or_null(const std::optional<Value>& value) {
  return value ? json::value(*value) : nullptr;
}

template <class Item, class Convert>
json::array array_of(const std::vector<Item>& items, Convert convert) {
  json::array array;
  for (const Item& item : items) array.emplace_back(convert(item));
  return array;
}

json::object json_of(const PortFindings& port) {
  const auto address = [](const auto& each) {
    return json::object{{"index", each.index}, {"address", each.text}, {"kind", each.kind}};
  };
  return {{"number", port.number},
          {"active", port.is_active},
          {"link", port.link},
          {"mtu", port.mtu},
          {"addresses", array_of(port.addresses, address)},
          {"address_index", or_null(port.address_index)},
          {"chosen", port.is_chosen},
          {"self_test", port.self_test ? json::value(verdict(port.self_test)) : nullptr}};
}

json::object json_of(const DeviceFindings& device) {
  json::object facts;
  for (const auto& [name, value] : device.facts) facts[name] = value;
  return {{"name", device.name},
          {"backend", device.backend},
          {"failure", device.failure.empty() ? nullptr : json::value(device.failure)},
          {"facts", facts},
          {"numa_node", or_null(device.numa_node)},
          {"near_cpus", array_of(device.near_cpus, std::identity())},
          {"ports", array_of(device.ports, [](const PortFindings& port) { return json_of(port); })}};
}

double microseconds_in(std::chrono::nanoseconds time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

json::object fabric_json_of(const Choice& choice) {
  const FabricSettings& fabric = choice.fabric;
  return {{"traffic_class", fabric.traffic_class},
          {"service_level", or_null(fabric.service_level)},
          {"pkey", or_null(fabric.pkey)},
          {"mtu", or_null(fabric.mtu)},
          {"ack_timeout_us", std::chrono::round<std::chrono::microseconds>(choice.ack_timeout).count()},
          {"relaxed_ordering", fabric.relaxed_ordering}};
}

json::object json_of(const PeerFindings& peer) {
  const auto outcome = [](const Error& error) { return error ? std::string("failed: ") + error.what() : "passed"; };
  const auto path = [&](const detail::PathReport& each) {
    return json::object{{"backend", each.backend},
                        {"from", each.own_end},
                        {"to", each.peer_end.empty() ? nullptr : json::value(each.peer_end)},
                        {"small", outcome(each.small)},
                        {"large", each.large ? json::value(outcome(*each.large)) : nullptr},
                        {"round_trip_us", each.small ? nullptr : json::value(microseconds_in(each.round_trip))}};
  };
  return {{"address", peer.address}, {"paths", array_of(peer.paths, path)}};
}

void print_fabric(const Choice& choice) {
  const FabricSettings& fabric = choice.fabric;
  std::cout << "\nThe fabric's settings\n  traffic class     " << fabric.traffic_class << " (DSCP "
            << fabric.traffic_class / 4 << ")\n  service level     " << fabric.service_level.value_or(0)
            << "\n  partition key     "
            << (fabric.pkey ? detail::nic::pkey_text(*fabric.pkey) : "the first in the port's table")
            << "\n  MTU               "
            << (fabric.mtu ? "at most " + std::to_string(*fabric.mtu) : "the smaller of the two ports'")
            << "\n  ACK timeout       " << microseconds_in(choice.ack_timeout) / 1000 << " ms on verbs"
            << (fabric.ack_timeout ? "" : ", following the peer timeout") << "\n  relaxed ordering  "
            << (fabric.relaxed_ordering ? "on" : "off") << '\n';
}

void print(const PeerFindings& peer) {
  using Row = std::array<std::string, 5>;
  std::vector<Row> rows{{"from", "to", "small", "large", "round trip"}};
  for (const detail::PathReport& path : peer.paths) {
    const char* failure = path.peer_end.empty() ? "no path" : "FAILED";
    const char* large = path.large && *path.large ? "FAILED" : "ok";
    const auto round_trip = std::chrono::ceil<std::chrono::microseconds>(path.round_trip);
    rows.push_back({path.own_end, path.peer_end.empty() ? "-" : path.peer_end, path.small ? failure : "ok",
                    path.large ? large : "-", path.small ? "-" : std::to_string(round_trip.count()) + " us"});
  }
  std::array<std::size_t, std::tuple_size_v<Row>> widths{};
  for (const Row& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::cout << "\nThe paths to " << peer.address << '\n' << std::left;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      std::cout << "  " << std::setw(static_cast<int>(widths[column])) << row[column];
    }
    std::cout << '\n';
  }
}

void print(const DeviceFindings& device) {
  std::cout << "\n" << device.name << " (" << device.backend << ")";
  if (device.numa_node) std::cout << ", NUMA node " << *device.numa_node;
  if (!device.near_cpus.empty()) std::cout << ", near CPU " << detail::format_cpu_list(device.near_cpus);
  std::cout << (device.failure.empty() ? "" : ": " + device.failure) << '\n';
  for (const PortFindings& port : device.ports) {
    std::cout << "  port " << port.number << ": " << (port.is_active ? "active" : "not active")
              << (device.reports_port_states || !port.is_active ? ", " : " (udma says so even with no cable), ")
              << port.link << (port.mtu != 0 ? ", MTU " + std::to_string(port.mtu) : "")
              << (port.self_test ? "; self-test " + verdict(port.self_test) : "") << '\n';
    for (const auto& address : port.addresses) {
      std::cout << (address.index == port.address_index ? "  * " : "    ") << address.index << "  " << address.text
                << " (" << address.kind << ")\n";
    }
  }
}

}  // namespace

void print_text(const Findings& findings) {
  const Host& host = findings.host;
  std::cout << "cqpoll " CQPOLL_VERSION " on " << host.kernel << (host.is_mock ? ", on the mock" : "")
            << "\nlibibverbs     " << host.verbs_library << "\nlocked memory  "
            << (host.locked_memory_limit ? std::to_string(*host.locked_memory_limit / 1024) + " KiB" : "unlimited")
            << "\ndescriptors    " << host.descriptor_limit << "\nCPUs           " << detail::format_cpu_list(host.cpus)
            << ", on a machine with " << host.numa_nodes << " NUMA node(s); ";
  host.cpu_quota ? std::cout << "a quota of " << *host.cpu_quota : std::cout << "no quota";
  std::cout << "\nTCP            self-test " << verdict(findings.tcp_self_test) << "\nshared memory  self-test "
            << verdict(findings.shm_self_test) << '\n';
  for (const DeviceFindings& device : findings.devices) print(device);

  std::cout << "\nThe choice: " << (findings.choice.backend.empty() ? "none" : findings.choice.backend) << '\n';
  for (const std::string& reason : findings.choice.reasons) std::cout << "  " << reason << '\n';
  print_fabric(findings.choice);
  if (findings.peer) print(*findings.peer);
  if (findings.problems.empty()) std::cout << "\nNo problems were found.\n";
  for (const Problem& problem : findings.problems)
    std::cout << (problem.is_error ? "\nerror: " : "\nwarning: ") << problem.what << "\n  remedy: " << problem.remedy
              << '\n';
}

void print_json(const Findings& findings) {
  const Host& host = findings.host;
  const Choice& choice = findings.choice;
  const auto problem = [](const Problem& each) {
    return json::object{
        {"severity", each.is_error ? "error" : "warning"}, {"what", each.what}, {"remedy", each.remedy}};
  };
  const json::object report{
      {"version", CQPOLL_VERSION},
      {"host", json::object{{"kernel", host.kernel},
                            {"verbs_library", host.verbs_library},
                            {"mock", host.is_mock},
                            {"locked_memory_limit", or_null(host.locked_memory_limit)},
                            {"descriptor_limit", host.descriptor_limit},
                            {"cpus", array_of(host.cpus, std::identity())},
                            {"cpu_quota", or_null(host.cpu_quota)},
                            {"numa_nodes", host.numa_nodes}}},
      {"devices", array_of(findings.devices, [](const DeviceFindings& device) { return json_of(device); })},
      {"tcp_self_test", verdict(findings.tcp_self_test)},
      {"shm_self_test", verdict(findings.shm_self_test)},
      {"choice", json::object{{"backend", choice.backend},
                              {"device", choice.device},
                              {"reasons", array_of(choice.reasons, std::identity())},
                              {"poller_cpus", array_of(choice.poller_cpus, std::identity())}}},
      {"fabric", fabric_json_of(choice)},
      {"peer", findings.peer ? json::value(json_of(*findings.peer)) : nullptr},
      {"problems", array_of(findings.problems, problem)}};
  std::cout << json::serialize(report) << '\n';
}

}  // namespace cqpoll::tool
