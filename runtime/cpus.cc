#include "runtime/cpus.h"

#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <set>
#include <sstream>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

constexpr int kMaxCpus = 8192;  // the kernel's own limit
using CpuMask = std::array<cpu_set_t, kMaxCpus / CPU_SETSIZE>;

// Beyond this many pollers on every CPU, it no longer matters where the next goes.
constexpr int kLeasesPerCpu = 16;

// An abstract socket name: unique across processes, needing no file, and freed by the kernel however the holder ends.
UninheritedFd try_lease(int cpu, int rank) {
  const std::string name = "cqpoll/cpu/" + std::to_string(cpu) + "/" + std::to_string(rank);
  sockaddr_un address{AF_UNIX, {}};
  name.copy(&address.sun_path[1], name.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  UninheritedFd socket([] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  if (!socket || ::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return {};
  return socket;
}

// The first of `candidates` among those with the fewest pollers.
CpuAssignment take_seat(const std::vector<int>& candidates) {
  for (int rank = 0; rank < kLeasesPerCpu; ++rank) {
    for (const int cpu : candidates) {
      if (UninheritedFd lease = try_lease(cpu, rank)) return {cpu, rank != 0, std::move(lease)};
    }
  }
  return {candidates.front(), false, {}};
}

bool is_first_thread_of_core(int cpu) {
  std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list");
  int first = 0;
  return !(siblings >> first) || first == cpu;
}

void check_allowed(const std::vector<int>& wanted, const std::vector<int>& allowed) {
  for (const int cpu : wanted) {
    if (std::binary_search(allowed.begin(), allowed.end(), cpu)) continue;
    throw Error(Errc::invalid_option, "cannot pin a poller to CPU " + std::to_string(cpu) +
                                          ": this process may use only " + format_cpu_list(allowed) +
                                          "; choose among those, or `none`");
  }
}

}  // namespace

std::vector<CpuAssignment> assign_cpus(const PollerGroupOptions& options) {
  std::vector<CpuAssignment> seats(options.pollers);
  if (!options.pin) return seats;
  std::vector<int> allowed = allowed_cpus();
  check_allowed(options.cpus, allowed);
  std::stable_partition(allowed.begin(), allowed.end(), is_first_thread_of_core);
  std::stable_partition(allowed.begin(), allowed.end(),
                        [&](int cpu) { return std::ranges::count(options.preferred_cpus, cpu) != 0; });

  std::vector<int> unused;
  std::multiset<int> used;
  for (std::size_t index = 0; index < seats.size(); ++index) {
    if (unused.empty()) unused = allowed;
    seats[index] = take_seat(options.cpus.empty() ? unused : std::vector{options.cpus[index % options.cpus.size()]});
    std::erase(unused, seats[index].cpu);
    used.insert(seats[index].cpu);
  }
  for (CpuAssignment& seat : seats) seat.shared = seat.shared || used.count(seat.cpu) > 1;

  if (const std::set<int> distinct(used.begin(), used.end()); distinct.size() < seats.size()) {
    log_warning(std::to_string(seats.size()) + " pollers share " + std::to_string(distinct.size()) +
                " CPU(s) and will take turns, which adds latency; use fewer pollers or allow more CPUs");
  }
  return seats;
}

// The main thread's mask, as the caller may itself be a pinned poller.
std::vector<int> allowed_cpus() {
  CpuMask mask{};
  if (::sched_getaffinity(::getpid(), sizeof(mask), mask.data()) != 0) throw system_failure("sched_getaffinity");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (CPU_ISSET_S(static_cast<std::size_t>(cpu), sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int pin_this_thread(const std::vector<int>& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(static_cast<std::size_t>(cpu), sizeof(mask), mask.data());
  return ::sched_setaffinity(0, sizeof(mask), mask.data()) == 0 ? 0 : errno;
}

std::vector<int> parse_cpu_list(std::string_view text) {
  std::istringstream input{std::string(text) + ","};
  std::vector<int> cpus;
  do {
    int first = -1;
    char separator = 0;
    input >> first >> separator;
    int last = first;
    if (separator == '-') input >> last >> separator;
    if (!input || separator != ',' || first < 0 || last < first || last >= kMaxCpus || cpus.size() > kMaxCpus) {
      throw Error(Errc::invalid_option, quoted(text) + " is not a CPU list; write it like 0-3,8");
    }
    for (int cpu = first; cpu <= last; ++cpu) cpus.push_back(cpu);
  } while (input.peek() != std::istringstream::traits_type::eof());
  return cpus;
}

std::string format_cpu_list(const std::vector<int>& cpus) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    if (first != 0) text += ',';
    text += std::to_string(cpus[first]);
    if (last != first) text.append("-").append(std::to_string(cpus[last]));
  }
  return text;
}

}  // namespace cqpoll::detail
