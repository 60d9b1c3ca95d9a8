// The rate of 64-byte messages that the poller itself sends, or an application thread. Both ends of the connection are
// on one poller, so that the thread has a CPU of its own on a machine with two. It takes the --urma_* flags.
//
//   sending_threads poller|thread SECONDS     prints one JSON object
#include <gflags/gflags.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <thread>

#include "cqpoll/flags.h"
#include "runtime/cpus.h"
#include "runtime/processor.h"

namespace {

using namespace cqpoll;
using Clock = std::chrono::steady_clock;

// As in the stream of `cqpoll perf`.
constexpr std::uint64_t kInFlight = 2048;
constexpr std::uint64_t kBurst = 256;

void send_messages(const Connection& connection, std::uint64_t count) {
  const std::array<std::byte, 64> bytes{};
  while (count-- > 0) connection.send(Message(bytes));
}

double messages_per_s(bool from_thread, std::chrono::duration<double> length) {
  const std::vector<int> cpus = detail::allowed_cpus();
  if (cpus.size() < 2) throw std::runtime_error("it needs two CPUs");
  alignas(detail::kFalseSharingBytes) std::atomic<std::uint64_t> confirmed{0};
  Connection client;
  Runtime runtime({{{.poller = {.use_polling = true}, .cpus = {cpus[0]}}}});
  const Transport transport(runtime, transport_options_from_flags());
  const Listener listener = transport.listen(
      "127.0.0.1:0", [&, from_thread, received = std::uint64_t{0}](Connection&, const Message& /*message*/) mutable {
        if (++received % kBurst != 0) return;
        confirmed.store(received, std::memory_order_release);  // release: a plain store, as only the count matters
        if (!from_thread) send_messages(client, kBurst);
      });
  client = transport.connect(listener.address(), {});
  detail::pin_this_thread({cpus[1]});

  std::uint64_t sent = kInFlight;
  client.poller().post([&] { send_messages(client, kInFlight); });
  const auto rate_over = [&](std::chrono::duration<double> time) {
    const std::uint64_t before = confirmed.load();
    const Clock::time_point start = Clock::now();
    if (!from_thread) std::this_thread::sleep_for(time);
    while (Clock::now() < start + time) {
      if (sent + kBurst > confirmed.load() + kInFlight) continue;
      send_messages(client, kBurst);
      sent += kBurst;
    }
    return static_cast<double>(confirmed.load() - before) / std::chrono::duration<double>(Clock::now() - start).count();
  };
  rate_over(std::chrono::milliseconds(100));  // to warm up
  const double rate = rate_over(length);
  const bool has_failed = !client.is_open();
  runtime.stop();
  if (has_failed) throw std::runtime_error("the connection has failed");
  return rate;
}

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const std::string_view sender = argc == 3 ? argv[1] : "";
  const double seconds = argc == 3 ? std::atof(argv[2]) : 0;
  if ((sender != "poller" && sender != "thread") || !(seconds > 0 && seconds < 1e6)) {
    throw std::runtime_error("usage: sending_threads poller|thread SECONDS");
  }
  std::printf("{\"messages_per_s\":%.0f}\n",
              messages_per_s(sender == "thread", std::chrono::duration<double>(seconds)));
} catch (const std::exception& error) {
  std::fprintf(stderr, "sending_threads: %s\n", error.what());
  return 1;
}
