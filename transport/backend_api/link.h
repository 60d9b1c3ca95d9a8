#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"
#include "transport/backend_api/work_request.h"
#include "transport/memory/pool.h"
#include "transport/wire/packet.h"

// What the transport needs of RDMA, TCP or anything else that moves packets. Calls on the data path take batches.
namespace cqpoll::detail {

class Endpoint;

struct LinkEvent {
  enum class Kind : std::uint8_t {
    received,  // `value` bytes at `data`, which stay there until Queue::replenish()
    sent,      // up to and including request `value`
    failed,    // Link::failure() says how
    flushed,   // after begin_drain(): every packet that had arrived has been reported
    drained,   // the same, and the link has no buffer any more: its last event
  };

  Kind kind;
  std::uint32_t value;
  Endpoint* owner;
  std::byte* data;
  Block* keepable;  // the block that holds the bytes, if the queue can do without it; otherwise they must be copied
};

class Queue;

// A reliable path to one peer. It is made, connected and destroyed off the poller, as those calls are slow.
class Link {
 public:
  // The first credits, and the packets without frames that may be unread at once: two grants, and one with each flag.
  static constexpr std::uint32_t kFirstWindow = 2;
  static constexpr std::uint32_t kSparePackets = 6;

  virtual ~Link() = default;

  // Before attach(). The peer's bytes are not trusted. connect() throws Error.
  virtual std::string local_address() const = 0;
  virtual void connect(std::string_view peer_address, std::uint32_t peer_buffer_size) = 0;
  virtual LinkLimits limits() const = 0;
  virtual std::shared_ptr<Queue> queue() const = 0;

  // The rest: on the poller. Events name `owner` from attach() until detach(). It may be attached again, to another.
  virtual void attach(Endpoint& owner) = 0;
  virtual void detach() noexcept = 0;

  // Makes room for up to that many packets more than kFirstWindow and what it has returned before. Returns how many.
  virtual std::uint32_t widen_window(std::uint32_t packets) noexcept = 0;

  // At most Packet::kMaxBatch. All return false on failure.
  virtual bool post(std::span<const Packet> packets) noexcept = 0;
  virtual bool post_inline(const InlinePacket& packet) noexcept = 0;
  virtual bool post_rma(const RmaRequest& /*transfer*/) noexcept { return false; }

  // Stops the device from touching the link's buffers. `drained` follows, unless the device has died.
  virtual void begin_drain() noexcept = 0;
  // After that: whether it can be destroyed with no completion of its own left behind, or there is no use in waiting.
  virtual bool is_settled() const noexcept = 0;
  // Stops waiting for that. Its queue then takes no new link, which might be given this one's number.
  virtual void abandon() noexcept {}
  // Whether the device may still touch the memory of its transfers. Destroying the link puts an end to that.
  virtual bool may_use_memory() const noexcept { return false; }
  // The first cause, not the flushes that follow it. No error if the device has named none.
  virtual Error failure() const = 0;
};

// Where one queue's packets are put together. Headers and small payloads are written to the scratch block.
struct Workbench {
  std::array<Packet, Packet::kMaxBatch> packets{};
  BlockRef scratch;
  MemoryKey scratch_key = 0;
  std::size_t scratch_used = 0;
  PacketHeader bare_header;  // for a packet that goes out while there is no scratch block
};

// One poller's share of a device: what its links complete on, and the buffers that they receive into.
class Queue {
 public:
  // What one poll() may return. Receive buffers are provided with this in mind.
  static constexpr std::size_t kMaxEvents = 64;

  virtual ~Queue() = default;

  // On the poller, like Source.
  virtual std::size_t poll(std::span<LinkEvent> events) noexcept = 0;
  // Takes back the buffers of `received` events. Apart from poll(), so that replies can go out first.
  virtual void replenish() noexcept = 0;
  virtual int descriptor() const noexcept = 0;
  virtual bool arm() noexcept = 0;
  virtual void consume_events() noexcept = 0;

  // With none, its bytes are to be copied to a scratch block. This never waits for a registration.
  virtual std::optional<MemoryKey> key_of(const Block& block) noexcept = 0;
  // Gives the bench a block that is large enough for any packet, unless there is none until some `sent` event.
  // Throws std::bad_alloc.
  virtual void supply_scratch() = 0;

  Workbench bench;
};

std::string_view name_of(Backend backend) noexcept;

}  // namespace cqpoll::detail
