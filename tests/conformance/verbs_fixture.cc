#include "tests/conformance/verbs_fixture.h"

#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <random>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace cqpoll::test {
namespace {

using Clock = std::chrono::steady_clock;

// Verbs report failure either as an errno value or as -1 with errno set.
void check(int result, const char* call) {
  if (result != 0) throw std::system_error(result < 0 ? errno : result, std::generic_category(), call);
}

template <typename Object>
Object* created(Object* object, const char* call) {
  check(object == nullptr ? -1 : 0, call);
  return object;
}

Context open_first_device() {
  const std::unique_ptr<ibv_device*, decltype(&ibv_free_device_list)> list(
      created(ibv_get_device_list(nullptr), "ibv_get_device_list"), ibv_free_device_list);
  if (*list == nullptr) throw std::runtime_error("there is no RDMA device");
  return Context(created(ibv_open_device(*list), "ibv_open_device"));
}

ibv_send_wr to_work_request(Send& request) {
  ibv_send_wr wr{};
  wr.wr_id = request.id;
  wr.sg_list = request.local.data();
  wr.num_sge = static_cast<int>(request.local.size());
  wr.opcode = request.opcode;
  wr.send_flags = request.flags;
  wr.imm_data = request.immediate;
  wr.bind_mw = request.bind;
  if (request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr.wr.atomic = {request.remote.address, request.compare_add, request.swap, request.remote.rkey};
  } else if (request.to.ah != nullptr) {
    wr.wr.ud = request.to;
  } else {
    wr.wr.rdma = {request.remote.address, request.remote.rkey};
  }
  return wr;
}

ibv_recv_wr to_work_request(Receive& request) {
  return {request.id, nullptr, request.local.data(), static_cast<int>(request.local.size())};
}

template <typename Queue, typename Request, typename WorkRequest>
PostResult post_list(int (*post)(Queue*, WorkRequest*, WorkRequest**), Queue* queue, std::vector<Request>& requests) {
  std::vector<WorkRequest> list(requests.size());
  for (std::size_t i = 0; i < list.size(); ++i) {
    list[i] = to_work_request(requests[i]);
    if (i > 0) list[i - 1].next = &list[i];
  }
  WorkRequest* bad = nullptr;
  PostResult result{.error = post(queue, list.data(), &bad)};
  if (result.error != 0 && bad != nullptr) result.bad_index = static_cast<std::size_t>(bad - list.data());
  return result;
}

std::chrono::milliseconds time_until(Clock::time_point deadline) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::max(deadline - Clock::now(), Clock::duration::zero()));
}

}  // namespace

Bytes pattern(std::size_t size, std::uint32_t seed) {
  std::minstd_rand random(seed);
  Bytes bytes(size);
  for (auto& byte : bytes) byte = static_cast<std::uint8_t>(1 + random() % 255);
  return bytes;
}

