#pragma once

#include <chrono>
#include <concepts>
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
#include "cqpoll/timer.h"

namespace cqpoll {

namespace detail {
class ListenerCore;
struct MemoryRange;
class TransportCore;
}  // namespace detail

enum class Backend { automatic, verbs, urma, tcp, shm };

// What the fabric's administrator has settled for RDMA traffic. Each side applies its own values to what it sends.
struct FabricSettings {
  unsigned traffic_class = 0;  // the whole byte: four times the DSCP, plus the ECN bits
  // On URMA, it selects a priority that has this service level. If empty, 0 on verbs, and any on URMA.
  std::optional<unsigned> service_level;
  // A partition's key, whose membership bit is ignored. If empty, the first entry of the port's table.
  std::optional<unsigned> pkey;
  std::optional<unsigned> mtu;  // for a switch that passes less than the ports do
  // How long the device waits for an acknowledgement before it sends again. If empty, its tries fill the peer timeout.
  std::optional<std::chrono::microseconds> ack_timeout;
  bool relaxed_ordering = true;  // of PCIe writes to the buffer pool
};

// docs/urma.md says what `automatic` chooses.
struct UrmaSettings {
  enum class Path { automatic, rtp, ctp };
  enum class Mode { automatic, rc, rm };

  Path path = Path::automatic;
  Mode mode = Mode::automatic;
  std::optional<unsigned> priority;  // if empty, the first that allows the path
};

// docs/shared-memory.md explains these.
struct ShmSettings {
  // A directory that both sides have, for peers in different network namespaces. It holds a socket while a connection
  // opens.
  std::string directory;
  // The users with whom memory may be shared, apart from this process's own.
  std::vector<unsigned> users;
  // The memory for Connection::extend(), for each connection and direction; the smaller of the two sides' values
  // counts. Set it only if you trust the peers, because a peer can then change a message while you read it.
  std::size_t in_place_bytes = 0;
};

// docs/flags.md gives the range of each option.
struct TransportOptions {
  // `automatic` takes the first of `backends` that both ends have. Any other value is a requirement.
  Backend backend = Backend::automatic;
  // "NAME[:PORT[:GID_INDEX]]", a list of those with commas, or "all". Each peer's connections are spread over these
  // devices, and have a rail on each. If empty, a connection takes the device that is nearest to its peer.
  std::string device;
  std::optional<unsigned> port;
  std::optional<unsigned> gid_index;  // on URMA, the index of the EID

  std::size_t sq_size = 128;       // work requests in flight on one connection
  std::size_t rq_size = 128;       // receive buffers that one peer may fill before it gets more credit
  std::size_t buffer_size = 8192;  // bytes in a receive buffer; a longer message takes several buffers
  std::size_t max_sge = 0;         // SGEs in one work request; 0 means as many as are of use

  // A run of at least `zerocopy_min_size` received bytes stays in its receive buffer. A shorter run is copied out.
  bool recv_zerocopy = true;
  std::size_t zerocopy_min_size = 512;

  std::size_t max_message_size = std::size_t{1} << 30;
  std::size_t send_queue_bytes = std::size_t{16} << 20;  // for each connection; counts Message::footprint()

