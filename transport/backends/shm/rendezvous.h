#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"
#include "runtime/process.h"

// How a server hands a link's shared memory to its client. The client listens on a Unix socket with a random name while
// its hello is on the way, and the server connects to that socket before it replies. So reaching the socket shows that
// the two share a host, and neither side ever waits for the other here. Blocking threads make these calls, which throw
// Error.
namespace cqpoll::detail {

// The link address in a hello. A server's has only the process id.
struct ShmAddress {
  static ShmAddress parse(std::string_view bytes);

  std::uint64_t socket_name = 0;
  std::array<std::uint64_t, 2> token{};  // anyone can list the sockets, so the server proves itself with this
  std::uint64_t poller_id = 0;
  std::uint32_t process_id = 0;  // for people; it is of the sender's pid namespace
  std::uint16_t in_place_blocks = 0;
  std::uint16_t is_in_directory = 0;
};
static_assert(sizeof(ShmAddress) == 40);

// What a server gives to its client.
struct Handover {
  struct Terms {
    std::array<std::uint64_t, 2> token{};
    std::uint64_t doorbell_id = 0;
    std::uint32_t doorbell_bit = 0;
    std::uint32_t in_place_blocks = 0;
  };
  // The link's memory, the doorbell's memory, and the client's end of the doorbell's socket.
  static constexpr std::size_t kFiles = 3;

  Terms terms;
  std::array<UninheritedFd, kFiles> files;
  ucred server{};
};

// Throws Error, with the remedy, unless sockets can be made in the directory. It also removes the sockets of processes
// that were killed in the middle of a handshake.
void prepare_socket_directory(const std::string& directory);

// The client's side. Its socket leaves the directory when this object is destroyed.
class RendezvousListener {
 public:
  // `settings` must outlive this object.
  RendezvousListener(const ShmSettings& settings, const ShmAddress& address);
  RendezvousListener(const RendezvousListener&) = delete;
  ~RendezvousListener();

  // Call it once the server has replied.
  Handover receive() const;

 private:
  const ShmSettings& settings_;
  const ShmAddress address_;
  const ForkGeneration generation_;
  const std::string path_;
  const UninheritedFd socket_;
};

// The server's side.
class RendezvousConnection {
 public:
  RendezvousConnection(const ShmSettings& settings, const ShmAddress& client);

  const ucred& client() const { return client_; }
  void send(const Handover::Terms& terms, const std::array<int, Handover::kFiles>& files) const;

 private:
  const UninheritedFd socket_;
  ucred client_{};
};

}  // namespace cqpoll::detail
