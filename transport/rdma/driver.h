#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/transport.h"
#include "transport/packet.h"

// What differs between verbs and URMA: making, posting to and polling the device's objects. Buffers, room and
// bookkeeping are above this, written once. A driver may be a module of its own, so it links nothing of the transport.
//
// Objects are made and destroyed off the poller, each before what it was made from. Calls that make them throw Error.
namespace cqpoll::detail::driver {

// A failed completion promises little more than its id, so that says what the request was.
struct WorkId {
  enum class Kind : std::uint16_t {
    shared_receive,
    own_receive,
    send,
    marker,         // of a flush
    device_marker,  // the same, but no request's, so `link` means nothing
  };

  std::uint32_t value;  // a shared receive's slot, or a request's number
  Kind kind;
  std::uint16_t link;  // tells a link from an earlier one whose pair had the same number
};

struct Completion {
  WorkId id;
  std::uint32_t pair;
  std::uint32_t length;  // of a receive
  int status;            // 0, or for Port::failure_of()
};

struct Receive {
  WorkId id;
  std::byte* data;
  std::uint32_t length;
  MemoryKey key;
};

// An asynchronous event.
struct News {
  enum class Kind : std::uint8_t {
    device_died,
    queue_failed,
    receives_failed,
    pair_failed,
    last_receive,
    pair_drained,  // these two: the outcome of a slow Pair::shut_down()
    pair_lost,
  };

  Kind kind = Kind::device_died;
  const char* words = "";
  const void* subject = nullptr;  // only to be compared with an identity(), as the object may be gone
  std::uint32_t pair = 0;
};

class Registration {
 public:
  virtual ~Registration() = default;
  // Remote if it was registered with an access, and otherwise local.
  virtual MemoryKey key() const noexcept = 0;
};

class Channel {
 public:
  virtual ~Channel() = default;
  virtual int descriptor() const noexcept = 0;
  // Reads and acknowledges all. Returns false if the channel is broken.
  virtual bool consume_events() noexcept = 0;
};

class CompletionQueue {
 public:
  static constexpr std::size_t kMaxBatch = 64;
  enum class Arming : std::uint8_t { armed, poll_first, broken };

  virtual ~CompletionQueue() = default;
  virtual const void* identity() const noexcept = 0;
  // 0 only if it is empty; negative if it is broken.
  virtual int poll(std::span<Completion> completions) noexcept = 0;
  virtual Arming arm() noexcept = 0;
};

class ReceiveQueue {
 public:
  static constexpr std::size_t kMaxBatch = 16;

  virtual ~ReceiveQueue() = default;
  virtual const void* identity() const noexcept = 0;
  // Returns how many it took. If that is not all, `failure` says why.
  virtual std::size_t post(std::span<const Receive> receives, Error& failure) noexcept = 0;
};

// A queue pair or a jetty.
class Pair {
 public:
  // What a pair may add to its completion queue beyond one completion for each request.
  static constexpr std::uint32_t kMaxMarkers = 2;

  struct Parts {
    CompletionQueue& completions;
    ReceiveQueue* shared_receives;
    std::uint32_t own_receives;  // otherwise
    std::uint32_t send_depth;
    std::uint32_t max_segments;  // unless the device has fewer
    std::uintptr_t identity;     // never the same for two pairs, unlike a number or an address
    std::chrono::nanoseconds peer_timeout;

    std::uint16_t serial() const { return static_cast<std::uint16_t>(identity); }
  };

  enum class Flush : std::uint8_t {
    under_way,
    flushed,   // all that had arrived has been reported, but the device may yet take a shared receive
    drained,   // and it will not
    hopeless,  // no more completions will come
  };

  virtual ~Pair() = default;

  virtual std::uint32_t number() const noexcept = 0;
  virtual std::string address() const = 0;
  // The peer's bytes are not trusted. The limits are those of the two devices alone.
  virtual LinkLimits connect(std::string_view peer_address) = 0;

