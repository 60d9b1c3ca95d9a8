#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "transport/api/path_survey.h"
#include "transport/backends/rdma/nic.h"

namespace cqpoll::tool {

struct Host {
  std::string kernel;
  std::string verbs_library;
  bool is_mock = false;
  std::optional<std::uint64_t> locked_memory_limit;  // none: unlimited, or the process may exceed it
  std::uint64_t descriptor_limit = 0;
  std::vector<int> cpus;
  std::optional<double> cpu_quota;
  std::size_t numa_nodes = 1;
};

struct SelfTest {
  std::string failure;  // empty if it passed
  bool timed_out = false;
};

struct PortFindings : detail::nic::DeviceInfo::Port {
  std::optional<unsigned> address_index;  // that a connection would use
  std::optional<SelfTest> self_test;      // none for a port that is of no use, or cannot reach itself
  bool is_chosen = false;
};

struct DeviceFindings {
  std::string name;
  std::string_view backend;
  std::string failure;  // why it could not be looked at
  std::vector<std::pair<std::string, std::string>> facts;
  std::optional<int> numa_node;
  std::vector<int> near_cpus;
  std::vector<PortFindings> ports;
  bool reaches_itself = true;
  bool reports_port_states = true;
};

// What a program with the same flags would get.
struct Choice {
  std::string backend;  // empty if it would not start
  std::string device;
  std::vector<std::string> reasons;
  std::vector<int> poller_cpus;
  std::vector<std::string> unknown_devices;  // names in --urma_device
  FabricSettings fabric;
  std::chrono::nanoseconds ack_timeout{};  // as a verbs device would have it
};

struct PeerFindings {
  std::string address;
  std::string failure;  // why no path could be tried
  std::vector<detail::PathReport> paths;
};

struct Problem {
  bool is_error = false;  // RDMA is not used, or does not work; otherwise a warning
  std::string what;
  std::string remedy;
};

struct Findings {
  Host host;
  std::vector<DeviceFindings> devices;
  std::optional<SelfTest> tcp_self_test;  // none without a loopback address
  SelfTest shm_self_test;
  std::vector<std::string> flag_file_misreadings;
  Choice choice;
  std::optional<PeerFindings> peer;
  std::vector<Problem> problems;
};

Host examine_host();
// Without an address, the hellos go over a socket pair, so that the test of a device needs nothing of the host's IP.
SelfTest test_loopback(TransportOptions options, const std::optional<std::string>& address = {});
// All but the problems, the peer and the flag files. These two throw Error for options that make no sense.
Findings examine(const RuntimeOptions& runtime, const TransportOptions& transport);
PeerFindings examine_peer(const TransportOptions& transport, const std::string& address);
void diagnose_peer(const PeerFindings& peer, std::vector<Problem>& problems);
std::vector<Problem> diagnose(const Findings& findings, const PollerGroupOptions& pollers,
                              const TransportOptions& transport);

// To standard output.
void print_text(const Findings& findings);
void print_json(const Findings& findings);

}  // namespace cqpoll::tool
