#pragma once

// What the benchmarks with two processes share: PROGRAM VARIANT SECONDS forks a server, pins both sides, and prints one
// JSON object with the round trips and the bytes that the client has counted, and the CPU time of both sides.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <ctime>
#include <map>

#include "cqpoll/transport.h"
#include "runtime/cpus.h"
#include "runtime/system.h"
#include "tools/cqpoll/perf/latencies.h"

namespace cqpoll::bench {

inline constexpr std::size_t kSize = 64;

class Side {
 public:
  using Clock = std::chrono::steady_clock;

  Side(int pipe, pid_t server, int cpu, double seconds)
      : pipe_(pipe),
        server_(server),
        cpu_(cpu),
        length_(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds))) {}

  PollerGroupOptions poller() const { return {.poller = {.use_polling = true}, .cpus = {cpu_}}; }
  // For a comparison with blocking sockets.
  PollerGroupOptions sleeping_poller() const { return {.spin_for = {}, .cpus = {cpu_}}; }

  // The server's, once it listens on loopback.
  void announce(int port) const {
    if (::write(pipe_, &port, sizeof(port)) != sizeof(port)) throw detail::system_failure("cannot reach the client");
  }
  void announce(const std::string& address) const { announce(std::stoi(address.substr(address.rfind(':') + 1))); }

  // The rest: the client's.
  std::uint16_t port() {
    if (port_ == 0 && ::read(pipe_, &port_, sizeof(port_)) != sizeof(port_))
      throw std::runtime_error("the server has failed");
    return static_cast<std::uint16_t>(port_);
  }
  std::string address() { return "127.0.0.1:" + std::to_string(port()); }

  // Before each request. Like cqpoll perf, it reads the clock once for each round trip.
  bool goes_on() {
    const Clock::time_point before = std::exchange(now_, Clock::now());
    if (before == Clock::time_point()) {
      end_ = now_ + length_;
      cpu_us_ = -cpu_us_of_both();
      return true;
    }
    round_trips_.add(now_ - before);
    ++calls_;
    if (now_ >= end_) cpu_us_ += cpu_us_of_both();
    return now_ < end_;
  }
  void count_bytes(std::size_t bytes) { bytes_ += static_cast<double>(bytes); }
  void add_figure(const std::string& name, double value) {
    further_figures_ += ",\"" + name + "\":" + std::to_string(value);
  }
  void report() const {
    const double seconds = std::chrono::duration<double>(now_ - end_ + length_).count();
    std::printf(
        R"({"rtt_p50_us":%.3f,"rtt_p99_us":%.3f,"bytes_per_s":%.0f,"calls_per_s":%.0f,"cpu_us_per_call":%.3f%s})"
        "\n",
        round_trips_.quantile_us(0.5), round_trips_.quantile_us(0.99), bytes_ / seconds, calls_ / seconds,
        cpu_us_ / calls_, further_figures_.c_str());
  }

 private:
  double cpu_us_of_both() const {
    double sum = 0;
    for (const pid_t process : {pid_t{0}, server_}) {
      clockid_t clock{};
      timespec used{};
      if (::clock_getcpuclockid(process, &clock) != 0 || ::clock_gettime(clock, &used) != 0)
        throw std::runtime_error("cannot read a side's CPU time");
      sum += static_cast<double>(used.tv_sec) * 1e6 + static_cast<double>(used.tv_nsec) / 1e3;
    }
    return sum;
  }

  const int pipe_;
  const pid_t server_;
  const int cpu_;
  const Clock::duration length_;
  int port_ = 0;
  Clock::time_point now_;
  Clock::time_point end_;
  tool::Latencies round_trips_;
  double bytes_ = 0;
  double calls_ = 0;
  double cpu_us_ = 0;
  std::string further_figures_;
};

struct Variant {
  void (*serve)(Side&);  // until it is killed
  void (*call)(Side&);
};

inline int run(int argc, char** argv, const std::map<std::string, Variant>& variants, bool pins_sides = true) try {
  const double seconds = argc == 3 ? std::atof(argv[2]) : 0;
  const bool has_seconds = seconds > 0 && seconds < 1e6;
  if (!has_seconds || !variants.contains(argv[1])) {
    std::string names;
    for (const auto& variant : variants) names.append(" ").append(variant.first);
    throw std::runtime_error("give a variant and a number of seconds; the variants are" + names);
  }
  const std::vector<int> cpus = detail::allowed_cpus();
  std::array<int, 2> pipe{};
  const pid_t server = ::pipe(pipe.data()) == 0 ? ::fork() : -1;
  if (server < 0) throw detail::system_failure("cannot start the server");
  const bool is_server = server == 0;
  if (is_server) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::close(pipe[is_server ? 0 : 1]);
  const int cpu = cpus[is_server ? 0 : 1 % cpus.size()];
  if (pins_sides) detail::confine_process({cpu});

  Side side(pipe[is_server ? 1 : 0], server, cpu, seconds);
  const Variant& variant = variants.at(argv[1]);
  is_server ? variant.serve(side) : variant.call(side);
  if (is_server) return 1;
  side.report();
  ::kill(server, SIGKILL);
  return ::waitpid(server, nullptr, 0) == server ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
  return 1;
}

}  // namespace cqpoll::bench