  // The rest: on the poller. If a post returns false, refusal() says why.
  virtual bool post(std::span<const Packet> packets) noexcept = 0;
  virtual bool post_small(const SmallPacket& packet) noexcept = 0;
  virtual bool post_transfer(const Transfer& transfer) noexcept = 0;
  virtual bool post_receive(const Receive& receive) noexcept = 0;
  virtual Error refusal() const = 0;

  // Each returns how far the flush has come.
  virtual Flush shut_down() noexcept = 0;
  virtual Flush on_marker() noexcept = 0;
  virtual Flush on_last_receive() noexcept { return Flush::under_way; }
};

struct PortLimits {
  std::size_t completions = 0;
  std::size_t sends = 0;
  std::size_t own_receives = 0;
  std::size_t shared_receives = 0;  // 0: it has no shared queue
  bool flushes_receives = false;    // a pair's unused receives complete when it is shut down
  bool shuts_down_slowly = false;   // Pair::shut_down() may wait for a dead peer, so it is called off the poller
};

// One opened port. On the background poller, unless noted.
class Port {
 public:
  virtual ~Port() = default;

  // Any thread.
  virtual unsigned number() const noexcept = 0;
  virtual std::string sysfs_path() const = 0;
  // The same for each opening of one device.
  virtual const void* device() const noexcept = 0;
  virtual PortLimits limits() const noexcept = 0;
  // No error for a request that was only flushed.
  virtual Error failure_of(int status) const = 0;
  // Null if the device cannot give peers these rights to these bytes, and no more.
  virtual std::unique_ptr<Registration> register_memory(std::span<std::byte> bytes, std::optional<Access> remote) = 0;
  // Whether a fork would leave the device writing to pages that have become the child's.
  virtual bool fears_fork() const noexcept = 0;

  virtual unsigned address_index() const = 0;
  // The port and address that it uses, and why.
  virtual std::string explain() const = 0;
  // Throws Error unless it can take a new pair now: std::errc::no_such_device or io_error if it never will.
  virtual void refresh() = 0;
  // Higher for a peer on the same subnet; negative for one that it cannot reach.
  virtual int affinity(std::string_view peer_address) const = 0;

  virtual std::unique_ptr<Channel> make_channel() = 0;
  virtual std::unique_ptr<CompletionQueue> make_completion_queue(Channel& channel, std::size_t size) = 0;
  virtual std::unique_ptr<ReceiveQueue> make_receive_queue(CompletionQueue& first, std::size_t depth) = 0;
  virtual std::unique_ptr<Pair> make_pair(const Pair::Parts& parts) = 0;

  virtual int event_descriptor() const noexcept = 0;
  // Adds the events that concern a queue or a pair, having acknowledged all. Returns false if the descriptor is of no
  // more use.
  virtual bool read_news(std::vector<News>& news) = 0;
};

struct Wish {
  std::string name;
  std::optional<unsigned> port;
  std::optional<unsigned> address_index;  // of a GID or an EID
};

// What a device says about itself, whether or not it is of use.
struct Survey {
  struct Address {
    unsigned index = 0;
    std::string text;
    std::string kind;
    bool is_link_local = false;  // these three: where that matters, which is on RoCE
    bool is_foreign = false;
    bool is_roce_v1 = false;
  };
  struct Port {
    unsigned number = 0;
    bool is_active = false;
    std::string link;
    unsigned mtu = 0;  // like the next, 0 if it is not known
    unsigned largest_mtu = 0;
    std::vector<Address> addresses;
  };

  std::string sysfs_path;
  std::vector<std::pair<std::string, std::string>> facts;
  std::vector<Port> ports;
  bool reaches_itself = true;
};

// Lives as long as the process. Any thread.
class Driver {
 public:
  // Never none: it throws Error, saying why.
  virtual std::vector<std::string> device_names() = 0;
  virtual std::unique_ptr<Port> open(const Wish& wish) = 0;
  virtual Survey survey(const std::string& name) = 0;

 protected:
  ~Driver() = default;
};

// What a module exports. Its errors are to be of the caller's category, which is also what Errc's values mean.
using ModuleEntry = Driver*(const std::error_category& errors);

}  // namespace cqpoll::detail::driver
