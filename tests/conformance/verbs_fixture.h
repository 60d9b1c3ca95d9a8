// Building blocks for tests in plain verbs. They know nothing of the device underneath.
//
// Suites named Misuse... break the rules of verbs on purpose, and so are left out of strict runs.
// A helper that cannot do its job throws, which fails the running test. The try_ forms return the error instead.
#pragma once

#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <vector>

inline void PrintTo(ibv_wc_status status, std::ostream* out) { *out << ibv_wc_status_str(status); }

namespace cqpoll::test {

inline constexpr std::uint8_t kPort = 1;
inline constexpr std::uint8_t kGidIndex = 1;
inline constexpr std::uint32_t kQkey = 0x1234'5678;
inline constexpr unsigned kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
inline constexpr unsigned kFullAccess = IBV_ACCESS_LOCAL_WRITE | kRemoteAccess;

// Only guards against a hang: no passing test waits this long.
inline constexpr std::chrono::milliseconds kDeadline{10'000};
// How long to watch for something that must not happen, where no later completion can prove it.
inline constexpr std::chrono::milliseconds kBriefly{50};

template <typename Object, int (*Destroy)(Object*)>
struct Destroyer {
  void operator()(Object* object) const { EXPECT_EQ(Destroy(object), 0) << "a verbs object could not be destroyed"; }
};
template <typename Object, int (*Destroy)(Object*)>
using Handle = std::unique_ptr<Object, Destroyer<Object, Destroy>>;

using Context = Handle<ibv_context, ibv_close_device>;
using Pd = Handle<ibv_pd, ibv_dealloc_pd>;
using Mr = Handle<ibv_mr, ibv_dereg_mr>;
using Channel = Handle<ibv_comp_channel, ibv_destroy_comp_channel>;
using Cq = Handle<ibv_cq, ibv_destroy_cq>;
using Srq = Handle<ibv_srq, ibv_destroy_srq>;
using Ah = Handle<ibv_ah, ibv_destroy_ah>;
using Qp = Handle<ibv_qp, ibv_destroy_qp>;

using Bytes = std::vector<std::uint8_t>;

// Bytes that are never zero and have no short period, so that a missing or misplaced piece shows.
Bytes pattern(std::size_t size, std::uint32_t seed = 1);

// Zeroed, page-aligned memory.
class Pages {
 public:
  explicit Pages(std::size_t size);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::uint8_t* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  std::uint8_t* data_;
  std::size_t size_;
};

struct Remote {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
};

struct BufferOptions {
  unsigned access = kFullAccess;
  ibv_pd* pd = nullptr;                 // null: the device's own
  std::optional<std::uint64_t> iova{};  // the address of the first byte in work requests
};

// Registered memory. sge() and remote() check no bounds, so that a test can step over them.
class Buffer {
 public:
  Buffer(std::size_t size, const BufferOptions& options);

  ibv_mr* mr() const { return mr_.get(); }
  std::uint8_t* data() const { return pages_.data(); }
  std::size_t size() const { return pages_.size(); }

  ibv_sge sge() const { return sge(0, size()); }
  ibv_sge sge(std::size_t offset, std::size_t length) const;
  Remote remote(std::size_t offset = 0) const { return {base_ + offset, mr_->rkey}; }

  Bytes bytes() const { return bytes(0, size()); }
  Bytes bytes(std::size_t offset, std::size_t length) const;
  void store(const Bytes& bytes, std::size_t offset = 0);
  std::uint64_t word(std::size_t offset = 0) const;
  void store_word(std::uint64_t value, std::size_t offset = 0);

  // The memory stays mapped.
  void deregister() { mr_.reset(); }

 private:
  Pages pages_;
  std::uint64_t base_;
  Mr mr_;
};

// The first device in the list, opened, with a protection domain. It must outlive whatever is made from it.
class Device {
 public:
  Device();

  ibv_context* context() const { return context_.get(); }
  ibv_pd* pd() const { return pds_.front().get(); }
  ibv_device_attr limits() const;
  ibv_port_attr port() const;
  ibv_gid gid() const;

  // The device keeps these two, so they outlive every QP and SRQ whatever the order of declaration.
  ibv_pd* add_pd();
  Buffer& add_buffer(std::size_t size, BufferOptions options = {});

  Channel make_channel() const;
  Cq make_cq(int depth, ibv_comp_channel* channel = nullptr, void* cq_context = nullptr) const;
  // To this device's own port.
  Ah make_ah() const;
  Srq make_srq(std::uint32_t depth, std::uint32_t max_sge = 1) const;

  // The next async event of this type, already acknowledged. Events of other types are dropped on the way.
  std::optional<ibv_async_event> async_event(ibv_event_type type, std::chrono::milliseconds wait = kDeadline) const;

 private:
  Context context_;
  std::vector<Pd> pds_;
  std::deque<Buffer> buffers_;
};

struct Send {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  std::uint64_t id = 0;
  std::vector<ibv_sge> local{};
  Remote remote{};
  unsigned flags = IBV_SEND_SIGNALED;
  std::uint32_t immediate = 0;
  std::uint64_t compare_add = 0;
  std::uint64_t swap = 0;
  decltype(ibv_send_wr{}.wr.ud) to{};
  decltype(ibv_send_wr::bind_mw) bind{};
};

struct Receive {
  std::uint64_t id = 0;
  std::vector<ibv_sge> local{};
};

struct PostResult {
  int error = 0;
  std::optional<std::size_t> bad_index{};  // where bad_wr pointed, after an error
};

// Each posts its requests as one linked list.
PostResult try_send(ibv_qp* qp, std::vector<Send> requests);
PostResult try_receive(ibv_qp* qp, std::vector<Receive> requests);
PostResult try_receive(ibv_srq* srq, std::vector<Receive> requests);
void post_receive(ibv_srq* srq, const Receive& request);

// Returns whether `condition` came to hold in time.
bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds wait = kDeadline);
bool readable(int fd, std::chrono::milliseconds wait = kDeadline);

std::optional<ibv_wc> try_completion(ibv_cq* cq, std::chrono::milliseconds wait = {});
ibv_wc next_completion(ibv_cq* cq);
// Takes the next completion and says whether it is the expected one.
testing::AssertionResult completes(ibv_cq* cq, std::uint64_t id, ibv_wc_status status = IBV_WC_SUCCESS);
// The CQ of the next completion event, already acknowledged; null if none comes.
ibv_cq* cq_event(ibv_comp_channel* channel, std::chrono::milliseconds wait = kDeadline);

struct QpOptions {
  ibv_qp_cap cap{.max_send_wr = 64, .max_recv_wr = 64, .max_send_sge = 4, .max_recv_sge = 4, .max_inline_data = 64};
  bool signal_all = false;
  ibv_pd* pd = nullptr;  // null: the device's own
  ibv_srq* srq = nullptr;
  ibv_cq* send_cq = nullptr;  // null: the endpoint makes one that cannot overrun
  ibv_cq* recv_cq = nullptr;
  ibv_comp_channel* channel = nullptr;  // for the CQs that the endpoint makes
  unsigned access = kRemoteAccess;
  ibv_mtu mtu = IBV_MTU_1024;
  std::uint8_t timeout = 18;  // 4.096 us * 2^18 is about a second, so a busy machine does not look like a dead peer
  std::uint8_t retry_count = 6;
  std::uint8_t rnr_retry = 7;       // for ever
  std::uint8_t min_rnr_timer = 12;  // 0.64 ms
  std::uint8_t reads_in_flight = 4;
  std::uint32_t first_psn = 0xfffff0;  // wraps within the first few messages
  ibv_qp_type type = IBV_QPT_RC;
  std::uint64_t builders = 0;  // send_ops_flags
};

// Gives up on a silent peer within milliseconds.
inline constexpr QpOptions kImpatient{.timeout = 10, .retry_count = 2};

// What a peer needs in order to connect. It can be copied to another process as bytes.
struct Address {
  ibv_gid gid{};
  std::uint16_t lid = 0;
  std::uint32_t qp_number = 0;
  std::uint32_t first_psn = 0;
};

struct Transition {
  ibv_qp_attr attributes{};
  int mask = 0;
};

// A queue pair and its CQs. It starts in RESET.
class Endpoint {
 public:
  explicit Endpoint(const Device& device, const QpOptions& options = {});