Pages::Pages(std::size_t size)
    : data_(
          static_cast<std::uint8_t*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
      size_(size) {
  check(data_ == MAP_FAILED ? -1 : 0, "mmap");
}

Pages::~Pages() { munmap(data_, size_); }

Buffer::Buffer(std::size_t size, const BufferOptions& options)
    : pages_(size),
      base_(options.iova.value_or(reinterpret_cast<std::uintptr_t>(data()))),
      mr_(created(options.iova ? ibv_reg_mr_iova(options.pd, data(), size, base_, options.access)
                               : ibv_reg_mr(options.pd, data(), size, options.access),
                  "ibv_reg_mr")) {}

ibv_sge Buffer::sge(std::size_t offset, std::size_t length) const {
  return {base_ + offset, static_cast<std::uint32_t>(length), mr_->lkey};
}

Bytes Buffer::bytes(std::size_t offset, std::size_t length) const {
  return Bytes(data() + offset, data() + offset + length);
}

void Buffer::store(const Bytes& bytes, std::size_t offset) { std::copy(bytes.begin(), bytes.end(), data() + offset); }

std::uint64_t Buffer::word(std::size_t offset) const {
  std::uint64_t value = 0;
  std::memcpy(&value, data() + offset, sizeof value);
  return value;
}

void Buffer::store_word(std::uint64_t value, std::size_t offset) { std::memcpy(data() + offset, &value, sizeof value); }

Device::Device() : context_(open_first_device()) { add_pd(); }

ibv_device_attr Device::limits() const {
  ibv_device_attr attributes{};
  check(ibv_query_device(context(), &attributes), "ibv_query_device");
  return attributes;
}

ibv_port_attr Device::port() const {
  ibv_port_attr attributes{};
  check(ibv_query_port(context(), kPort, &attributes), "ibv_query_port");
  return attributes;
}

ibv_gid Device::gid() const {
  ibv_gid gid{};
  check(ibv_query_gid(context(), kPort, kGidIndex, &gid), "ibv_query_gid");
  return gid;
}

ibv_pd* Device::add_pd() { return pds_.emplace_back(created(ibv_alloc_pd(context()), "ibv_alloc_pd")).get(); }

Buffer& Device::add_buffer(std::size_t size, BufferOptions options) {
  if (options.pd == nullptr) options.pd = pd();
  return buffers_.emplace_back(size, options);
}

Channel Device::make_channel() const {
  return Channel(created(ibv_create_comp_channel(context()), "ibv_create_comp_channel"));
}

Cq Device::make_cq(int depth, ibv_comp_channel* channel, void* cq_context) const {
  return Cq(created(ibv_create_cq(context(), depth, cq_context, channel, 0), "ibv_create_cq"));
}

Ah Device::make_ah() const {
  ibv_ah_attr address{.grh = {.dgid = gid(), .sgid_index = kGidIndex, .hop_limit = 1},
                      .dlid = port().lid,
                      .is_global = 1,
                      .port_num = kPort};
  return Ah(created(ibv_create_ah(pd(), &address), "ibv_create_ah"));
}

Srq Device::make_srq(std::uint32_t depth, std::uint32_t max_sge) const {
  ibv_srq_init_attr init{};
  init.attr.max_wr = depth;
  init.attr.max_sge = max_sge;
  return Srq(created(ibv_create_srq(pd(), &init), "ibv_create_srq"));
}

std::optional<ibv_async_event> Device::async_event(ibv_event_type type, std::chrono::milliseconds wait) const {
  const auto deadline = Clock::now() + wait;
  while (readable(context()->async_fd, time_until(deadline))) {
    ibv_async_event event{};
    check(ibv_get_async_event(context(), &event), "ibv_get_async_event");
    ibv_ack_async_event(&event);
    if (event.event_type == type) return event;
  }
  return std::nullopt;
}

PostResult try_send(ibv_qp* qp, std::vector<Send> requests) { return post_list(ibv_post_send, qp, requests); }

PostResult try_receive(ibv_qp* qp, std::vector<Receive> requests) { return post_list(ibv_post_recv, qp, requests); }

PostResult try_receive(ibv_srq* srq, std::vector<Receive> requests) {
  return post_list(ibv_post_srq_recv, srq, requests);
}

void post_receive(ibv_srq* srq, const Receive& request) {
  check(try_receive(srq, {request}).error, "ibv_post_srq_recv");
}

bool eventually(const std::function<bool()>& condition, std::chrono::milliseconds wait) {
  const auto deadline = Clock::now() + wait;
  for (;;) {
    // The clock is read first, so that a thread that was descheduled past the deadline gets one more look.
    const bool late = Clock::now() >= deadline;
    if (condition()) return true;
    if (late) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

bool readable(int fd, std::chrono::milliseconds wait) {
  const auto deadline = Clock::now() + wait;
  pollfd watch{.fd = fd, .events = POLLIN, .revents = 0};
  while (poll(&watch, 1, static_cast<int>(time_until(deadline).count())) < 0) {
    if (errno != EINTR) check(-1, "poll");
  }
  return (watch.revents & POLLIN) != 0;
}

std::optional<ibv_wc> try_completion(ibv_cq* cq, std::chrono::milliseconds wait) {
  ibv_wc completion{};
  const auto polled = [&] {
    const int count = ibv_poll_cq(cq, 1, &completion);
    if (count < 0) throw std::runtime_error("ibv_poll_cq failed");
    return count > 0;
  };
  if (!eventually(polled, wait)) return std::nullopt;
  return completion;
}

ibv_wc next_completion(ibv_cq* cq) {
  const auto completion = try_completion(cq, kDeadline);
  if (!completion) throw std::runtime_error("no completion came");
  return *completion;
}

testing::AssertionResult completes(ibv_cq* cq, std::uint64_t id, ibv_wc_status status) {
  const auto completion = try_completion(cq, kDeadline);
  if (!completion) return testing::AssertionFailure() << "request " << id << " never completed";
  if (completion->wr_id == id && completion->status == status) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected request " << id << " with \"" << ibv_wc_status_str(status)
                                     << "\", got request " << completion->wr_id << " with \""
                                     << ibv_wc_status_str(completion->status) << '"';
}

ibv_cq* cq_event(ibv_comp_channel* channel, std::chrono::milliseconds wait) {
  if (!readable(channel->fd, wait)) return nullptr;
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  check(ibv_get_cq_event(channel, &cq, &cq_context), "ibv_get_cq_event");
  ibv_ack_cq_events(cq, 1);
  return cq;
}

Endpoint::Endpoint(const Device& device, const QpOptions& options) : options_(options) {
  // A device may round a work queue up, so leave room.
  const auto make_cq = [&](std::uint32_t queue_depth) {
    return device.make_cq(static_cast<int>(4 * queue_depth + 16), options.channel);
  };
  if (options_.send_cq == nullptr) {
    own_send_cq_ = make_cq(options.cap.max_send_wr);
    options_.send_cq = own_send_cq_.get();
  }
  if (options_.recv_cq == nullptr) {
    own_recv_cq_ = make_cq(options.cap.max_recv_wr);
    options_.recv_cq = own_recv_cq_.get();
  }
  ibv_qp_init_attr_ex init{};
  init.send_cq = send_cq();
  init.recv_cq = recv_cq();
  init.srq = options.srq;
  init.cap = options.cap;
  init.qp_type = options.type;
  init.pd = options.pd != nullptr ? options.pd : device.pd();
  init.send_ops_flags = options.builders;
  init.comp_mask = IBV_QP_INIT_ATTR_PD | (options.builders != 0 ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
  init.sq_sig_all = options.signal_all ? 1 : 0;
  qp_.reset(created(ibv_create_qp_ex(device.context(), &init), "ibv_create_qp"));
  options_.cap = init.cap;
  address_ = {device.gid(), device.port().lid, qp_->qp_num, options.first_psn};
}

ibv_qp_state Endpoint::state() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr init{};
  check(ibv_query_qp(qp(), &attributes, IBV_QP_STATE, &init), "ibv_query_qp");
  return attributes.qp_state;
}

Transition Endpoint::transition(ibv_qp_state state, const Address& peer) const {
  Transition step{.mask = IBV_QP_STATE};
  ibv_qp_attr& attributes = step.attributes;
  attributes.qp_state = state;
  if (state == IBV_QPS_INIT) {
    step.mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    attributes.port_num = kPort;
    attributes.qp_access_flags = options_.access;
  } else if (state == IBV_QPS_RTR) {
    step.mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                 IBV_QP_MIN_RNR_TIMER;
    attributes.ah_attr.is_global = 1;
    attributes.ah_attr.grh.dgid = peer.gid;
    attributes.ah_attr.grh.sgid_index = kGidIndex;
    attributes.ah_attr.grh.hop_limit = 1;
    attributes.ah_attr.dlid = peer.lid;
    attributes.ah_attr.port_num = kPort;
    attributes.path_mtu = options_.mtu;
    attributes.dest_qp_num = peer.qp_number;
    attributes.rq_psn = peer.first_psn;
    attributes.max_dest_rd_atomic = options_.reads_in_flight;
    attributes.min_rnr_timer = options_.min_rnr_timer;
  } else if (state == IBV_QPS_RTS) {
    step.mask |= IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    attributes.sq_psn = options_.first_psn;
    attributes.timeout = options_.timeout;
    attributes.retry_cnt = options_.retry_count;
    attributes.rnr_retry = options_.rnr_retry;
    attributes.max_rd_atomic = options_.reads_in_flight;
  }
  constexpr int kOfUd = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_SQ_PSN;
  constexpr int kOfUc = kOfUd | IBV_QP_ACCESS_FLAGS | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  attributes.qkey = kQkey;
  if (options_.type == IBV_QPT_UC) step.mask &= kOfUc;
  if (options_.type == IBV_QPT_UD) step.mask = (step.mask & kOfUd) | (state == IBV_QPS_INIT ? IBV_QP_QKEY : 0);
  return step;
}

int Endpoint::try_modify(Transition transition) { return ibv_modify_qp(qp(), &transition.attributes, transition.mask); }

void Endpoint::enter(ibv_qp_state state, const Address& peer) {
  check(try_modify(transition(state, peer)), "ibv_modify_qp");
}

void Endpoint::connect(const Address& peer, ibv_qp_state last) {
  for (const auto state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR}) {
    if (state <= last) enter(state, peer);
  }
}

void Endpoint::send(const Send& request) { check(try_send(qp(), {request}).error, "ibv_post_send"); }

void Endpoint::receive(const Receive& request) { check(try_receive(qp(), {request}).error, "ibv_post_recv"); }

ibv_wc_status Endpoint::run(const Send& request) {
  send(request);
  const ibv_wc completion = next_completion(send_cq());
  EXPECT_EQ(completion.wr_id, request.id);
  EXPECT_EQ(completion.qp_num, address_.qp_number);
  return completion.status;
}

bool fails(const Endpoint& endpoint) {
  return eventually([&] { return endpoint.state() == IBV_QPS_ERR; });
}

Pair::Pair(const Device& device, const QpOptions& for_a, const QpOptions& for_b) : a(device, for_a), b(device, for_b) {
  a.connect(b.address());
  b.connect(a.address());
}

}  // namespace cqpoll::test
