#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "cqpoll/message.h"

namespace cqpoll {

namespace detail {
class ExposureCore;
class MemoryCore;
class Resource;
}  // namespace detail

// Memory that only devices can reach, such as a GPU's. Give `dma_buf` or `pointer`. cqpoll never touches its bytes, so
// only batches can use it.
struct GpuBuffer {
  std::size_t size = 0;
  int dma_buf = -1;                // it stays yours, and may be closed once the buffer has been registered or exposed
  std::uint64_t offset = 0;        // in the dma-buf
  void* pointer = nullptr;         // it needs a peer-memory module in the kernel, such as nvidia-peermem
  std::optional<int> numa_node{};  // batches prefer the NICs of this node
};

// Memory of your own that the devices can use in place: see Transport::register_memory(). No peer can reach this
// memory. Every call is safe on any thread.
class Memory {
 public:
  Memory() noexcept = default;
  Memory(Memory&& other) noexcept = default;
  Memory& operator=(Memory&& other) noexcept;
  // The memory stays registered until the messages and operations that use it have ended.
  ~Memory();

  // Like Message::borrow(), but the bytes are sent without a copy. Throws Error unless `part` lies inside this memory,
  // and for a GpuBuffer.
  Message message(std::span<const std::byte> part, std::function<void()> on_release = {}) const;

  explicit operator bool() const noexcept;

 private:
  friend class Connection;
  friend class Transport;
  friend std::shared_ptr<detail::Resource> resource_of(const Memory& handle);
  std::shared_ptr<detail::MemoryCore> core_;
};

enum class Access { read = 1, write = 2, read_write = 3 };

// Memory of your own that peers may read or write: see Transport::expose(). Every call is safe on any thread.
class Exposure {
 public:
  Exposure() noexcept = default;
  Exposure(Exposure&& other) noexcept = default;
  Exposure& operator=(Exposure&& other) noexcept;
  ~Exposure();

  // The bytes that a peer passes to Connection's reads and writes; send them to the peer. Any peer of this transport
  // that has the key may use it.
  std::string key() const;

  // Ends the exposure, as the destructor does. On return no peer can reach the memory. A batch that tries fails, and
  // a peer that tries with Connection::read() or write() loses its connection.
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
  std::size_t overflow = 0;  // held by messages outside the pool, because the pool had no room
};

PoolUsage pool_usage();

// The default limit is 256 MiB. Messages may use three quarters of the limit, and the rest is kept for receiving and
// sending. Messages that do not fit are put in unregistered memory, and are copied when they are sent or received.
void set_pool_limit(std::size_t bytes);

}  // namespace cqpoll