  // How long a handshake or a close may wait for the peer, and how long an open connection's peer may be silent.
  std::chrono::milliseconds peer_timeout{10'000};

  // Use one shared receive queue for each poller, if the device has them. Otherwise each connection has its own queue.
  bool shared_receives = true;
  // Limits the unfinished messages above 256 KiB of all the connections on one poller. A message that would exceed it
  // waits, and a peer that stalls inside its message for peer_timeout meanwhile loses its connection.
  std::size_t reassembly_bytes = std::size_t{8} << 30;
  // Handlers that keep a poller for this long are counted and logged.
  std::chrono::milliseconds stall_after{100};
  // How long a stop or exit() goes on sending the messages that the connections had taken.
  std::chrono::milliseconds linger{2000};

  // The back ends that `automatic` may take, the preferred first. If empty, verbs, URMA and TCP.
  std::vector<Backend> backends{};
  FabricSettings fabric{};
  UrmaSettings urma{};
  ShmSettings shm{};

  // docs/bulk.md explains the rest.
  std::size_t max_rails = 8;  // for each connection; with 1, a connection ends with its device
  // How long a rail may be silent while another answers. At most a quarter of peer_timeout counts.
  std::chrono::milliseconds rail_timeout{500};
  // Whether the peer's poller may carry out this side's reads and writes where no device can.
  bool allow_emulation = true;
  // The packets that a stream with a long queue may have in flight while other streams carry small messages.
  std::size_t stream_window = 8;
};

// A connected stream socket, and the bytes that have been read from it. Whoever is given this struct owns the socket.
struct OpenSocket {
  int fd = -1;
  std::string bytes_read;
};

inline constexpr std::size_t kMaxHelloData = 4096;

struct ConnectOptions {
  // The peer gets this in ListenOptions::screen and ConnectionInfo. At most kMaxHelloData bytes.
  std::string data;
  // The handshake's deadline, in place of TransportOptions::peer_timeout.
  std::optional<std::chrono::milliseconds> timeout;
  // Makes connect() throw Errc::cancelled. After start_connect(), use Connection::abort().
  std::stop_token cancel;
  // How long start_connect() waits for a host's name to be looked up, so that it can throw for an unknown name. A later
  // failure goes to on_close. In a callback it never waits.
  std::chrono::milliseconds lookup_wait{100};
  // "NAME[:PORT]" of the only one of the transport's devices that this connection may use. If empty, any of them.
  std::string device{};
  // One bit for each addition to the protocol that runs on the connection. See ConnectionInfo::features.
  std::uint32_t features = 0;
  // brpc's wire has no place for `data`, and cannot begin on an OpenSocket.
  Wire wire = Wire::cqpoll;
};

// The hooks run on the runtime's background poller.
struct ListenOptions {
  // Each client gets this in ConnectionInfo. At most kMaxHelloData bytes.
  std::string data;
  // Returns the reason to refuse a client, or nothing. It is called before any device resource is spent on the client.
  std::function<std::optional<std::string>(const std::string& address, std::string_view data)> screen;
  // Takes the socket of a client that does not speak cqpoll, or says nothing in time. Without this hook, such a client
  // is refused.
  std::function<void(OpenSocket)> on_foreign;
  // Limits the clients that have yet to finish their hello. At the limit, the oldest of them is refused to make room.
  std::size_t max_half_open = 1024;
  // Called once when Listener::is_open() has become false: the listener or its scope was closed, the runtime has
  // stopped, or all the transport's pollers have stopped. It may run before listen() has returned, and may destroy the
  // Listener. It is not called if listen() throws, in a forked child, or by a poller that exit() has abandoned.
  std::function<void()> on_close{};
  // Sets SO_REUSEPORT, so that the listeners of one user that all set it can share a port and its clients.
  bool reuse_port = false;
  // As in ConnectOptions.
  std::uint32_t features = 0;
  // Accepts clients on brpc's wire too, ahead of `on_foreign`. `screen` is called for them with empty data.
  bool takes_brpc = false;
};

// Accepts connections, and owns them until they end. Destroying the listener gracefully closes the connections of which
// nobody kept a copy, and waits for running handlers as PollerHandle::synchronize() does.
class Listener {
 public:
  Listener() noexcept = default;
  Listener(Listener&& other) noexcept = default;
  Listener& operator=(Listener&& other) noexcept;
  ~Listener();

  // Takes a socket that the host has accepted, as if this listener had accepted it. Any thread.
  void adopt(OpenSocket socket) const;

  // Does what the destructor does. It may be called on any thread, and more than once.
  void close() const noexcept;
  bool is_open() const noexcept;

  // "HOST:PORT", with the port that the system chose if 0 was asked for.
  std::string address() const;

 private:
  friend class Transport;
  friend std::shared_ptr<detail::Resource> resource_of(const Listener& handle);
  std::shared_ptr<detail::ListenerCore> core_;
};

// The error and congestion counters that a port's driver publishes. They count for the whole host.
struct PortStats {
  std::string device;
  unsigned port = 0;
  std::map<std::string, std::uint64_t> counters;  // under the driver's names
};

struct TransportStats {
  std::vector<PollerStats> pollers;
  std::vector<ConnectionStats> connections;  // only the open connections
  PoolUsage pool;                            // for the whole process

  // These three also count the connections that have ended.
  Traffic traffic;
  std::map<std::string, std::uint64_t> fallbacks;  // to TCP, by reason; beyond 32 reasons, under "other"
  std::map<std::string, std::uint64_t> failures;   // by the message of their code

  std::map<std::string, std::uint64_t> refusals{};  // of clients, by the message of their code
  std::vector<PortStats> ports{};                   // empty in a callback, because reading a counter may block
};

// Opens devices, makes queues for them on a set of pollers, and spreads its connections over those pollers. Copies
// share the transport, and its listeners and connections keep it alive. It is of no more use once its pollers have
// stopped. Every call is safe on any thread. An address is "HOST:PORT" or "[IPV6]:PORT". listen() blocks while it looks
// up a name.
class Transport {
 public:
  // The first constructor uses the pollers of the runtime's first group. Both throw Error.
  explicit Transport(const Runtime& runtime, const TransportOptions& options = {});
  Transport(const Runtime& runtime, const std::vector<PollerHandle>& pollers, const TransportOptions& options = {});

  // There is no move, so no Transport is ever empty.
  Transport(const Transport&) = default;
  Transport& operator=(const Transport&) = default;

