#pragma once

#include <cstddef>
#include <span>

#include "runtime/process.h"

namespace cqpoll::detail {

// Makes a file that has no name in any directory, and whose size nobody can change. Throws Error.
UninheritedFd make_shared_file(const char* name, std::size_t size);

// A mapping of such a file, which a peer maps too. A forked child does not inherit it. Any thread may call it.
class SharedMemory {
 public:
  // A part that is released or protected must begin and end at a multiple of this, the largest page size.
  static constexpr std::size_t kAlignment = 64 * 1024;

  // The file may be a peer's. Throws Error unless it has that size, and cannot be made to raise SIGBUS by shrinking.
  SharedMemory(const UninheritedFd& file, std::size_t size);
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }

  // Gives the part its pages now, so that a shortage shows here and not as a signal later. Returns false if there are
  // none.
  static bool allocate(std::span<std::byte> part) noexcept;
  // Frees the part's pages, in the peer's mapping too.
  static void release(std::span<std::byte> part) noexcept;
  // Throws Error.
  static void make_read_only(std::span<std::byte> part);

 private:
  const ForkGeneration generation_;
  std::span<std::byte> bytes_;
};

}  // namespace cqpoll::detail
