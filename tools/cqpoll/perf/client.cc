#include "tools/cqpoll/perf/client.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <deque>
#include <thread>

#include "runtime/log.h"
#include "tools/cqpoll/perf/batch_flow.h"
#include "tools/cqpoll/perf/metrics.h"
#include "tools/cqpoll/perf/pacer.h"

namespace cqpoll::tool {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

std::atomic<bool> was_signalled{false};

// Keeps one connection's window of bursts full, or sends when a pacer says. On its poller, but for confirmed().
class Flow {
 public:
  Flow(const PerfSettings& settings, const Transport& /*transport*/, Scoreboard& board)
      : workload_(settings.workload),
        is_paced_(settings.rate != 0),
        board_(board),
        payloads_(workload_),
        sent_at_(settings.depth / workload_.burst) {}

  void on_open(const Connection& server) {
    latencies_ = &board_.latencies_of_this_thread();
    send(server, message_of(workload_));
  }

  void start(const Connection& server) {
    for (Clock::time_point& sent_at : sent_at_) {
      sent_at = Clock::now();
      send_burst(server);
    }
  }

  // A message is timed from when it was due, so that a stall counts against all that it held up.
  bool send_due(const Connection& server, Clock::time_point due) {
    if (sent_ != 0 && time_is_up.load()) {
      finish_if_confirmed();
      return false;
    }
    if (sent_ - confirmed_.load() == sent_at_.size()) return false;
    sent_at_[sent_ % sent_at_.size()] = due;
    send_burst(server);
    return true;
  }

  void on_reply(const Connection& server, const Message& reply) {
    const Clock::time_point now = Clock::now();
    const std::uint64_t confirmed = confirmed_.load();
    if (const std::uint32_t wrong = count_wrong(reply, confirmed))
      board_.note_error("a message arrived changed", wrong);
    const Clock::time_point sent_at = std::exchange(sent_at_[oldest_], now);
    oldest_ = oldest_ + 1 < sent_at_.size() ? oldest_ + 1 : 0;
    const bool goes_on = !time_is_up.load();
    if (goes_on && !is_paced_) send_burst(server);
    latencies_->add(now - sent_at);
    confirmed_.store(confirmed + workload_.burst, std::memory_order_relaxed);  // relaxed: a figure for display
    if (!goes_on) finish_if_confirmed();
  }

  std::uint64_t confirmed() const { return confirmed_.load(); }
  static bool is_ready() { return true; }

 private:
  void finish_if_confirmed() {
    if (confirmed_.load() == sent_ && !std::exchange(has_finished_, true)) board_.note_finished();
  }

  std::uint32_t count_wrong(const Message& reply, std::uint64_t number) {
    if (workload_.pattern == Workload::Pattern::stream) return value_of<std::uint32_t>(reply).value_or(1);
    return payloads_.is_right(reply, number) ? 0 : 1;
  }

  void send_burst(const Connection& server) {
    for (std::uint32_t left = workload_.burst; left > 0; --left) send(server, payloads_.make(sent_++));
  }

  // A connection that is closing reports its own cause.
  void send(const Connection& server, Message&& message) {
    const std::error_code refusal = server.send(std::move(message));
    if (refusal && server.is_open()) board_.note_error("cannot send: " + refusal.message(), 1);
  }