  ibv_qp* qp() const { return qp_.get(); }
  ibv_cq* send_cq() const { return options_.send_cq; }
  ibv_cq* recv_cq() const { return options_.recv_cq; }
  const ibv_qp_cap& granted() const { return options_.cap; }
  const Address& address() const { return address_; }
  ibv_qp_state state() const;

  // A valid request to enter `state`, with the required attributes and no others.
  Transition transition(ibv_qp_state state, const Address& peer = {}) const;
  int try_modify(Transition transition);
  void enter(ibv_qp_state state, const Address& peer = {});
  // From RESET through each state up to `last`.
  void connect(const Address& peer, ibv_qp_state last = IBV_QPS_RTS);
  // The CQs stay.
  void destroy_qp() { qp_.reset(); }

  void send(const Send& request);
  void receive(const Receive& request = {});
  // Posts one signalled request, with no other outstanding, and waits for its status.
  ibv_wc_status run(const Send& request);

 private:
  QpOptions options_;
  Address address_;
  Cq own_send_cq_;
  Cq own_recv_cq_;
  Qp qp_;
};

// Waits for the error state, which a QP may enter a little after the completion that reports the cause.
bool fails(const Endpoint& endpoint);

struct Pair {
  // Connects the two ends to each other.
  explicit Pair(const Device& device, const QpOptions& for_a = {}, const QpOptions& for_b = {});

  Endpoint a;
  Endpoint b;
};

// What most tests start from: `source` holds a pattern and `sink` holds zeros.
struct VerbsTest : testing::Test {
  static constexpr std::size_t kSize = 8192;

  VerbsTest() { source.store(pattern(kSize)); }

  Device device;
  Buffer& source = device.add_buffer(kSize);
  Buffer& sink = device.add_buffer(kSize);
};

}  // namespace cqpoll::test
