#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"
#include "runtime/process.h"
#include "transport/backend_api/work_request.h"
#include "transport/memory/block.h"
#include "transport/memory/in_place_blocks.h"

// The data path of a back end: links that move packets, and the pollers on which the links complete.
namespace cqpoll::detail {

struct LinkEvent {
  enum class Kind : std::uint8_t {
    received,  // a packet of `value` bytes is at `data`, and stays there until LinkPoller::replenish()
    sent,      // the requests up to and including number `value` are complete
    failed,    // Link::failure() has the cause
    flushed,   // after begin_drain(): every packet that had arrived has been reported
    drained,   // like `flushed`, and the device holds none of the link's buffers; this is the link's last event
  };

  Kind kind;
  std::uint32_t value;
  void* context;  // as given to Link::attach()
  std::byte* data;
  Block* block;  // the block that holds `data`, if a message may keep it; if null, the bytes must be copied
};

// Received runs of at least this many bytes may stay in their receive buffer. Shorter runs are copied out.
inline std::size_t zero_copy_threshold(const TransportOptions& options) {
  return options.recv_zerocopy ? std::max<std::size_t>(options.zerocopy_min_size, 1) : SIZE_MAX;
}

// A block in which packets are assembled, with the key under which the links can send from it.
struct Scratch {
  BlockRef block;
  MemoryKey key = 0;
};

// One data poller's share of a device: the queues on which its links complete, and the buffers that they receive into.
// Only that poller may call it.
class LinkPoller {
 public:
  // The most events that one poll() may be asked for. Back ends provide their receive buffers with this in mind.
  static constexpr std::size_t kMaxEvents = 64;

  virtual ~LinkPoller() = default;

  virtual std::size_t poll(std::span<LinkEvent> events) noexcept = 0;
  // Takes back the buffers of the `received` events. It is separate from poll() so that replies can go out first.
  virtual void replenish() noexcept = 0;

  // poll() may look at only some of the queues. After this call, it returns 0 only if it has found them all empty.
  virtual void poll_all_queues_next() noexcept = 0;

  // These three have the same meaning as in Source.
  virtual int descriptor() const noexcept = 0;
  virtual bool arm() noexcept = 0;
  virtual void consume_events() noexcept = 0;

  // Returns nothing if the links cannot send from the block, whose bytes must then be copied to a scratch block. The
  // call never waits for a registration.
  virtual std::optional<MemoryKey> key_of(const Block& block) noexcept = 0;
  // Returns a block that is large enough for any packet, or no block if none is free until a `sent` event releases
  // one. Throws std::bad_alloc.
  virtual Scratch take_scratch() = 0;
};

// What the handshake knows of the other end of a link. The peer's values are not trusted.
struct LinkPeer {
  std::string_view address;       // the peer's Link::local_address()
  std::uint32_t buffer_size = 0;  // of the peer's receive buffers
  UninheritedFd& socket;          // carried the hellos; only an in-band link may take it
  std::string_view bytes_read{};  // from that socket; they are the first bytes of an unframed in-band link
};

// A reliable, ordered channel to one peer. Making, connecting and destroying a link are slow, so blocking threads do
// those.
class Link {
 public:
  // A new link must be able to receive the first window, and the packets without frames that may be unread at once:
  // two grants, and one packet for each flag.
  static constexpr std::uint32_t kFirstWindow = 2;
  static constexpr std::uint32_t kSparePackets = 6;

  virtual ~Link() = default;

  // This group is called before attach(). An in-band link has no address. connect() throws Error.
  virtual std::string local_address() const { return {}; }
  virtual void connect(const LinkPeer& peer) = 0;
  virtual LinkLimits limits() const = 0;
  virtual std::shared_ptr<LinkPoller> poller() const = 0;
  // Null unless the two sides have agreed to read in place.
  virtual std::shared_ptr<InPlaceBlocks> in_place_blocks() const { return nullptr; }

  // The remaining calls are for the data poller. The link has events, which carry `context`, from attach() to detach().
  // attach() throws Error and std::bad_alloc, and the link is then not attached.
  virtual void attach(void* context) = 0;
  virtual void detach() noexcept = 0;

  // Only for an unframed link of a device. Returns the credits that the peer has granted since the previous call.
  virtual std::uint64_t take_credits() noexcept { return 0; }
  // Only for an unframed in-band link, which has no credits. While its input is held, it reads nothing.
  virtual void hold_input(bool /*is_held*/) noexcept {}

  // Makes room to receive up to `packets` more packets at once. Returns how many more there is room for.
  virtual std::uint32_t add_receives(std::uint32_t packets) noexcept = 0;

  // Changes how many requests may wait for a `sent` event, between the two depths in LinkLimits. Returns the new depth,
  // which may be less than a larger one that was wanted.
  virtual std::uint32_t reserve_send_depth(std::uint32_t wanted) noexcept { return wanted; }

  // See LinkLimits::has_own_buffers. The space may be shorter than `wanted`, but holds at least an inline packet.
  virtual std::span<std::byte> send_buffer(std::size_t /*wanted*/) noexcept { return {}; }
  // Each returns false if the link has failed. A batch has at most Packet::kMaxBatch packets.
  virtual bool post(std::span<const Packet> packets) noexcept = 0;
  virtual bool post_inline(const InlinePacket& packet) noexcept = 0;
  virtual bool post_rma(const RmaChain& /*chain*/) noexcept { return false; }

  // The peer has finished with every packet that was posted before the previous call. The link may free what it keeps
  // for busy times.
  virtual void on_ping_answered() noexcept {}
  // Whether bytes of requests that have had their `sent` event may still be lost if the link ends now.
  virtual bool has_unacknowledged_bytes() const noexcept { return false; }

  // Tells the device to finish with the link's buffers. Never blocks. A `drained` event follows, unless the device has
  // died.
  virtual void begin_drain() noexcept = 0;
  // Whether a draining link may be destroyed: none of its completions can come any more, or waiting is of no use.
  virtual bool may_be_destroyed() const noexcept = 0;
  // Ends a drain that the device does not finish. The LinkPoller then takes no new link, because a new link might get
  // this link's number and its late completions.
  virtual void stop_waiting_for_drain() noexcept {}
  // Whether the device may still access the memory of an RmaRequest. Destroying the link ends that access.
  virtual bool may_use_memory() const noexcept { return false; }
  // The first cause of a failure, and not the flushes that follow it. No error if the device has named no cause.
  virtual Error failure() const = 0;
  // The number of the request for which the peer's device has refused a key, if there is one.
  virtual std::optional<std::uint32_t> denied_request() const noexcept { return std::nullopt; }
  // A fault on this host that would make a healthy peer seem dead or silent. No error if there is none.
  virtual Error outage() const { return {}; }
};

}  // namespace cqpoll::detail
