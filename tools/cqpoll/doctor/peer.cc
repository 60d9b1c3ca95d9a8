// Tries the paths to another host, and says what their outcomes mean.
#include <algorithm>

#include "tools/cqpoll/doctor/findings.h"

namespace cqpoll::tool {
namespace {

using detail::PathReport;

std::string name_of(const PathReport& path) { return "the path from " + path.own_end + " to " + path.peer_end; }

}  // namespace

PeerFindings examine_peer(const TransportOptions& transport, const std::string& address) try {
  const Runtime runtime({{{.spin_for = {}, .pin = false}}});
  return {.address = address, .paths = detail::survey_paths(runtime, transport, address)};
} catch (const Error& error) {
  if (error.code() == Errc::invalid_option) throw;
  return {.address = address, .failure = error.what()};
}

// A connection avoids a path that is silent, so that is only a warning. But its probe is short, so it would take a path
// that drops long packets, and fail later.
void diagnose_peer(const PeerFindings& peer, std::vector<Problem>& problems) {
  if (std::ranges::all_of(peer.paths, [](const PathReport& path) { return static_cast<bool>(path.small); })) {
    const std::string cause = peer.paths.empty() ? peer.failure : peer.paths.front().small.what();
    if (!peer.paths.empty() &&
        std::ranges::all_of(peer.paths, [](const PathReport& path) { return path.backend == "shm"; })) {
      problems.push_back({true, "no shared memory can be had with " + peer.address + ": " + cause,
                          "check that a cqpoll listener runs there, on this host, with shm in its --urma_backend"});
      return;
    }
    problems.push_back(
        {true, "no RDMA path leads to " + peer.address + ": " + cause,
         "check that a cqpoll listener runs there and has a device of the same kind; then compare the "
         "two hosts' subnets, RoCE versions and --urma_pkey, and check that UDP port 4791 is not filtered"});
    return;
  }
  for (const PathReport& path : peer.paths) {
    if (path.large && *path.large) {
      problems.push_back(
          {!path.is_last_resort, name_of(path) + " carries short packets, but not long ones",
           "raise the MTU of the switches on it, or lower --urma_mtu (1024 fits an Ethernet MTU of 1500)"});
    } else if (path.small && !path.peer_end.empty() && !path.is_last_resort) {
      problems.push_back({false, name_of(path) + " does not work, so a connection may lose time on it",
                          "if the two should reach each other, check the route, the cable and the switch; otherwise "
                          "name the right devices in --urma_device"});
    }
  }
}

}  // namespace cqpoll::tool
