#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "cqpoll/message.h"

namespace cqpoll {

namespace detail {
class ExposureCore;
class MemoryLease;
class Resource;
}  // namespace detail

// Memory of your own that the devices can use in place: see Transport::register_memory(). No peer can reach it.
// Every call is safe on any thread.
class Memory {
 public:
  Memory() noexcept = default;
  Memory(Memory&& other) noexcept = default;
  Memory& operator=(Memory&& other) noexcept;
  // It stays registered until the messages and operations that use it have ended.
  ~Memory();

  // As Message::borrow(), for a part of this memory, which is then sent without a copy. Throws Error if it is not one.
  Message message(std::span<const std::byte> part, std::function<void()> on_release = {}) const;

  explicit operator bool() const noexcept;

 private:
  friend class Connection;
  friend class Transport;
  friend std::shared_ptr<detail::Resource> resource_of(const Memory& handle);
  std::shared_ptr<detail::MemoryLease> lease_;
};

enum class Access { read = 1, write = 2, read_write = 3 };

// Memory of your own that peers may read or write: see Transport::expose(). Every call is safe on any thread.
class Exposure {
 public:
  Exposure() noexcept = default;
  Exposure(Exposure&& other) noexcept = default;
  Exposure& operator=(Exposure&& other) noexcept;
  ~Exposure();

  // Bytes to send to a peer, for Connection::read() and write(). Any peer of this transport that has them may use them.
  std::string key() const;

  // What the destructor does. On return no peer can reach the memory; one that tries loses its connection.
  void revoke() const noexcept;

 private:
  friend class Transport;
  friend std::shared_ptr<detail::Resource> resource_of(const Exposure& handle);
  std::shared_ptr<detail::ExposureCore> core_;
};

// The process's buffer pool, in bytes.
struct PoolUsage {
  std::size_t limit = 0;
  std::size_t mapped = 0;
  std::size_t in_use = 0;    // by messages, receive queues and other threads' caches
  std::size_t overflow = 0;  // held by messages on the heap, for want of room
};

PoolUsage pool_usage();

// 256 MiB at first. Messages may take three quarters of it, and the rest is kept for receiving and sending. Beyond that
// they live on the heap, and are copied on their way in and out.
void set_pool_limit(std::size_t bytes);

}  // namespace cqpoll
