#include "runtime/cpus.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <locale>
#include <set>
#include <sstream>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

// Once every CPU has this many pollers, it no longer matters where the next poller goes.
constexpr int kSlotsPerCpu = 16;

// Claims one of the CPU's numbered slots, or returns an empty descriptor. A claim is an abstract socket name, which is
// unique across processes, needs no file, and is freed by the kernel however its owner ends.
UninheritedFd try_claim(int cpu, int slot) {
  const std::string name = "cqpoll/cpu/" + std::to_string(cpu) + "/" + std::to_string(slot);
  sockaddr_un address{AF_UNIX, {}};
  name.copy(&address.sun_path[1], name.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  UninheritedFd socket([] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  if (!socket || ::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return {};
  return socket;
}

// Claims the candidate that has the fewest pollers, preferring earlier candidates.
CpuAssignment claim_least_used(const std::vector<int>& candidates) {
  for (int slot = 0; slot < kSlotsPerCpu; ++slot) {
    for (const int cpu : candidates) {
      if (UninheritedFd claim = try_claim(cpu, slot)) return {cpu, slot != 0, std::move(claim)};
    }
  }
  return {candidates.front(), false, {}};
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
  std::vector<CpuAssignment> assignments(options.pollers);
  if (!options.pin) return assignments;
  std::vector<int> allowed = allowed_cpus();
  check_allowed(options.cpus, allowed);
  // The preferred CPUs come first, and among those the CPUs to which the host has not pinned its main thread. Within
  // each part, the first thread of every core comes before any second thread.
  std::stable_partition(allowed.begin(), allowed.end(), is_first_thread_of_core);
  std::stable_partition(allowed.begin(), allowed.end(),
                        [of_main = main_thread_cpus()](int cpu) { return !std::ranges::binary_search(of_main, cpu); });
  std::stable_partition(allowed.begin(), allowed.end(),
                        [&](int cpu) { return std::ranges::count(options.preferred_cpus, cpu) != 0; });

  std::vector<int> unused;
  std::multiset<int> used;
  for (std::size_t index = 0; index < assignments.size(); ++index) {
    if (unused.empty()) unused = allowed;
    assignments[index] =
        claim_least_used(options.cpus.empty() ? unused : std::vector{options.cpus[index % options.cpus.size()]});
    std::erase(unused, assignments[index].cpu);
    used.insert(assignments[index].cpu);
  }
  for (CpuAssignment& assignment : assignments) assignment.shared = assignment.shared || used.count(assignment.cpu) > 1;

  if (const std::set<int> distinct(used.begin(), used.end()); distinct.size() < assignments.size()) {
    log_warning(std::to_string(assignments.size()) + " pollers share " + std::to_string(distinct.size()) +
                " CPU(s) and will take turns, which adds latency; use fewer pollers or allow more CPUs");
  }
  return assignments;
}

std::vector<int> parse_cpu_list(std::string_view text) {
  std::istringstream input{std::string(text) + ","};
  input.imbue(std::locale::classic());  // the host's locale may take "1,234" for one number
  std::vector<int> cpus;
  do {
    int first = -1;
    char separator = 0;
    input >> first >> separator;
    int last = first;
    if (separator == '-') input >> last >> separator;
    if (!input || separator != ',' || first < 0 || last < first || last >= kMaxCpus || cpus.size() > kMaxCpus) {
      throw Error(Errc::invalid_option, in_quotes(text) + " is not a CPU list; write it like 0-3,8");
    }
    for (int cpu = first; cpu <= last; ++cpu) cpus.push_back(cpu);
  } while (input.peek() != std::istringstream::traits_type::eof());
  return cpus;
}

std::string format_cpu_list(const std::vector<int>& cpus) {
  std::string text;
  std::size_t first = 0;
  while (first < cpus.size()) {
    std::size_t last = first;
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) ++last;
    if (first != 0) text += ',';
    text += std::to_string(cpus[first]);
    if (last != first) text.append("-").append(std::to_string(cpus[last]));
    first = last + 1;
  }
  return text;
}

}  // namespace cqpoll::detail
