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
#include "transport/backend_api/path.h"
#include "transport/backend_api/work_request.h"
#include "transport/memory/memory_range.h"

// What differs between verbs and URMA: how a NIC's objects are made, posted to and polled. Buffers, CQ sizing and
// draining are written once, on top of these interfaces. An implementation may be a loadable module, so it may call
// nothing that is compiled into the transport.
//
// The objects are made and destroyed off the data pollers. An object must be destroyed before the objects that it was
// made from. Calls that make an object throw Error.
namespace cqpoll::detail::nic {

// A failed completion has few valid fields beside its work request id, so the id says what the request was.
struct WorkId {
  enum class Kind : std::uint16_t {
    shared_receive,
    own_receive,
    send,
    marker,         // the request that is posted last in a drain
    device_marker,  // a marker that the device made by itself, so `link` means nothing
  };

  std::uint32_t value;  // a shared receive's slot, or a send request's number
  Kind kind;
  std::uint16_t link;  // tells a link from an earlier link whose QP had the same number
};

// It has the layout of an ibv_wc, so that verbs polls straight into it.
struct alignas(8) Completion {
  static constexpr std::uint32_t kHasImmediate = 2;  // among the flags; only verbs sets them

  WorkId id{};
  int status = 0;  // 0 for success; Port::failure_of() explains any other value
  std::array<std::uint32_t, 2> unused_before_length{};
  std::uint32_t length = 0;     // the bytes received
  std::uint32_t immediate = 0;  // in network order
  std::uint32_t qp_number = 0;
  std::uint32_t unused_before_flags = 0;
  std::uint32_t flags = 0;
  std::array<std::uint32_t, 2> unused_at_end{};
};

struct Receive {
  WorkId id;
  std::byte* data;
  std::uint32_t length;
  MemoryKey key;
};

struct AsyncEvent {
  enum class Kind : std::uint8_t {
    device_fatal,
    cq_failed,
    srq_failed,
    qp_failed,
    last_wqe_reached,
    port_down,  // this and the next are only about the port that is in use
    port_up,
  };

  Kind kind = Kind::device_fatal;
  const char* description = "";
  const void* subject = nullptr;  // the object may be gone, so this may only be compared with an identity()
  std::uint32_t qp_number = 0;
};

class MemoryRegion {
 public:
  virtual ~MemoryRegion() = default;
  // The remote key if the region was registered for remote access, and otherwise the local key.
  virtual MemoryKey key() const noexcept = 0;
};

class CompletionChannel {
 public:
  virtual ~CompletionChannel() = default;
  virtual int descriptor() const noexcept = 0;
  // Reads and acknowledges all waiting events. Returns false if the channel is broken.
  virtual bool consume_events() noexcept = 0;
};

class CompletionQueue {
 public:
  static constexpr std::size_t kMaxBatch = 64;
  enum class Arming : std::uint8_t { armed, poll_first, broken };

  virtual ~CompletionQueue() = default;
  virtual const void* identity() const noexcept = 0;
  // Returns the number of completions: 0 only if the CQ is empty, and a negative number if the CQ is broken.
  virtual int poll(std::span<Completion> completions) noexcept = 0;
  virtual Arming arm() noexcept = 0;
};

// An SRQ. It keeps a work request ready for each of its slots, which are numbered from 0 to below its depth.
class ReceiveQueue {
 public:
  virtual ~ReceiveQueue() = default;
  virtual const void* identity() const noexcept = 0;
  // The id's value is the slot.
  virtual void prepare(const Receive& receive) noexcept = 0;
  // Returns how many of the slots were posted. If the device refused some, `failure` says why.
  virtual std::size_t post(std::span<const std::uint32_t> slots, Error& failure) noexcept = 0;
};

// A QP, or a jetty.
class QueuePair {
 public:
  // How many completions a QP may add to its CQ, beyond one for each send and receive.
  static constexpr std::uint32_t kMaxMarkers = 2;

