// From findings to problems, each with its remedy.
#include <algorithm>
#include <set>

#include "runtime/cpus.h"
#include "runtime/log.h"
#include "tools/cqpoll/doctor/findings.h"

namespace cqpoll::tool {
namespace {

using Problems = std::vector<Problem>;
using std::to_string;

constexpr const char* kRaiseLockedMemory =
    "raise the locked-memory limit: `ulimit -l unlimited`, LimitMEMLOCK=infinity in a systemd unit, or `docker run "
    "--ulimit memlock=-1`";

void check_address(const std::string& place, const PortFindings& port, Problems& problems) {
  const auto address = std::ranges::find(port.addresses, port.address_index, &detail::nic::DeviceInfo::Address::index);
  if (address == port.addresses.end()) return;
  const std::string uses =
      place + " would use GID " + to_string(address->index) + " (" + address->text + "), which is ";
  const std::string or_choose = ", or choose another with --urma_gid_index";
  if (address->is_link_local)
    problems.push_back({false, uses + "link-local, so peers beyond this link cannot reach it",
                        "give its network interface a routable IP address" + or_choose});
  if (address->is_foreign)
    problems.push_back({false, uses + "no address of this network namespace",
                        "move its network interface into this container" + or_choose});
  if (address->is_roce_v1)
    problems.push_back({false, uses + "RoCE v1, so it crosses no router and reaches no RoCE v2 peer",
                        "enable RoCE v2 on the device" + or_choose});
}

std::string remedy_for(const PortFindings& failed) {
  const auto says = [&](const char* words) { return failed.self_test->failure.find(words) != std::string::npos; };
  if (says("raise `ulimit -v`"))
    return "raise the address-space limit: `ulimit -v unlimited`, or LimitAS=infinity in a systemd unit";
  if (says("raise `ulimit -l`")) return kRaiseLockedMemory;
  if (says("`ulimit -l` does not bind")) {
    return std::string("look for the driver's message in `dmesg`; for a service without this user's rights, also ") +
           kRaiseLockedMemory;
  }
  return std::string(!failed.self_test->timed_out
                         ? "look for the driver's message in `dmesg`, and send us the output of `cqpoll doctor --json`"
                     : failed.link == "RoCE"
                         ? "check that UDP port 4791 is not filtered, or try another --urma_gid_index"
                         : "check the fabric's manager and its routes to this port") +
         "; --urma_device=NAME:PORT chooses another port";
}

void check_port(const DeviceFindings& device, const PortFindings& port, const Choice& choice, Problems& problems) {
  const std::string place = device.name + " port " + to_string(port.number);
  if (!port.is_active) {
    problems.push_back({false, place + " is not active",
                        port.link == "InfiniBand" ? "check its cable, and that a subnet manager is running"
                                                  : "check its cable, and bring its network interface up"});
    return;
  }
  if (port.addresses.empty())
    problems.push_back(
        {false, place + " has no address", "give its network interface an IP address or, on URMA, an EID"});
  check_address(place, port, problems);
  if (port.is_limited_member && !choice.fabric.pkey) {
    problems.push_back({false,
                        place + " is only a limited member of its first partition, so it reaches no other such port",
                        "name a partition of which it is a full member in --urma_pkey"});
  }
  if (port.mtu < std::min(port.largest_mtu, choice.fabric.mtu.value_or(port.largest_mtu))) {
    problems.push_back({false,
                        place + " has an MTU of " + to_string(port.mtu) + " and could have " +
                            to_string(port.largest_mtu) + "; a connection takes the smaller of its two ends'",
                        "for faster large messages, raise the MTU of its interface and of the switches (to 4200 or "
                        "more on Ethernet)"});
  }
  if (port.self_test && !port.self_test->failure.empty())
    problems.push_back({port.is_chosen, place + " fails its self-test: " + port.self_test->failure, remedy_for(port)});
}

void check_device(const DeviceFindings& device, const Choice& choice, Problems& problems) {
  if (!device.failure.empty()) {
    problems.push_back({device.name == choice.device, device.name + " cannot be examined: " + device.failure,
                        "if it is wanted and would not open, check the rights on its node in /dev/infiniband or "
                        "/dev/uburma, and that the container is given it"});
  }
  if (!device.reaches_itself) {
    problems.push_back({false,
                        device.name + " was not tested: it would use only CTP, on which a device cannot reach itself",
                        "run `cqpoll doctor --peer` or `cqpoll perf --urma_backend=urma` between two machines"});
  }
  for (const PortFindings& port : device.ports) check_port(device, port, choice, problems);
  const auto is_far = [&](int cpu) { return std::ranges::count(device.near_cpus, cpu) == 0; };
  if (device.name == choice.device && !device.near_cpus.empty() && std::ranges::any_of(choice.poller_cpus, is_far)) {
    problems.push_back({false, "a poller would not be on the NUMA node of " + device.name + ", which adds latency",
                        "allow this process CPUs among " + detail::format_cpu_list(device.near_cpus) +
                            ", and name them in --urma_poller_cpus"});
  }
}

void check_host(const Findings& findings, const PollerGroupOptions& group, Problems& problems) {
  constexpr std::uint64_t kMebibyte = 1 << 20;
  const Host& host = findings.host;
  const std::size_t pool = pool_usage().limit;
  if (!findings.devices.empty() && host.locked_memory_limit && *host.locked_memory_limit < pool) {
    problems.push_back({false,
                        "locked memory is limited to " + to_string(*host.locked_memory_limit / 1024) +
                            " KiB, below the pool's " + to_string(pool / kMebibyte) +
                            " MiB; what does not fit is copied",
                        kRaiseLockedMemory});
  }
  const std::set<int> pinned_to(findings.choice.poller_cpus.begin(), findings.choice.poller_cpus.end());
  if (const std::size_t cpus = group.pin ? pinned_to.size() : host.cpus.size(); group.pollers > cpus) {
    problems.push_back({false, to_string(group.pollers) + " pollers would share " + to_string(cpus) + " CPU(s)",
                        "lower --urma_poller_num, or allow more CPUs and name them in --urma_poller_cpus"});
  }
  if (group.poller.use_polling && host.cpu_quota && *host.cpu_quota <= static_cast<double>(group.pollers)) {
    problems.push_back({false,
                        "spinning pollers would use up the CPU quota, and the whole process would then be throttled",
                        "raise the quota, or leave out --urma_use_polling"});
  }
  if (!findings.tcp_self_test) {
    problems.push_back({false, "TCP fails its self-test, because the loopback interface is down or has no address",
                        "bring the loopback interface up, if programs on this host are to reach each other"});
  } else if (!findings.tcp_self_test->failure.empty()) {
    problems.push_back({true, "TCP fails its self-test: " + findings.tcp_self_test->failure,
                        "check that no firewall filters the loopback interface; every connection begins on TCP"});
  }
}

}  // namespace

std::vector<Problem> diagnose(const Findings& findings, const PollerGroupOptions& pollers,
                              const TransportOptions& transport) {
  Problems problems;
  for (const std::string& misreading : findings.flag_file_misreadings) {
    problems.push_back(
        {false, misreading + "; the rest of this report is of the flag file as it was meant",
         "save the file with no BOM, write plain numbers, and put no space, quote or comment in a flag's line"});
  }
  const Choice& choice = findings.choice;
  for (const std::string& name : choice.unknown_devices) {
    std::vector<std::string> known;
    for (const DeviceFindings& device : findings.devices) known.push_back(device.name);
    problems.push_back(
        {true, "--urma_device names " + detail::in_quotes(name) + ", and the allowed back ends have no such device",
         known.empty() ? "leave the name out, or install the device's driver"
                       : "correct the name; the devices are " + detail::joined(known, ", ")});
  }
  const Backend preferred = transport.backends.empty() ? transport.backend : transport.backends.front();
  if (choice.backend.empty() || (choice.backend == "tcp" && preferred != Backend::tcp)) {
    const std::string outcome = choice.backend.empty() ? "a transport would not start" : "RDMA would not be used";
    const std::string to_install =
        transport.backend == Backend::urma
            ? "install liburma, load ubcore, uburma and the device's driver, and give a container /dev/uburma"
            : "install ibverbs-providers, load ib_uverbs and the device's driver, and give a container /dev/infiniband";
    problems.push_back(findings.devices.empty()
                           ? Problem{true, outcome + ": there is no device",
                                     to_install + "; or, to test without hardware, use `cqpoll mock --`"}
                           : Problem{true, outcome + ": no device that the flags allow is usable",
                                     "mend one of the problems that follow, or check --urma_backend, --urma_device, "
                                     "--urma_port and --urma_gid_index"});
  }
  for (const DeviceFindings& device : findings.devices) check_device(device, choice, problems);
  check_host(findings, pollers, problems);
  const bool allows_shm = preferred == Backend::shm || std::ranges::count(transport.backends, Backend::shm) != 0;
  if (allows_shm && !findings.shm_self_test.failure.empty()) {
    problems.push_back(
        {true, "shared memory fails its self-test: " + findings.shm_self_test.failure,
         "allow memfd_create and Unix sockets in this process's sandbox, or leave shm out of --urma_backend"});
  }
  if (findings.peer) diagnose_peer(*findings.peer, problems);
  return problems;
}

}  // namespace cqpoll::tool
