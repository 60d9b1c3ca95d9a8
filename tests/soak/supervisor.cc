// soak MINUTES SEED: runs the peers under chaos, and kills, ends, freezes, overloads and cuts them off. See
// docs/development.md.
#include <sys/mman.h>

#include <algorithm>
#include <cinttypes>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "cqpoll/mock.h"
#include "cqpoll/worker.h"
#include "tests/soak/board.h"

namespace cqpoll::soak {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using std::chrono::minutes;
using std::chrono::seconds;

constexpr std::size_t kElders = 3;  // never ended, so that their growth shows
constexpr seconds kHang{30};
constexpr seconds kAftermath{5};  // by when the last freeze and outage are over
constexpr seconds kCalm{15};      // in each minute; longer than a connection may stand still
constexpr std::array kDevices{"mock0", "mock1", "mockub0", "mockub1"};
constexpr const char* kMachine =
    "[device mock0]\n[device mock1]\n[device mockub0]\napi = urma\n[device mockub1]\napi = urma";

struct Footprint {
  double private_mib = 0;
  double descriptors = 0;
};

Footprint footprint_of(pid_t pid) {
  const std::string folder = "/proc/" + std::to_string(pid);
  Footprint found;
  std::ifstream status(folder + "/status");
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  status >> found.private_mib;
  std::error_code gone;
  return {found.private_mib / 1024,
          static_cast<double>(std::distance(std::filesystem::directory_iterator(folder + "/fd", gone), {}))};
}

class Supervisor {
 public:
  Supervisor(minutes length, std::uint64_t seed)
      : length_(length),
        seed_(seed),
        random_(seed),
        fabric_({.machine = kMachine, .strict = false, .chaos_seed = seed}) {
    for (std::size_t seat = 0; seat < kPeers; ++seat) start(seat);
  }

  void run() {
    for (minutes minute{0}; minute < length_; ++minute) {
      make_trouble(minutes(1) - kCalm);
      keep_calm();
    }
    for (std::size_t seat = 0; seat < kPeers; ++seat) end_in_order(seat);
    report();
  }

 private:
  struct Peer {
    std::optional<Worker> worker;
    std::optional<Clock::time_point> frozen_until;
    Clock::time_point overloaded_until;
    std::uint64_t pulse = 0;
    Clock::time_point last_beat;
    std::vector<Footprint> footprints;
  };

  void pass_a_moment() {
    std::this_thread::sleep_for(milliseconds(250));
    if (random_() % 12 == 0) overload(random_() % kPeers);
    for (std::size_t seat = 0; seat < kPeers; ++seat) watch(seat);
  }

  void make_trouble(seconds duration) {
    // A launch holds 256 faults.
    const auto between_outages = std::max<Clock::duration>(seconds(5), seconds(length_) / 240);
    auto next_outage = Clock::now() + between_outages / 2;
    for (const auto end = Clock::now() + duration; Clock::now() < end; pass_a_moment()) {
      if (random_() % 4 == 0) disturb(random_() % kPeers);
      if (Clock::now() < next_outage) continue;
      cut_a_link();
      next_outage += between_outages;
    }
  }

  // Overload goes on in the calm, but other trouble would end a connection that hangs. The elders can always meet on
  // verbs and on URMA.
  void keep_calm() {
    const auto end = Clock::now() + kCalm;
    while (Clock::now() < end - kCalm + kAftermath) pass_a_moment();
    ++board_.era;
    overload(random_() % kElders);
    const std::array before{board_.acknowledged[0].load(), board_.acknowledged[1].load()};
    while (Clock::now() < end) pass_a_moment();
    ++board_.era;
    for (std::size_t index = 0; index < before.size(); ++index)
      check(board_.acknowledged[index].load() > before[index], "traffic comes back to", kBackends[index]);
  }

  void start(std::size_t seat) {
    const std::uint64_t life = lives_++;
    peers_[seat] = {Worker::start([&]() -> int { run_peer(board_, seat, life, seed_); }),
                    {},
                    {},
                    board_.seats[seat].pulse.load(),
                    Clock::now()};
    // It has to be ready for SIGTERM.
    for (const std::uint64_t before = peers_[seat].pulse; board_.seats[seat].pulse.load() == before;) {
      watch(seat);
      std::this_thread::sleep_for(milliseconds(10));
    }
  }

  void watch(std::size_t seat) {
    Peer& peer = peers_[seat];
    if (const auto end = peer.worker->wait_for({})) check(false, "no process ends by itself:", end->description);
    if (peer.frozen_until && Clock::now() > *peer.frozen_until) {
      ::kill(peer.worker->pid(), SIGCONT);
      peer.frozen_until.reset();
    }
    board_.seats[seat].is_overloaded.store(Clock::now() < peer.overloaded_until);
    if (const std::uint64_t pulse = board_.seats[seat].pulse.load(); pulse != peer.pulse) {
      peer.last_beat = Clock::now();
      peer.pulse = pulse;
    }
    check(Clock::now() - peer.last_beat < kHang, "no call hangs, in process", std::to_string(peer.worker->pid()));
    if (seat < kElders && peer.pulse != 0) peer.footprints.push_back(footprint_of(peer.worker->pid()));
  }

  // For one to three peer timeouts.
  void overload(std::size_t seat) {
    peers_[seat].overloaded_until = Clock::now() + milliseconds(1500 + random_() % 3000);
    ++overloads_;
  }

