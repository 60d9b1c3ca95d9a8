#include "tools/cqpoll/perf/settings.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <sstream>

#include "cqpoll/flags.h"
#include "runtime/log.h"
#include "tools/cqpoll/command_line.h"
#include "transport/setup/option_ranges.h"

DEFINE_string(listen, "", "Run only the server, on HOST:PORT, until it is signalled");
DEFINE_string(connect, "", "Run only the client, against HOST:PORT");
DEFINE_string(pattern, "echo", "echo, stream (one way), or batches that write or read");
DEFINE_int64(pieces, 1024, "Scattered pieces in each batch");
DEFINE_string(size, "64",
              "Bytes in a message or a piece; K and M mean 1024 and 1024K. Several, with commas, are measured in turn");
DEFINE_double(rate, 0, "Messages a second in all, sent on schedule whatever the replies do; 0 sends on each reply");
DEFINE_int64(depth, 0,
             "Messages or batches in flight on each connection; 0 is 1, or for stream enough to fill the pipe");
DEFINE_int64(connections, 1, "Connections that carry traffic");
DEFINE_int64(idle_connections, 0, "Further connections that carry none");
DEFINE_double(seconds, 2, "How long to measure");
DEFINE_bool(verify, false, "Check every byte");
DEFINE_string(metrics, "", "Serve Prometheus metrics on HOST:PORT while it runs");

namespace cqpoll::tool {
namespace {

// All of it may wait in one send queue: the server's, when it echoes.
using detail::in_range;

constexpr std::size_t kMostBytesInFlight = std::size_t{1} << 32;

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(Errc::invalid_option, otherwise);
}

std::uint32_t message_size(const std::string& text, std::size_t most) {
  const auto size = static_cast<std::size_t>(parse_size("size", text));
  require(size <= kMostBytesInFlight / 2, "--size must be at most 2 GiB here");
  require(size <= most,
          "--size must be at most " + std::to_string(most) + "; raise --urma_max_message_size on both sides for more");
  return static_cast<std::uint32_t>(size);
}

void choose_depth(PerfSettings& settings) {
  Workload& workload = settings.workload;
  const bool streams = workload.pattern == Workload::Pattern::stream;
  const std::size_t fills_pipe = std::clamp<std::size_t>((2 << 20) / std::max(workload.size, 1U), 2, 2048);
  const std::size_t outlasts_a_stall = std::clamp<std::size_t>((64 << 20) / std::max(workload.size, 1U), 1, 65'536);
  settings.depth = in_range("--depth", FLAGS_depth, {0, 1'000'000});
  if (settings.depth == 0) settings.depth = settings.rate != 0 ? outlasts_a_stall : streams ? fills_pipe : 1;
  if (workload.is_of_batches()) {
    require(settings.batch_workload().is_possible(),
            "--depth times --pieces times --size must be from 1 byte to 64 GiB");
    return;
  }
  require(settings.depth * workload.size <= kMostBytesInFlight / 2, "--depth times --size must be at most 2 GiB");
  workload.burst =
      streams && settings.rate == 0 ? static_cast<std::uint32_t>(std::max<std::size_t>(settings.depth / 8, 1)) : 1;
}

constexpr std::string_view kUsage = R"(usage: cqpoll perf [OPTIONS]

Starts a server process and a client, and measures between them. Ctrl-C ends it early, with the results so far.
Without RDMA hardware: cqpoll mock -- cqpoll perf
)";

}  // namespace

std::vector<PerfSettings> parse_perf_settings(int argc, char** argv) {
  const Usage usage{kUsage,
                    {"pattern", "size", "pieces", "depth", "rate", "connections", "idle_connections", "seconds",
                     "verify", "json", "listen", "connect", "metrics"}};
  if (!parse_command_line(argc, argv, usage)) return {};
  require(FLAGS_listen.empty() || FLAGS_connect.empty(), "give --listen or --connect, not both");
  const auto* pattern = std::ranges::find(Workload::kPatternNames, FLAGS_pattern);
  require(pattern != Workload::kPatternNames.end(),
          "--pattern must be echo, stream, write or read, not " + detail::in_quotes(FLAGS_pattern));
  require(FLAGS_seconds > 0 && FLAGS_seconds <= 1e7, "--seconds must be above 0 and at most 10000000");

  require(FLAGS_rate == 0 || (FLAGS_rate >= static_cast<double>(FLAGS_connections) && FLAGS_rate <= 1e9),
          "--rate must be 0, or from 1 for each connection to 1000000000");

  PerfSettings settings{.listen = FLAGS_listen,
                        .connect = FLAGS_connect,
                        .metrics = FLAGS_metrics,
                        .connections = in_range("--connections", FLAGS_connections, {1, 1'000'000}),
                        .idle_connections = in_range("--idle_connections", FLAGS_idle_connections, {0, 1'000'000}),
                        .rate = FLAGS_rate,
                        .duration = std::chrono::duration<double>(FLAGS_seconds),
                        .json = FLAGS_json,
                        .runtime = options_from_flags(),
                        .transport = transport_options_from_flags()};
  settings.transport.send_queue_bytes = kMostBytesInFlight;
  settings.workload = {.pattern = static_cast<Workload::Pattern>(pattern - Workload::kPatternNames.begin()),
                       .verify = FLAGS_verify};
  const bool is_of_batches = settings.workload.is_of_batches();
  settings.pieces = static_cast<std::uint32_t>(in_range("--pieces", FLAGS_pieces, {1, 100'000'000}));
  require(is_of_batches || gflags::GetCommandLineFlagInfoOrDie("pieces").is_default,
          "--pieces needs --pattern=write or read");
  require(!is_of_batches || FLAGS_rate == 0, "--rate needs --pattern=echo or stream");
  require(settings.transport.max_message_size >= sizeof(Workload), "--urma_max_message_size must be at least 16 here");
  std::vector<PerfSettings> runs;
  std::istringstream sizes(FLAGS_size + ',');
  for (std::string size; std::getline(sizes >> std::ws, size, ',');) {
    settings.workload.size = message_size(size, is_of_batches ? SIZE_MAX : settings.transport.max_message_size);
    choose_depth(runs.emplace_back(settings));
  }
  return runs;
}

}  // namespace cqpoll::tool
