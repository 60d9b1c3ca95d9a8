// One process of the soak: a server, and a client of the others that checks every message.
#include <algorithm>
#include <csignal>
#include <cstring>
#include <random>
#include <thread>

#include "tests/soak/batches.h"

namespace cqpoll::soak {
namespace {

using std::chrono::milliseconds;

constexpr std::size_t kLargest = 1 << 19;
constexpr std::size_t kLongestNumber = 20;
constexpr std::size_t kSessions = 3;
constexpr std::string_view kBetweenKeys = ", and stale: ";
constexpr milliseconds kStep{5};
constexpr int kStepsToHang = 2000;  // counted by this process, so that being frozen is no hang

std::uint64_t mixed(std::uint64_t value) {
  value = (value ^ value >> 31) * 0x9e37'79b9'7f4a'7c15;
  return value ^ value >> 29;
}

// The same in every process, which also exposes it.
std::string& noise() {
  static std::string& bytes = *new std::string([] {
    std::string made(2 * kLargest, '\0');
    for (std::size_t i = 0; i < made.size(); ++i) made[i] = static_cast<char>(mixed(mixed(i + 1)));
    return made;
  }());
  return bytes;
}

// Such a session sends only small messages, and thousands at a time.
bool is_flood(std::uint64_t session) { return session % 5 == 1; }

enum class Mischief { abort, close, stall, none };

// What the server does after it has taken that many messages of a session.
Mischief mischief_of(std::uint64_t session, std::uint64_t taken) {
  return static_cast<Mischief>(std::min<std::uint64_t>(mixed(session ^ taken << 32) % 20'000, 3));
}

// Its number and then a part of the noise, so that one which is lost, repeated, moved or changed differs from it.
std::string message_of(std::uint64_t session, std::uint64_t number) {
  const std::uint64_t draw = mixed(mixed(session) + number);
  const std::size_t most = is_flood(session) ? 8 : draw % 50 == 0 ? kLargest : draw % 5 == 0 ? 20'000 : 200;
  return std::to_string(number) + noise().substr((draw >> 8) % kLargest, (draw >> 32) % most);
}

// Acknowledges each message by sending it back, and now and then stalls or ends the connection.
Handlers serve(Board& board, const Seat& seat, const Transport& transport, const Connection& client) {
  const auto target = std::make_shared<BatchTarget>(transport, noise());
  const std::uint64_t session = std::stoull(client.info().peer_data);
  return {.on_message = [&board, &seat, session, target, taken = std::uint64_t{0}](Connection& self,
                                                                                   Message message) mutable {
    if (self.stream_of_message() == kBatchStream) return target->on_message(self, message);
    check(message.to_string() == message_of(session, taken), "messages arrive once, in order and unchanged");
    board.taken_of(session).store(++taken);
    check(self.send(std::move(message)) != Errc::would_block, "a window of messages fits the send queue");
    if (seat.is_overloaded.load()) {
      std::this_thread::sleep_for(milliseconds(1));
      ++board.slow_messages;
    }
    switch (mischief_of(session, taken)) {
      case Mischief::abort: return self.abort();
      case Mischief::close: return self.close();
      case Mischief::stall: return std::this_thread::sleep_for(milliseconds(20));
      case Mischief::none: return;
    }
  }};
}

// One connection of a client. On its poller, but for the atomics.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Board& board, const Transport& transport, const Memory& registered_noise, std::uint64_t seed)
      : board_(board),
        random_(seed),
        landing_(kLargest / 8),
        memory_(transport.register_memory(landing_)),
        writer_(board, registered_noise) {
    board_.taken_of(id).store(0);
  }

  Handlers handlers() {
    const auto self = shared_from_this();
    return {.on_open = [self](Connection& server) { self->on_open(server); },
            .on_message = [self](Connection& server, const Message& reply) { self->on_reply(server, reply); },
            .on_close = [self](Connection& server, const Error& error) { self->on_close(server, error); }};
  }

 private:
  void on_open(const Connection& server) {
    backend_ = static_cast<std::size_t>(std::ranges::find(kBackends, server.info().backend) - kBackends.begin());
    const std::string keys = server.info().peer_data;
    key_ = keys.substr(0, keys.find(kBetweenKeys));
    stale_key_ = keys.substr(key_.size() + kBetweenKeys.size());
    if (id % 3 == 0) server.send_on(kBatchStream, Message());
    send_more(server);
  }

  void send_more(const Connection& server) {
    while (sent_ < goal_ && sent_ - acknowledged_ < window_ && !server.send(message_of(id, sent_))) ++sent_;
    if (sent_ == goal_) id % 8 == 0 ? server.abort() : server.close();
    if (!is_reading_ && random_() % 64 == 0) read(server);
  }

  void on_reply(const Connection& server, const Message& reply) {
    if (server.stream_of_message() == kBatchStream)
      return writer_.on_reply(server, reply, stale_key_, shared_from_this());
    check(reply.to_string() == message_of(id, acknowledged_++), "replies arrive once, in order and unchanged");
    ++board_.acknowledged.at(backend_);
    board_.bytes += reply.size();
    ++progress;
    send_more(server);
  }

  void read(const Connection& server) {
    const std::size_t offset = random_() % kLargest;
    const auto into = std::span(landing_).first(1 + random_() % landing_.size());
    is_reading_ =
        !server.read(key_, offset, memory_, into, [self = shared_from_this(), offset, into](const Error& error) {
          check(error || std::memcmp(into.data(), &noise()[offset], into.size()) == 0, "a read gives the peer's bytes");
          self->board_.reads += error ? 0 : 1;
          self->is_reading_ = false;
        });
  }

  void on_close(const Connection& server, const Error& error) {
    board_.rail_failures += server.stats().traffic.rail_failures;
    board_.message_failovers += server.stats().traffic.message_failovers;
    const std::uint64_t taken = board_.taken_of(id).load();
    check(taken >= acknowledged_ && taken <= sent_, "what was acknowledged had arrived, and only what was sent");
    check(error || taken == sent_, "a graceful close delivers every message");
    for (const Errc never : {Errc::protocol_error, Errc::message_too_large, Errc::access_denied})
      check(error.code() != never, "a connection fails only for a cause outside it:", error.what());
    const bool was_aborted = id % 8 == 0 || (taken != 0 && mischief_of(id, taken) == Mischief::abort);
    if (era_ % 2 == 1 && era_ == board_.era.load() && !was_aborted) {
      check(!error, "overload ends no connection:", error.what());
      ++board_.ends_under_overload_alone;
    }
    ++(error ? board_.failed_ends : board_.graceful_ends);
    check(!has_ended.exchange(true), "on_close comes once");
  }

  Board& board_;

 public:
  const std::uint64_t id = ++board_.sessions;
  std::atomic<std::uint64_t> progress{0};
  std::atomic<bool> has_ended{false};

 private:
  std::mt19937_64 random_;
  const std::uint64_t goal_ = random_() % (2U << random_() % 13);
  const std::uint64_t window_ = is_flood(id) ? 4096 : 1U << random_() % 8;
  const std::uint64_t era_ = board_.era.load();
  std::vector<std::byte> landing_;
  Memory memory_;
  BatchWriter writer_;
  std::string key_;
  std::string stale_key_;
  std::size_t backend_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t acknowledged_ = 0;
  bool is_reading_ = false;
};

struct Call {
  // On the main thread. Returns false once it has ended.
  bool tend(std::mt19937_64& random) {
    if (!session || session->has_ended.load()) return false;
    const std::uint64_t progress = session->progress.load();
    still_for = std::exchange(last_progress, progress) == progress ? still_for + 1 : 0;
    check(still_for < kStepsToHang, "a connection makes progress or ends:", connection.info().backend);
    // Seldom, as each call wakes the poller and so would mend a lost wake-up.
    if (is_paused || (still_for == 0 && random() % 200 == 0)) {
      is_paused = !is_paused;
      is_paused ? connection.pause() : connection.resume();
    }
    return true;
  }

  std::shared_ptr<Session> session;
  Connection connection;
  std::uint64_t last_progress = 0;
  int still_for = 0;
  bool is_paused = false;
};

bool can_meet(Backend one, Backend other) {
  return one == other || one == Backend::automatic || other == Backend::automatic;
}

volatile std::sig_atomic_t is_to_end = 0;

}  // namespace

void run_peer(Board& board, std::size_t seat, std::uint64_t life, std::uint64_t seed) {
  constexpr std::array kByLife{Backend::automatic, Backend::automatic, Backend::urma,     Backend::tcp,
                               Backend::verbs,     Backend::urma,      Backend::automatic};
  // One seat always has shm, because each such peer costs the others a few descriptors.
  const Backend backend = seat == kPeers - 1 ? Backend::shm : kByLife[life % kByLife.size()];
  std::signal(SIGTERM, [](int) { is_to_end = 1; });
  std::mt19937_64 random(mixed(seed) + life);
  set_pool_limit(32 << 20);
  // There are more pollers than CPUs, so none is pinned, and those that spin yield.
  Runtime runtime({{{.pollers = 1 + life % 4 / 3,
                     .poller = {.use_polling = life % 3 == 2},
                     .spin_for = std::chrono::microseconds(life % 3 == 0 ? 0 : 100),
                     .yield = true,
                     .pin = false}}});
  const TransportOptions options{.backend = backend,
                                 .device = life % 4 == 1 ? "" : "all",
                                 .max_message_size = kLargest + kLongestNumber,
                                 .send_queue_bytes = 256 * kLargest,
                                 .peer_timeout = milliseconds(1500),
                                 .shared_receives = life % 5 != 4,
                                 .reassembly_bytes = (1 + life % 3) * kLargest,
                                 .backends = {Backend::verbs, Backend::urma, Backend::shm, Backend::tcp}};
  std::optional<Transport> transport;
  for (int tries = 0; !transport; ++tries) try {
      transport.emplace(runtime, options);
    } catch (const Error& error) {
      check(error.code() == Errc::no_device && tries < 1000, "a transport opens once its port is up:", error.what());
      std::this_thread::sleep_for(kStep);
    }

  const Exposure exposure = transport->expose(std::as_writable_bytes(std::span(noise())), Access::read);
  const std::string stale_key =
      transport->expose(test::PagedText(std::string(kPageBytes, ' ')).bytes(), Access::read_write).key();
  const Memory registered_noise = transport->register_memory(std::as_bytes(std::span(noise())));
  const Listener listener = transport->listen(
      "127.0.0.1:0", [&](Connection& client) { return serve(board, board.seats[seat], *transport, client); },
      {.data = exposure.key() + std::string(kBetweenKeys) + stale_key});
  board.seats[seat].backend.store(options.backend);
  board.seats[seat].port.store(static_cast<std::uint16_t>(std::stoi(listener.address().substr(sizeof("127.0.0.1")))));

  std::array<Call, kSessions> calls;
  for (; is_to_end == 0; std::this_thread::sleep_for(kStep)) {
    ++board.seats[seat].pulse;
    if (random() % 100 == 0) transport->stats();
    for (Call& call : calls) {
      const Seat& other = board.seats[random() % kPeers];
      const std::uint16_t port = other.port.load();
      if (call.tend(random) || port == 0 || !can_meet(options.backend, other.backend.load())) continue;
      const auto session = std::make_shared<Session>(board, *transport, registered_noise, random());
      call = {session, transport->start_connect("127.0.0.1:" + std::to_string(port), session->handlers(),
                                                {.data = std::to_string(session->id)})};
    }
  }
  std::exit(0);  // with everything running
}

}  // namespace cqpoll::soak
