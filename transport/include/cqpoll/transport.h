#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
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
  Backend backend = Backend::automatic;
  std::string device;  // empty: the first with an active port
  std::optional<unsigned> port;
  std::optional<unsigned> gid_index;

  std::size_t sq_size = 128;       // work requests in flight on one connection
  std::size_t rq_size = 128;       // buffers that one peer may fill before it hears back
  std::size_t buffer_size = 8192;  // of a receive buffer; longer messages take several
  std::size_t max_sge = 0;         // pieces in one work request; 0: as many as are of use

  // Received bytes stay in their receive buffer if there are at least this many there. Fewer are copied out.
  bool recv_zerocopy = true;
  std::size_t zerocopy_min_size = 512;

  std::size_t max_message_size = std::size_t{1} << 20;
  std::size_t send_queue_bytes = std::size_t{16} << 20;  // for each connection

  // How long a handshake, a close or unacknowledged data may wait for the peer.
  std::chrono::milliseconds peer_timeout{10'000};
};

// Accepts connections, and owns them until they end. Destroying it closes gracefully those of which nobody kept a copy,
// and waits for running handlers as PollerHandle::synchronize() does.
class Listener {
 public:
  Listener() noexcept = default;
  Listener(Listener&& other) noexcept = default;
  Listener& operator=(Listener&& other) noexcept;
  ~Listener();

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

// One device, with queues on each of a set of pollers, over which it spreads its connections.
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
  [[nodiscard]] Listener listen(std::string_view address, std::function<Handlers(Connection&)> on_accept) const;
  [[nodiscard]] Listener listen(std::string_view address, MessageHandler on_message) const;

  // Waits until the connection is open, or throws Error, in which case no handler is called.
  // Not for callbacks, nor for the thread that drives the poller.
  [[nodiscard]] Connection connect(std::string_view address, Handlers handlers) const;
  // Returns at once; on_open or on_close follows. Messages sent meanwhile wait. Throws Error only for a bad address or
  // a stopped poller.
  [[nodiscard]] Connection start_connect(std::string_view address, Handlers handlers) const;

  std::string_view backend() const noexcept;
  std::string_view device() const noexcept;

 private:
  std::shared_ptr<detail::TransportCore> core_;
};

}  // namespace cqpoll