  struct Config {
    CompletionQueue& completions;
    ReceiveQueue* shared_receives;
    std::uint32_t own_receives;  // the depth of the QP's own receive queue, if `shared_receives` is null
    std::uint32_t send_depth;
    std::uint32_t max_sges;   // the device may allow fewer
    std::uintptr_t identity;  // unlike a QP's number or address, it is never reused
    unsigned path;            // Path::number
    // Only on verbs. The first PSN is 0, every packet has a GRH, and every SEND has Packet::credits as its immediate.
    bool is_unframed;

    std::uint16_t serial() const { return static_cast<std::uint16_t>(identity); }
  };

  enum class DrainState : std::uint8_t {
    not_drained,
    flushed,  // every packet that had arrived has been reported, but the device may still take a shared receive
    drained,  // the device will take no more shared receives either
    lost,     // no more completions will come, and the device may not have finished with the memory
  };

  virtual ~QueuePair() = default;

  virtual std::uint32_t number() const noexcept = 0;
  // What an AsyncEvent about the QP's own receive queue has as its subject. Null if there are no such events.
  virtual const void* receive_queue_identity() const noexcept { return nullptr; }
  virtual std::string address() const = 0;
  // The peer's bytes are not trusted. The result has the limits of the two devices, without those of the options.
  virtual LinkLimits connect(std::string_view peer_address) = 0;

  // Puts the QP into the error state. This is a system call, and may wait for a dead peer. It may run while the data
  // poller uses the QP. Returns `not_drained` if the data poller has to call on_error_state() next.
  virtual DrainState enter_error_state() noexcept = 0;

  // The remaining calls are for the data poller. When a post returns false, post_error() says why.
  virtual bool post(std::span<const Packet> packets) noexcept = 0;
  virtual bool post_inline(const InlinePacket& packet) noexcept = 0;
  virtual bool post_rma(const RmaChain& chain) noexcept = 0;
  virtual bool post_receive(const Receive& receive) noexcept = 0;
  virtual Error post_error() const = 0;

  // Each of these returns how far the drain has come.
  virtual DrainState on_error_state() noexcept { return DrainState::not_drained; }
  virtual DrainState on_marker() noexcept = 0;
  virtual DrainState on_last_wqe_reached() noexcept { return DrainState::not_drained; }
};

struct PortLimits {
  std::size_t completions = 0;
  std::size_t sends = 0;
  std::size_t own_receives = 0;
  std::size_t shared_receives = 0;  // 0 if the device has no shared receive queues
  bool flushes_receives = false;    // a QP's unused receives and unfinished sends complete when the QP drains
};

// How often a device sends a request before it gives up.
inline constexpr int kTries = 7;

// Unless it is set, the tries together fill the peer timeout. So an outage that the peer timeout allows does not end a
// busy connection.
inline std::chrono::nanoseconds ack_timeout_of(const TransportOptions& options) {
  if (options.fabric.ack_timeout) return *options.fabric.ack_timeout;
  return std::chrono::nanoseconds(options.peer_timeout) / kTries;
}

// What a device's error says when no acknowledgement has come. The peer's process may well be alive.
inline constexpr const char* kNoAcknowledgement =
    "; nothing came back over this path, so check the fabric, its MTU and the peer's port";

struct DeviceSelector {
  std::string name;
  std::optional<unsigned> port;
  std::optional<unsigned> address_index;  // of a GID or an EID
};

// An open port of a device.
class Port {
 public:
  virtual ~Port() = default;

