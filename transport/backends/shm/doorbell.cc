#include "transport/backends/shm/doorbell.h"

#include <sys/socket.h>

#include "runtime/out_of_memory.h"
#include "runtime/random.h"

namespace cqpoll::detail {

Doorbell::Doorbell()
    : id_(random_bits()),
      memory_file_(make_shared_file("cqpoll-doorbell", kMemoryBytes)),
      memory_(memory_file_, kMemoryBytes),
      own_(side(0)),
      peers_(side(1)) {
  if (!SharedMemory::allocate(memory_.bytes())) throw Error(out_of_memory());
  std::array ends{-1, -1};
  UniqueFd other_end;  // a fork before it is recorded leaves it open in the child, where it delays and hides nothing
  socket_ = UninheritedFd([&] {
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0) other_end = UniqueFd(ends[1]);
    return ends[0];
  });
  if (!socket_) throw system_failure("socketpair");
  client_socket_ = UninheritedFd([&] { return other_end.release(); });
}

Doorbell::Doorbell(std::uint64_t id, const UninheritedFd& memory_file, UninheritedFd socket)
    : id_(id), memory_(memory_file, kMemoryBytes), own_(side(1)), peers_(side(0)), socket_(std::move(socket)) {}

// The send cannot block, as a write to an eventfd could if the peer wanted it to. If the socket is full, the peer has
// been woken already.
void Doorbell::ring(std::uint32_t bit) noexcept {
  peers_.bits[bit / 64].fetch_or(std::uint64_t{1} << bit % 64);
  peers_.rung_words.fetch_or(std::uint64_t{1} << bit / 64);
  if (peers_.is_armed.load() != 0 && peers_.is_armed.exchange(0) != 0) {
    ::send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

// A peer sends one byte for each arm(), so one read takes all that there are.
void Doorbell::consume_events() const noexcept {
  std::array<char, 256> bytes;  // NOLINT(cppcoreguidelines-pro-type-member-init): never read
  ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
}

}  // namespace cqpoll::detail