  // `on_accept` gives each new connection its handlers, on that connection's poller. With several pollers,
  // `on_accept` and `on_message` are called on several threads at once. All three throw Error.
  [[nodiscard]] Listener listen(std::string_view address, std::function<Handlers(Connection&)> on_accept,
                                ListenOptions options = {}) const;
  [[nodiscard]] Listener listen(std::string_view address, MessageHandler on_message, ListenOptions options = {}) const;
  // Makes a listener with no port of its own, for Listener::adopt().
  [[nodiscard]] Listener listen(std::function<Handlers(Connection&)> on_accept, ListenOptions options = {}) const;

  // Waits until the connection is open, or throws Error, in which case no handler is called.
  // A callback must not call this, and nor must the thread that drives the poller.
  [[nodiscard]] Connection connect(std::string_view address, Handlers handlers,
                                   const ConnectOptions& options = {}) const;
  [[nodiscard]] Connection connect(OpenSocket socket, Handlers handlers, const ConnectOptions& options = {}) const;
  // Does not wait for the peer; on_open or on_close follows. Messages sent meanwhile wait. Throws Error only for a bad
  // address or a stopped poller.
  [[nodiscard]] Connection start_connect(std::string_view address, Handlers handlers,
                                         const ConnectOptions& options = {}) const;
  [[nodiscard]] Connection start_connect(OpenSocket socket, Handlers handlers,
                                         const ConnectOptions& options = {}) const;

  // Both are slow on a NIC, and throw Error. `on_release` is called once no device uses the memory any more.
  [[nodiscard]] Memory register_memory(std::span<std::byte> bytes, std::function<void()> on_release = {}) const;
  // For memory that is only sent or written from, such as a file that is mapped read-only.
  template <std::same_as<const std::byte> Byte, std::size_t extent>
  [[nodiscard]] Memory register_memory(std::span<Byte, extent> bytes, std::function<void()> on_release = {}) const {
    return register_memory(std::span(const_cast<std::byte*>(bytes.data()), bytes.size()), std::move(on_release));
  }
  [[nodiscard]] Exposure expose(std::span<std::byte> bytes, Access access) const;
  // These two also throw Error, with Errc::needs_device, if the transport has no device that can reach the buffer.
  [[nodiscard]] Memory register_gpu_memory(const GpuBuffer& buffer, std::function<void()> on_release = {}) const;
  [[nodiscard]] Exposure expose_gpu_memory(const GpuBuffer& buffer, Access access) const;

  // Waits until the connections that are closing now have ended, including those whose handles or listener have gone.
  // No error means that every connection which has ended since the previous call has delivered all its messages.
  // Otherwise the result is the error of the first that may not have, or Errc::timed_out. A callback must not call
  // this, and nor must the thread that drives the poller.
  [[nodiscard]] Error wait_for_closes(std::chrono::milliseconds timeout) const;

  // Calls `handler` exactly once, unless the TimerHandle is cancelled or destroyed first. Normally the runtime's
  // background poller calls it, with no error, no sooner than `delay` from now. If that poller stops or the transport
  // ends first, the handler gets Errc::stopped, on the thread that brings that about. If the poller is not running, the
  // handler gets Errc::stopped or Errc::forked inside this call. The handler may run before this call has returned. A
  // timer that is pending at a fork is not called in the child, and nor is a timer whose poller exit() has abandoned.
  [[nodiscard]] TimerHandle start_timer(std::chrono::nanoseconds delay,
                                        std::function<void(std::error_code)> handler) const;
  // A timer that cannot be cancelled, and does not report a stop: `action` is then destroyed without being called.
  void call_after(std::chrono::nanoseconds delay, std::function<void()> action) const;

  // The transport's first choice when it was opened. Connection::info() tells what each connection got.
  std::string_view backend() const noexcept;
  std::string_view device() const noexcept;
  // False if the options require RDMA or shared memory.
  bool allows_tcp() const noexcept;
  std::chrono::milliseconds peer_timeout() const noexcept;
  // Returns a line for each device, port and GID that the transport chose or passed over, with the reason.
  std::string explain() const;
  // Waits for no poller, so it also works while a poller is stuck. The result is empty in a forked child.
  TransportStats stats() const;

 private:
  Listener start(std::optional<std::string_view> address, std::function<Handlers(Connection&)> on_accept,
                 ListenOptions options) const;
  Memory register_range(const detail::MemoryRange& range, std::function<void()> on_release) const;
  Exposure expose_range(const detail::MemoryRange& range, Access access) const;

  std::shared_ptr<detail::TransportCore> core_;
};

// The CPUs of the NUMA node of the device that these options choose, for PollerGroupOptions::preferred_cpus. Empty if
// the node is not known.
std::vector<int> cpus_near_device(const TransportOptions& options);

}  // namespace cqpoll
