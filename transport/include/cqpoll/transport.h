#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/connection.h"
#include "cqpoll/runtime.h"

namespace cqpoll {

namespace detail {
class Acceptor;
class TransportCore;
}  // namespace detail

enum class Backend { automatic, verbs, urma, tcp };

// docs/flags.md gives the range of each.
struct TransportOptions {
  // `automatic` takes the first of verbs, URMA and TCP that both ends have. Any other is a requirement.
  Backend backend = Backend::automatic;
  // "NAME[:PORT[:GID_INDEX]]", several with commas, or "all". Empty: the first with an active port.
  std::string device;
  std::optional<unsigned> port;
  std::optional<unsigned> gid_index;  // on URMA, of the EID

  std::size_t sq_size = 128;       // work requests in flight on one connection
  std::size_t rq_size = 128;       // buffers that one peer may fill before it hears back
  std::size_t buffer_size = 8192;  // of a receive buffer; longer messages take several
  std::size_t max_sge = 0;         // pieces in one work request; 0: as many as are of use

  // Received bytes stay in their receive buffer if there are at least this many there. Fewer are copied out.
  bool recv_zerocopy = true;
  std::size_t zerocopy_min_size = 512;

  std::size_t max_message_size = std::size_t{1} << 30;
  std::size_t send_queue_bytes = std::size_t{16} << 20;  // for each connection

  // How long a handshake or a close may wait for the peer, and how long an open connection's peer may be silent.
  std::chrono::milliseconds peer_timeout{10'000};

  // One receive queue for each poller, where the device has them; otherwise one for each connection.
  bool shared_receives = true;
  // For the unfinished messages of all connections on one poller. The connection that would exceed it fails.
  std::size_t reassembly_bytes = std::size_t{8} << 30;
  // Handlers that keep a poller for this long are counted and logged.
  std::chrono::milliseconds stall_after{100};
};

// A connected stream socket, whose ownership passes with this, and what has been read from it so far.
struct OpenSocket {
  int fd = -1;
  std::string bytes_read;
};

inline constexpr std::size_t kMaxHelloData = 4096;

struct ConnectOptions {
  // For the peer's ListenOptions::screen and ConnectionInfo. At most kMaxHelloData.
  std::string data;
  // In place of TransportOptions::peer_timeout, for the handshake.
  std::optional<std::chrono::milliseconds> timeout;
  // Makes connect() throw Errc::cancelled. After start_connect(), use Connection::abort().
  std::stop_token cancel;
};

// The hooks run on the runtime's background poller.
struct ListenOptions {
  // For each peer's ConnectionInfo. At most kMaxHelloData.
  std::string data;
  // Returns the reason to refuse a peer, or nothing. It is asked before any device resource is spent.
  std::function<std::optional<std::string>(const std::string& address, std::string_view data)> screen;
  // Takes a caller that is not a cqpoll client, or says nothing in time. Without this hook, it is refused.
  std::function<void(OpenSocket)> on_foreign;
  // Callers that have yet to finish their hello. At the limit, the slowest makes way for the next.
  std::size_t max_half_open = 1024;
};

// Accepts connections, and owns them until they end. Destroying it closes gracefully those of which nobody kept a copy,
// and waits for running handlers as PollerHandle::synchronize() does.
class Listener {
 public:
  Listener() noexcept = default;
  Listener(Listener&& other) noexcept = default;
  Listener& operator=(Listener&& other) noexcept;
  ~Listener();

  // Takes a socket that the host accepted, as if it had come to this listener. Any thread.
  void adopt(OpenSocket socket) const;

  // What the destructor does. Safe on any thread, and more than once.
  void close() const noexcept;
  bool is_open() const noexcept;

  // "HOST:PORT", with the port that the system chose if 0 was asked for.
  std::string address() const;

