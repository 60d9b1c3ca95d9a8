// What idle connections cost in the default waiting mode. Both ends are in this process, on a runtime each.
//
//   idle_connections verbs|shm COUNT SECONDS
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cqpoll/transport.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Reading {
  Reading() {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word;) {
      if (word == "RssAnon:") status >> private_kib;
      if (word == "RssShmem:") status >> shared_kib;
      if (word == "VmPTE:") status >> page_table_kib;
    }
  }

  Clock::time_point time = Clock::now();
  double cpu_seconds = static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  double descriptors = static_cast<double>(std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
  double private_kib = 0;
  double shared_kib = 0;  // a page that both ends map counts twice
  double page_table_kib = 0;
};

double seconds_between(const Reading& from, const Reading& to) {
  return std::chrono::duration<double>(to.time - from.time).count();
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace cqpoll;
  const std::string_view name = argc == 4 ? argv[1] : "";
  if (name != "verbs" && name != "shm") throw std::runtime_error("usage: idle_connections verbs|shm COUNT SECONDS");
  const TransportOptions options{.backend = name == "shm" ? Backend::shm : Backend::verbs};
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);

  std::vector<Connection> connections(std::stoul(argv[2]));
  const std::array<Runtime, 2> runtimes{Runtime(), Runtime()};
  const Transport server(runtimes[0], options);
  const Transport client(runtimes[1], options);
  const Listener listener = server.listen("127.0.0.1:0", [](Connection&, Message) {});
  const Reading before;
  for (Connection& connection : connections) connection = client.connect(listener.address(), {});
  const Reading open;
  std::this_thread::sleep_for(std::chrono::duration<double>(std::stod(argv[3])));
  const Reading after;

  if (!std::ranges::all_of(connections, &Connection::is_open)) throw std::runtime_error("a connection has failed");
  const double ends = 2.0 * static_cast<double>(connections.size());
  std::printf(R"({"set_up_s":%.4f,"private_kib":%.2f,"shared_kib":%.2f,"page_table_kib":%.2f,)"
              R"("descriptors_per_end":%.3f,"percent_of_a_core":%.3f})"
              "\n",
              seconds_between(before, open), (after.private_kib - before.private_kib) / ends,
              (after.shared_kib - before.shared_kib) / ends, (after.page_table_kib - before.page_table_kib) / ends,
              (after.descriptors - before.descriptors) / ends,
              100 * (after.cpu_seconds - open.cpu_seconds) / seconds_between(open, after));
} catch (const std::exception& error) {
  std::fprintf(stderr, "idle_connections: %s\n", error.what());
  return 1;
}
