#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/transport.h"
#include "transport/pool.h"
#include "transport/wire.h"

// What the transport needs of verbs, URMA, TCP or anything else that moves packets. A packet is one work request, and
// lands in one receive buffer. Calls on the data path take batches.
namespace cqpoll::detail {

class Endpoint;

// Bytes in a block that the queue can send from or, in an inline packet, anywhere.
struct Segment {
  const std::byte* data;
  std::uint32_t length;
  const Block* block;
};

struct Packet {
  static constexpr std::size_t kMaxSegments = 4;
  static constexpr std::size_t kMaxBatch = 16;

  std::array<Segment, kMaxSegments> segments;
  std::uint32_t segment_count;
  std::uint32_t number;  // counts a link's work requests
  bool is_inline;        // the bytes are copied before post() returns
  bool signal;           // asks for a `sent` event, which covers all earlier requests too
};

// A one-sided read or write. It is numbered with the packets, and always has its `sent` event.
struct Transfer {
  bool is_read = false;
  std::span<const std::byte> local;
  std::uint32_t local_key = 0;
  std::uint64_t remote_address = 0;
  std::uint32_t remote_key = 0;
  std::uint32_t number = 0;
};

struct LinkEvent {
  enum class Kind : std::uint8_t {
    received,  // `value` bytes at `data`, which stay there until Queue::replenish()
    sent,      // up to and including request `value`
    failed,    // Link::failure() says how
    flushed,   // after shut_down(): every packet that had arrived has been reported
    drained,   // the same, and the link has no buffer any more: its last event
  };

  Kind kind;
  std::uint32_t value;
  Endpoint* owner;
  std::byte* data;
  Block* keepable;  // the block that holds the bytes, if the queue can do without it; otherwise they must be copied
};

struct LinkLimits {
  std::uint32_t max_inline = 0;
  std::uint32_t max_segments = 1;
  std::uint32_t send_depth = 1;       // requests that may be not yet `sent`
  std::uint32_t packet_bytes = 0;     // that this side can send, and the peer receive
  bool peer_has_only_spares = false;  // it has room for kSparePackets without frames, and no more
  std::uint32_t transfer_bytes = 0;   // 0: the link has no one-sided transfers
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

  // At most Packet::kMaxBatch. Both return false on failure.
  virtual bool post(std::span<const Packet> packets) noexcept = 0;
  virtual bool post_transfer(const Transfer& /*transfer*/) noexcept { return false; }

  // Stops the device from touching the link's buffers. `drained` follows, unless the device has died.
  virtual void shut_down() noexcept = 0;
  // After that: whether it can be destroyed with no completion of its own left behind, or there is no use in waiting.
  virtual bool is_settled() const noexcept = 0;
  // The first cause, not the flushes that follow it. No error if the device has named none.
  virtual Error failure() const = 0;
};

// Where one queue's packets are put together. Headers and small payloads are written to the scratch block.
struct Workbench {
  std::array<Packet, Packet::kMaxBatch> packets{};
  BlockRef scratch;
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

  // If not, its bytes are to be copied to a scratch block. This never waits for a registration.
  virtual bool can_send_from(const Block& block) noexcept = 0;
  // Large enough for any packet. Null if there is none until some `sent` event. Throws std::bad_alloc.
  virtual BlockRef take_scratch() = 0;

  Workbench bench;
};

// A user's memory, as one device knows it until this is destroyed.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;
  // Remote if it was registered with an access, and otherwise local.
  virtual std::uint32_t key() const noexcept = 0;
};

// One port of an RDMA device. On the background poller, unless noted.
class Device {
 public:
  virtual ~Device() = default;

  // Any thread.
  virtual Backend backend() const noexcept = 0;
  virtual std::string_view name() const noexcept = 0;
  // Random, so that a peer can tell which of a memory's keys belongs to its link.
  virtual std::uint64_t id() const noexcept = 0;
  virtual std::string explain() const = 0;
  // For good: if the device comes back, it is as another.
  virtual bool is_dead() const noexcept = 0;
  virtual std::unique_ptr<DeviceMemory> register_memory(std::span<std::byte> bytes, std::optional<Access> remote) = 0;

  // Throws Error, saying why, unless it can take a new link now.
  virtual void check() = 0;
  // Higher for a peer's link on the same subnet; negative for one that it cannot reach.
  virtual int affinity(std::string_view peer_address) const = 0;

  // Makes the queue of the poller with that index, unless it has one. Both throw Error.
  virtual void prepare(std::size_t index, const PollerHandle& poller) = 0;
  virtual std::unique_ptr<Link> make_link(std::size_t index) = 0;
  // Breaks the ring of ownership with its queues. Links keep theirs.
  virtual void retire() noexcept = 0;

  // Errors and other news that belong to no completion.
  virtual int event_descriptor() const noexcept = 0;
  // Returns false if the descriptor is of no more use.
  virtual bool handle_events() noexcept = 0;
};

using Devices = std::vector<std::shared_ptr<Device>>;

// Opens those that the options ask for, that work, and that are not among `known`. Adds a line to `passed_over` for
// each that does not. Throws Error only for options that make no sense.
Devices open_devices(const TransportOptions& options, const PollerHandle& background, const Devices& known,
                     std::vector<std::string>& passed_over);

std::string_view name_of(Backend backend) noexcept;

}  // namespace cqpoll::detail