 private:
  friend class Transport;
  friend std::shared_ptr<detail::Resource> resource_of(const Listener& handle);
  std::shared_ptr<detail::Acceptor> acceptor_;
};

struct TransportStats {
  std::vector<PollerStats> pollers;
  std::vector<ConnectionStats> connections;  // that are open
  PoolUsage pool;                            // the whole process's

  // These count the connections that have ended too.
  Traffic traffic;
  std::map<std::string, std::uint64_t> fallbacks;  // to TCP, by reason; beyond 32 reasons, under "other"
  std::map<std::string, std::uint64_t> failures;   // by the message of their code
};

// Devices, with queues on each of a set of pollers, over which it spreads its connections.
// Copies share it; listeners and connections keep it alive. It is of no more use once its pollers have stopped.
// Every call is safe on any thread. An address is "HOST:PORT" or "[IPV6]:PORT", and looking up a name blocks.
class Transport {
 public:
  // On the runtime's first group, or on any pollers. Both throw Error.
  explicit Transport(const Runtime& runtime, const TransportOptions& options = {});
  Transport(const Runtime& runtime, const std::vector<PollerHandle>& pollers, const TransportOptions& options = {});

  // There is no move, so no Transport is ever empty.
  Transport(const Transport&) = default;
  Transport& operator=(const Transport&) = default;

  // `on_accept` gives each new connection its handlers, on that connection's poller. With several pollers it, or
  // `on_message`, is called on several threads at once. Both throw Error.
  [[nodiscard]] Listener listen(std::string_view address, std::function<Handlers(Connection&)> on_accept,
                                ListenOptions options = {}) const;
  [[nodiscard]] Listener listen(std::string_view address, MessageHandler on_message, ListenOptions options = {}) const;
  // One with no port of its own, for Listener::adopt().
  [[nodiscard]] Listener listen(std::function<Handlers(Connection&)> on_accept, ListenOptions options = {}) const;

  // Waits until the connection is open, or throws Error, in which case no handler is called.
  // Not for callbacks, nor for the thread that drives the poller.
  [[nodiscard]] Connection connect(std::string_view address, Handlers handlers,
                                   const ConnectOptions& options = {}) const;
  [[nodiscard]] Connection connect(OpenSocket socket, Handlers handlers, const ConnectOptions& options = {}) const;
  // Returns at once; on_open or on_close follows. Messages sent meanwhile wait. Throws Error only for a bad address or
  // a stopped poller.
  [[nodiscard]] Connection start_connect(std::string_view address, Handlers handlers,
                                         const ConnectOptions& options = {}) const;
  [[nodiscard]] Connection start_connect(OpenSocket socket, Handlers handlers,
                                         const ConnectOptions& options = {}) const;

  // Both are slow on a NIC, and throw Error. `on_release` is called once no device uses the memory any more.
  [[nodiscard]] Memory register_memory(std::span<std::byte> bytes, std::function<void()> on_release = {}) const;
  [[nodiscard]] Exposure expose(std::span<std::byte> bytes, Access access) const;

  // Runs `action` on the runtime's background poller, no sooner than `delay` from now. If that stops first, or the
  // transport ends, `action` is only destroyed.
  void call_after(std::chrono::nanoseconds delay, std::function<void()> action) const;

  // Its first choice when it was opened. Connection::info() tells what each connection got.
  std::string_view backend() const noexcept;
  std::string_view device() const noexcept;
  // A line for each device, port and GID that it chose or passed over, with the reason.
  std::string explain() const;
  // Waits for no poller, so it also works while one is stuck. Empty in a forked child.
  TransportStats stats() const;

 private:
  Listener start(std::optional<std::string_view> address, std::function<Handlers(Connection&)> on_accept,
                 ListenOptions options) const;

  std::shared_ptr<detail::TransportCore> core_;
};

// The CPUs of the NUMA node of the device that these options choose, for PollerGroupOptions::preferred_cpus. Empty if
// that cannot be told.
std::vector<int> cpus_near_device(const TransportOptions& options);

}  // namespace cqpoll
