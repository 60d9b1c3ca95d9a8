#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"
#include "transport/pool.h"

// What the transport needs of verbs, URMA or anything else that moves packets. A packet is one work request, and lands
// in one receive buffer. Calls on the data path take batches.
namespace cqpoll::detail {

class Endpoint;

// Bytes in the pool or, in an inline packet, anywhere.
struct Segment {
  const std::byte* data;
  std::uint32_t length;
  std::uint32_t region;
};

struct Packet {
  static constexpr std::size_t kMaxSegments = 4;
  static constexpr std::size_t kMaxBatch = 16;

  std::array<Segment, kMaxSegments> segments;
  std::uint32_t segment_count;
  std::uint32_t number;  // counts a link's packets
  bool is_inline;        // the bytes are copied before post() returns
  bool signal;           // asks for a `sent` event, which covers all earlier packets too
};

struct LinkEvent {
  enum class Kind : std::uint8_t {
    received,  // `value` bytes, in `buffer`, which now belongs to the taker
    sent,      // up to and including packet `value`
    failed,    // Link::failure() says how
    flushed,   // after shut_down(): every packet that had arrived has been reported
    drained,   // the same, and the link has no buffer any more: its last event
  };

  Kind kind;
  std::uint32_t value;
  Endpoint* owner;
  Block* buffer;
};

struct LinkLimits {
  std::uint32_t max_inline = 0;
  std::uint32_t max_segments = 1;
};

// A reliable path to one peer. It is made, connected and destroyed off the poller, as those calls are slow.
class Link {
 public:
  virtual ~Link() = default;

  // Before attach(). The peer's bytes are not trusted. connect() throws Error.
  virtual std::string local_address() const = 0;
  virtual void connect(std::string_view peer_address) = 0;
  virtual LinkLimits limits() const = 0;

  // The rest: on the poller. Events name `owner` from attach() until detach().
  virtual void attach(Endpoint& owner) = 0;
  virtual void detach() noexcept = 0;
  // At most Packet::kMaxBatch, and at most TransportOptions::sq_size not yet `sent`. Returns false on failure.
  virtual bool post(std::span<const Packet> packets) noexcept = 0;
  // Stops the device from touching the link's buffers. `drained` follows, unless the device has died.
  virtual void shut_down() noexcept = 0;
  // The first cause, not the flushes that follow it. No error if the device has named none.
  virtual Error failure() const = 0;
};

// One poller's share of a device: what its links complete on, and the buffers that they receive into.
class Queue {
 public:
  // What one poll() may return. Receive buffers are provided with this in mind.
  static constexpr std::size_t kMaxEvents = 64;

  virtual ~Queue() = default;

  // Any thread. Throws Error.
  virtual std::unique_ptr<Link> make_link() = 0;

  // The rest: on the poller, like Source.
  virtual std::size_t poll(std::span<LinkEvent> events) noexcept = 0;
  // Replaces the buffers that `received` events took. Apart from poll(), so that replies can go out first.
  virtual void replenish() noexcept = 0;
  virtual int descriptor() const noexcept = 0;
  virtual bool arm() noexcept = 0;
  virtual void consume_events() noexcept = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual Backend backend() const noexcept = 0;
  virtual std::string_view name() const noexcept = 0;
  // Throws Error.
  virtual std::shared_ptr<Queue> make_queue(const PollerHandle& poller) = 0;

  // For the background poller: errors and other news that belong to no completion.
  virtual int event_descriptor() const noexcept = 0;
  // Returns false if the descriptor is of no more use.
  virtual bool handle_events() noexcept = 0;
};

// Throws Error.
std::shared_ptr<Device> open_device(const TransportOptions& options);

std::string_view name_of(Backend backend) noexcept;

}  // namespace cqpoll::detail