  void disturb(std::size_t seat) {
    Peer& peer = peers_[seat];
    const std::uint64_t choice = random_() % 3;
    if (choice == 0 && !peer.frozen_until) {
      ::kill(peer.worker->pid(), SIGSTOP);
      peer.frozen_until = Clock::now() + milliseconds(random_() % 2500);  // below and above the peer timeout
      ++freezes_;
    }
    if (choice == 0 || seat < kElders) return;
    if (choice == 1) {
      board_.seats[seat].port.store(0);
      ::kill(peer.worker->pid(), SIGKILL);
      peer.worker->wait();
      ++kills_;
    } else {
      end_in_order(seat);
      ++exits_;
    }
    start(seat);
  }

  void end_in_order(std::size_t seat) {
    board_.seats[seat].port.store(0);
    peers_[seat].worker->terminate();
    const std::optional<WorkerEnd> end = peers_[seat].worker->wait_for(kHang);
    check(end && end->exit_code == 0, "exit() under load ends cleanly:", end ? end->description : "it hangs");
  }

  void cut_a_link() {
    const std::string kind = outages_++ % 2 == 0 ? "flap:" : "blackhole:";
    fabric_.inject(kind + kDevices.at(random_() % kDevices.size()) + ",for=" + std::to_string(1 + random_() % 2000) +
                   "ms");
  }

  // The first half is left for the pool and the caches to fill.
  void judge_growth(const std::vector<Footprint>& all) const {
    const auto median = [&](std::size_t quarter, double Footprint::*figure) {
      std::vector<Footprint> part(all.begin() + std::ssize(all) / 4 * static_cast<long>(quarter),
                                  all.begin() + std::ssize(all) / 4 * static_cast<long>(quarter + 1));
      std::ranges::sort(part, {}, figure);
      return part.at(part.size() / 2).*figure;
    };
    std::printf("a process that lived throughout, by quarter:");
    for (std::size_t quarter = 0; quarter < 4; ++quarter)
      std::printf("  %.1f MiB, %.0f fds", median(quarter, &Footprint::private_mib),
                  median(quarter, &Footprint::descriptors));
    std::printf("\n");
    std::fflush(stdout);
    check(median(3, &Footprint::descriptors) <= median(1, &Footprint::descriptors) + 8, "descriptors stay flat");
    // The pool takes minutes to reach its limit.
    const double allowed = length_ < minutes(10) ? 32 : 4;
    check(median(3, &Footprint::private_mib) <= median(1, &Footprint::private_mib) + allowed, "memory stays flat");
  }

  void report() const {
    std::printf("%ld min with seed %" PRIu64 ": %zu kills, %zu exits, %zu freezes, %zu outages\n", length_.count(),
                seed_, kills_, exits_, freezes_, outages_);
    std::printf("%" PRIu64 " connections ended gracefully and %" PRIu64 " with an error; %" PRIu64
                " one-sided reads; %" PRIu64 " MiB acknowledged\n",
                board_.graceful_ends.load(), board_.failed_ends.load(), board_.reads.load(), board_.bytes.load() >> 20);
    std::printf("%zu overloads, with %" PRIu64 " slow messages; %" PRIu64
                " connections ended, all gracefully, while overload was the only trouble\n",
                overloads_, board_.slow_messages.load(), board_.ends_under_overload_alone.load());
    std::printf("%" PRIu64 " batches written, and %" PRIu64 " refused for a stale key; %" PRIu64
                " rail failures, and %" PRIu64 " failovers of messages\n",
                board_.batches.load(), board_.stale_keys.load(), board_.rail_failures.load(),
                board_.message_failovers.load());
    check(board_.batches.load() != 0 && board_.stale_keys.load() != 0, "batches are tested");
    check(board_.rail_failures.load() != 0 && board_.message_failovers.load() != 0, "the loss of a rail is tested");
    check(board_.slow_messages.load() != 0 && board_.ends_under_overload_alone.load() != 0, "overload is tested");
    for (std::size_t index = 0; index < kBackends.size(); ++index) {
      std::printf("%" PRIu64 " messages acknowledged on %s\n", board_.acknowledged[index].load(), kBackends[index]);
      check(board_.acknowledged[index].load() != 0, "traffic flows on", kBackends[index]);
    }
    for (std::size_t seat = 0; seat < kElders; ++seat) judge_growth(peers_[seat].footprints);
    std::printf("No message was lost, repeated, moved or changed, and nothing hung.\n");
  }

  const minutes length_;
  const std::uint64_t seed_;
  std::mt19937_64 random_;
  mock::TestFabric fabric_;
  Board& board_ =
      *new (::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Board;
  std::array<Peer, kPeers> peers_;
  std::uint64_t lives_ = 0;
  std::size_t kills_ = 0;
  std::size_t exits_ = 0;
  std::size_t freezes_ = 0;
  std::size_t outages_ = 0;
  std::size_t overloads_ = 0;
};

}  // namespace
}  // namespace cqpoll::soak

int main(int argc, char** argv) try {
  const long length = argc == 3 ? std::atol(argv[1]) : 0;
  if (length < 1) throw std::invalid_argument("usage: tools/soak.sh [MINUTES [SEED]]");
  cqpoll::soak::Supervisor(std::chrono::minutes(length), std::strtoull(argv[2], nullptr, 10)).run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "soak: %s\n", error.what());
  return 2;
}
