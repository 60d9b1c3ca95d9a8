#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "runtime/processor.h"
#include "transport/memory/shared_memory.h"

namespace cqpoll::detail {

// How two pollers tell each other of packets on the links between them that they have stopped polling. Each link has a
// bit in shared memory, so an awake poller looks at one word for all these links, and neither side makes a system call.
// A byte on a socket wakes a poller that sleeps. Every other peer has a doorbell of its own, and cannot disturb this.
//
// A blocking thread makes it, and throws Error if it cannot. After that, only the data poller may ring or answer it.
class Doorbell {
 public:
  static constexpr std::uint32_t kBits = 64 * 64;  // beyond this many links, several share a bit

  // For the server, which keeps the client's two descriptors so that it can send them along with each link.
  Doorbell();
  // For the client.
  Doorbell(std::uint64_t id, const UninheritedFd& memory_file, UninheritedFd socket);

  // Any thread may call this group. The last three are for the server.
  std::uint64_t id() const { return id_; }
  int descriptor() const { return socket_.get(); }
  int memory_file() const { return memory_file_.get(); }
  int client_socket() const { return client_socket_.get(); }
  std::uint32_t next_bit() { return bits_given_++ % kBits; }

  void ring(std::uint32_t bit) noexcept;

  // Calls `on_bit` for each bit that the peer has rung since the previous call.
  template <class OnBit>
  void answer(OnBit on_bit) noexcept {
    if (own_.rung_words.load() == 0) return;
    for (std::uint64_t words = own_.rung_words.exchange(0); words != 0; words &= words - 1) {
      const auto word = static_cast<std::uint32_t>(std::countr_zero(words));
      for (std::uint64_t bits = own_.bits[word].exchange(0); bits != 0; bits &= bits - 1) {
        on_bit(64 * word + static_cast<std::uint32_t>(std::countr_zero(bits)));
      }
    }
  }
  // Makes the next ring signal descriptor(). Call answer() after this, for the rings that came before.
  void arm() noexcept {
    if (own_.is_armed.load() == 0) own_.is_armed.store(1);
  }
  void consume_events() const noexcept;

 private:
  struct alignas(kFalseSharingBytes) Side {
    std::atomic<std::uint64_t> is_armed;
    std::atomic<std::uint64_t> rung_words;
    std::array<std::atomic<std::uint64_t>, kBits / 64> bits;
  };
  static constexpr std::size_t kMemoryBytes = 4096;
  static_assert(2 * sizeof(Side) <= kMemoryBytes);

  Side& side(std::size_t index) const { return reinterpret_cast<Side*>(memory_.bytes().data())[index]; }

  const std::uint64_t id_;
  const UninheritedFd memory_file_;
  const SharedMemory memory_;
  Side& own_;
  Side& peers_;
  UninheritedFd socket_;
  UninheritedFd client_socket_;
  std::atomic<std::uint32_t> bits_given_{0};
};

}  // namespace cqpoll::detail