  const Workload workload_;
  const bool is_paced_;
  Scoreboard& board_;
  Payloads payloads_;
  std::vector<Clock::time_point> sent_at_;  // of each burst in flight
  std::size_t oldest_ = 0;
  std::uint64_t sent_ = 0;
  bool has_finished_ = false;
  std::atomic<std::uint64_t> confirmed_{0};
  Latencies* latencies_ = nullptr;
};

template <class SomeFlow>
std::uint64_t count_confirmed(const std::deque<SomeFlow>& flows) {
  std::uint64_t count = 0;
  for (const SomeFlow& flow : flows) count += flow.confirmed();
  return count;
}

// The first signal ends the measurement early; one that comes over a second later ends the process. Any in between is
// taken for a copy, as when a process group is signalled and a launcher in it passes that on.
void finish_on_signals() {
  static constinit std::atomic<Clock::time_point> first{Clock::time_point()};
  struct sigaction action {};
  action.sa_handler = [](int signal) {
    Clock::time_point never;
    first.compare_exchange_strong(never, Clock::now());
    was_signalled.store(true);
    time_is_up.store(true);
    if (Clock::now() - first.load() < std::chrono::seconds(1)) return;
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  };
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
}

// One batch may take longer than the peer timeout, so its bytes count as progress.
template <class SomeFlow>
void watch(const PerfSettings& settings, const std::deque<SomeFlow>& flows, std::span<const Connection> connections,
           Scoreboard& board, Clock::time_point start) {
  const auto end = start + std::chrono::duration_cast<Clock::duration>(settings.duration);
  std::uint64_t progress = 0;
  for (auto now = start, last_progress = start;;) {
    const auto next_look = now + milliseconds(250);
    if (board.wait_for_end(flows.size(), now < end ? std::min(next_look, end) : next_look)) return;
    now = Clock::now();
    if (now >= end) time_is_up.store(true);
    const std::uint64_t confirmed = count_confirmed(flows);
    const std::uint64_t before = std::exchange(progress, confirmed);
    for (const Connection& connection : connections.first(settings.workload.is_of_batches() ? flows.size() : 0)) {
      const Traffic traffic = connection.stats().traffic;
      progress += traffic.bytes_read + traffic.bytes_written;
    }
    if (progress != before) last_progress = now;
    if (now - last_progress > settings.transport.peer_timeout) {
      return board.note_error("the server has confirmed nothing for --urma_peer_timeout_ms; is it stopped?", 1);
    }
    show_progress(std::to_string((now - start) / std::chrono::seconds(1)) + " s, " + std::to_string(confirmed) +
                  " messages");
  }
}

PerfResult result_with_paths_of(const std::vector<Connection>& connections) {
  PerfResult result;
  std::vector<std::string> backends;
  std::vector<std::string> devices;
  for (const Connection& connection : connections) {
    const ConnectionInfo info = connection.info();
    if (info.backend.empty()) continue;
    if (std::ranges::count(backends, info.backend) == 0) backends.push_back(info.backend);
    const ConnectionStats stats = connection.stats();
    std::vector used{info.device};
    for (const RailStats& rail : stats.rails) {
      if (rail.bytes != 0) used.push_back(rail.device.substr(0, rail.device.rfind(':')));
    }
    for (const std::string& device : used) {
      if (std::ranges::count(devices, device) == 0) devices.push_back(device);
    }
    result.rails = std::max(result.rails, used.size() - 1);
    result.rail_failures += stats.traffic.rail_failures;
    result.emulated += stats.traffic.emulated_operations;
    if (!info.fallback_reason.empty() && result.fallbacks++ == 0) result.first_fallback_reason = info.fallback_reason;
  }
  result.backend = detail::joined(backends, ",");
  result.device = detail::joined(devices, ",");
  return result;
}

template <class SomeFlow>
PerfResult measure_with(const PerfSettings& settings) {
  Scoreboard board;
  std::deque<SomeFlow> flows;
  Runtime runtime(settings.runtime);
  const Transport transport(runtime, settings.transport);
  const auto metrics = serve_metrics(settings.metrics, transport);

  const auto on_close = [&board](Connection&, const Error& error) {
    if (error.code() != Errc::stopped) board.note_error(error ? error.what() : "the server closed the connection", 1);
  };
  std::vector<Connection> connections;
  for (std::size_t i = 0; i < settings.connections; ++i) {
    SomeFlow& flow = flows.emplace_back(settings, transport, board);
    connections.push_back(transport.connect(
        settings.connect,
        {.on_open = [&flow](Connection& server) { flow.on_open(server); },
         .on_message = [&flow](Connection& server, const Message& reply) { flow.on_reply(server, reply); },
         .on_close = on_close}));
  }
  // Many handshakes at once, as each waits for a CPU several times where the pollers spin on all there are.
  for (std::size_t started = 0; started < settings.idle_connections;) {
    show_progress("connecting: " + std::to_string(started) + " of " + std::to_string(settings.idle_connections));
    for (const std::size_t goal = std::min(started + 250, settings.idle_connections); started + 1 < goal; ++started) {
      connections.push_back(transport.start_connect(settings.connect, {.on_close = on_close}));
    }
    connections.push_back(transport.connect(settings.connect, {.on_close = on_close}));
    ++started;
  }
  for (const Connection& connection : connections) {
    while (connection.is_open() && connection.info().backend.empty()) std::this_thread::sleep_for(milliseconds(1));
  }
  for (std::size_t i = 0; i < flows.size(); ++i) {
    while (connections[i].is_open() && !flows[i].is_ready()) std::this_thread::sleep_for(milliseconds(1));
  }

  finish_on_signals();
  const Clock::time_point start = Clock::now();
  time_is_up.store(false);
  if (was_signalled.load()) time_is_up.store(true);
  std::vector<Registration> pacers;
  for (std::size_t i = 0; i < flows.size(); ++i) {
    if (settings.rate == 0) {
      connections[i].poller().post([&flow = flows[i], &server = connections[i]] { flow.start(server); });
      continue;
    }
    if constexpr (std::same_as<SomeFlow, Flow>) {
      const Pacer::Interval gap = std::chrono::duration<double>(1 / settings.rate);
      const auto send = [&flow = flows[i], &server = connections[i]](Clock::time_point due) {
        return flow.send_due(server, due);
      };
      pacers.push_back(connections[i].poller().add(std::make_shared<Pacer>(
          start + std::chrono::duration_cast<Clock::duration>(gap * i), gap * flows.size(), send)));
    }
  }
  watch(settings, flows, connections, board, start);

  PerfResult result = result_with_paths_of(connections);
  result.seconds = std::chrono::duration<double>(Clock::now() - start).count();
  result.was_interrupted = was_signalled.load();
  runtime.stop();
  show_progress("");
  result.messages = count_confirmed(flows);
  board.copy_to(result);
  return result;
}

}  // namespace

PerfResult measure(const PerfSettings& settings) {
  return settings.workload.is_of_batches() ? measure_with<BatchFlow>(settings) : measure_with<Flow>(settings);
}

}  // namespace cqpoll::tool