  // Any thread may call this first group.
  virtual unsigned number() const noexcept = 0;
  virtual std::string sysfs_path() const = 0;
  // The same value each time that one device is opened.
  virtual const void* device() const noexcept = 0;
  virtual PortLimits limits() const noexcept = 0;
  // Returns no error for a request that was only flushed.
  virtual Error failure_of(int status) const = 0;
  // Returns null if the device cannot give peers exactly these rights to exactly these bytes, or takes no GPU memory.
  virtual std::unique_ptr<MemoryRegion> register_memory(const MemoryRange& range, std::optional<Access> remote) = 0;
  // For a region of the pool. Its bytes are read only after a completion, so the device may write them in any order.
  virtual std::unique_ptr<MemoryRegion> register_pool(std::span<std::byte> bytes) {
    return register_memory({bytes}, std::nullopt);
  }
  // A selector for each of the device's ports, or on URMA each of its EIDs, that `wanted` allows. This one is among
  // them.
  virtual std::vector<DeviceSelector> choices(const DeviceSelector& wanted) const = 0;
  // Whether all of the port's paths have one address, so that another address needs another Port.
  virtual bool is_bound_to_address() const noexcept = 0;
  // Whether registered pages must be kept out of a forked child, because the device would write to the child's copy.
  virtual bool needs_dontfork() const noexcept = 0;

  // The remaining calls may block, so no data poller makes them. Several threads may make them at once.
  // The address that is used unless another suits the peer better.
  virtual unsigned address_index() const = 0;
  // Says which address that is, and why.
  virtual std::string explain() const = 0;
  // Throws Error unless the port can take a new QP now. The code is std::errc::no_such_device or std::errc::io_error if
  // the port never will.
  virtual void refresh() = 0;
  // See Device::paths_to().
  virtual std::vector<Path> paths_to(const Destination& destination) const = 0;

  virtual std::unique_ptr<CompletionChannel> make_channel() = 0;
  virtual std::unique_ptr<CompletionQueue> make_completion_queue(CompletionChannel& channel, std::size_t size) = 0;
  // Only if limits() has shared receives.
  virtual std::unique_ptr<ReceiveQueue> make_shared_receive_queue(std::size_t /*depth*/) { return nullptr; }
  virtual std::unique_ptr<QueuePair> make_queue_pair(const QueuePair::Config& config) = 0;

  virtual int event_descriptor() const noexcept = 0;
  // Acknowledges all waiting events, and appends those that concern the device or its queues. Returns false if the
  // descriptor is of no more use.
  virtual bool read_async_events(std::vector<AsyncEvent>& events) = 0;
};

// What a device says about itself, whether or not the transport can use the device.
struct DeviceInfo {
  struct Address {
    unsigned index = 0;
    std::string text;
    std::string kind;
    // These three are set only on RoCE, where they decide whether a peer can be reached.
    bool is_link_local = false;
    bool is_foreign = false;
    bool is_roce_v1 = false;
  };
  struct Port {
    unsigned number = 0;
    bool is_active = false;
    std::string link;
    unsigned mtu = 0;  // both MTUs are 0 if they are not known
    unsigned largest_mtu = 0;
    std::vector<Address> addresses;
    bool is_limited_member = false;  // of the partition that comes first in the P_Key table
  };

  std::string sysfs_path;
  std::vector<std::pair<std::string, std::string>> facts;
  std::vector<Port> ports;
  bool reaches_itself = true;
  bool reports_port_states = true;
};

// libibverbs or liburma. It lives as long as the process, and any thread may call it.
class Library {
 public:
  // Throws Error, with the reason, in place of returning an empty list.
  virtual std::vector<std::string> device_names() = 0;
  virtual std::unique_ptr<Port> open(const DeviceSelector& selector, const TransportOptions& options) = 0;
  virtual DeviceInfo query(const std::string& name) = 0;
  // See Provider::describe().
  virtual std::string describe(std::string_view link_address) = 0;

 protected:
  ~Library() = default;
};

// The function that a module exports. The module makes its errors in the loader's category, so that they compare equal
// to the loader's Errc values.
using ModuleEntry = Library*(const std::error_category& errors);

}  // namespace cqpoll::detail::nic
