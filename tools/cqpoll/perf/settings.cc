#include "tools/cqpoll/perf/settings.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <charconv>
#include <iostream>
#include <sstream>

#include "cqpoll/flags.h"
#include "runtime/log.h"

DECLARE_bool(help);
DEFINE_string(listen, "", "Run only the server, on HOST:PORT, until it is signalled");
DEFINE_string(connect, "", "Run only the client, against HOST:PORT");
DEFINE_string(pattern, "echo", "echo, or stream (one way)");
DEFINE_string(size, "64",
              "Bytes in a message; K and M mean 1024 and 1024K. Several, with commas, are measured in turn");
DEFINE_double(rate, 0, "Messages a second in all, sent on schedule whatever the replies do; 0 sends on each reply");
DEFINE_int64(depth, 0,
             "Messages in flight on each connection; 0 is 1 for echo, and enough to fill the pipe for stream");
DEFINE_int64(connections, 1, "Connections that carry traffic");
DEFINE_int64(idle_connections, 0, "Further connections that carry none");
DEFINE_double(seconds, 2, "How long to measure");
DEFINE_bool(verify, false, "Check every byte");
DEFINE_bool(json, false, "Print one JSON object in place of the table");

namespace cqpoll::tool {
namespace {

// All of it may wait in one send queue: the server's, when it echoes.
constexpr std::size_t kMostBytesInFlight = std::size_t{1} << 32;

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(Errc::invalid_option, otherwise);
}

std::size_t in_range(const char* flag, std::int64_t value, std::int64_t least, std::int64_t most) {
  require(value >= least && value <= most, std::string(flag) + " must be from " + std::to_string(least) + " to " +
                                               std::to_string(most) + ", not " + std::to_string(value));
  return static_cast<std::size_t>(value);
}

std::uint32_t parse_size(const std::string& text, std::size_t most) {
  std::size_t count = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  const std::string_view unit(rest);
  const unsigned shift = unit == "K" || unit == "k" ? 10 : unit == "M" || unit == "m" ? 20 : 0;
  require(error == std::errc() && (unit.empty() || shift != 0),
          "--size must be a number of bytes, such as 64 or 4K, not " + detail::quoted(text));
  require(count <= kMostBytesInFlight / 2 >> shift, "--size must be at most 2 GiB here");
  require(count <= most >> shift,
          "--size must be at most " + std::to_string(most) + "; raise --urma_max_message_size on both sides for more");
  return static_cast<std::uint32_t>(count << shift);
}

void choose_depth(PerfSettings& settings) {
  Workload& workload = settings.workload;
  const bool streams = workload.pattern == Workload::Pattern::stream;
  const std::size_t fills_pipe = std::clamp<std::size_t>((2 << 20) / std::max(workload.size, 1U), 2, 2048);
  const std::size_t outlasts_a_stall = std::clamp<std::size_t>((64 << 20) / std::max(workload.size, 1U), 1, 65'536);
  settings.depth = in_range("--depth", FLAGS_depth, 0, 1'000'000);
  if (settings.depth == 0) settings.depth = settings.rate != 0 ? outlasts_a_stall : streams ? fills_pipe : 1;
  require(settings.depth * workload.size <= kMostBytesInFlight / 2, "--depth times --size must be at most 2 GiB");
  workload.burst =
      streams && settings.rate == 0 ? static_cast<std::uint32_t>(std::max<std::size_t>(settings.depth / 8, 1)) : 1;
}

void print_help() {
  std::cout << "usage: cqpoll perf [OPTIONS]\n\nStarts a server process and a client, and measures between them.\n"
               "Without RDMA hardware: cqpoll mock -- cqpoll perf\n\n";
  std::vector<gflags::CommandLineFlagInfo> flags;
  gflags::GetAllFlags(&flags);
  for (const bool own : {true, false}) {
    for (const auto& flag : flags) {
      if (own ? flag.filename != __FILE__ : !flag.name.starts_with("urma_")) continue;
      std::cout << "  --" << flag.name << '=' << flag.default_value << "\n      " << flag.description << '\n';
    }
  }
}

}  // namespace

std::vector<PerfSettings> parse_perf_settings(int argc, char** argv) {
  const bool asks_for_help = std::find(argv, argv + argc, std::string_view("-h")) != argv + argc;
  if (!asks_for_help) gflags::ParseCommandLineNonHelpFlags(&argc, &argv, true);
  if (asks_for_help || FLAGS_help) {
    print_help();
    return {};
  }
  if (argc > 1) require(false, detail::quoted(argv[1]) + " is not an option; write options as --name=value");
  require(FLAGS_listen.empty() || FLAGS_connect.empty(), "give --listen or --connect, not both");
  require(FLAGS_pattern == "echo" || FLAGS_pattern == "stream",
          "--pattern must be echo or stream, not " + detail::quoted(FLAGS_pattern));
  require(FLAGS_seconds > 0 && FLAGS_seconds <= 1e7, "--seconds must be above 0 and at most 10000000");

  require(FLAGS_rate == 0 || (FLAGS_rate >= static_cast<double>(FLAGS_connections) && FLAGS_rate <= 1e9),
          "--rate must be 0, or from 1 for each connection to 1000000000");

  PerfSettings settings{.listen = FLAGS_listen,
                        .connect = FLAGS_connect,
                        .connections = in_range("--connections", FLAGS_connections, 1, 1'000'000),
                        .idle_connections = in_range("--idle_connections", FLAGS_idle_connections, 0, 1'000'000),
                        .rate = FLAGS_rate,
                        .duration = std::chrono::duration<double>(FLAGS_seconds),
                        .json = FLAGS_json,
                        .runtime = options_from_flags(),
                        .transport = transport_options_from_flags()};
  settings.transport.send_queue_bytes = kMostBytesInFlight;
  settings.workload = {.pattern = FLAGS_pattern == "echo" ? Workload::Pattern::echo : Workload::Pattern::stream,
                       .verify = FLAGS_verify};
  require(settings.transport.max_message_size >= sizeof(Workload), "--urma_max_message_size must be at least 16 here");
  std::vector<PerfSettings> runs;
  std::istringstream sizes(FLAGS_size + ',');
  for (std::string size; std::getline(sizes >> std::ws, size, ',');) {
    size.erase(size.find_last_not_of(' ') + 1);
    settings.workload.size = parse_size(size, settings.transport.max_message_size);
    choose_depth(runs.emplace_back(settings));
  }
  return runs;
}

}  // namespace cqpoll::tool
