#include "transport/backends/rdma/verbs/verbs_port.h"

#include <algorithm>
#include <mutex>

#include "transport/backends/rdma/verbs/driver_faults.h"
#include "transport/backends/rdma/verbs/gid_paths.h"
#include "transport/backends/rdma/verbs/verbs_queue_pair.h"
#include "transport/backends/rdma/verbs/verbs_queues.h"

namespace cqpoll::detail {
namespace {

using nic::AsyncEvent;

class VerbsMemoryRegion final : public nic::MemoryRegion {
 public:
  VerbsMemoryRegion(ibv_pd* pd, const MemoryRange& range, std::optional<Access> remote, unsigned more_flags = 0)
      : mr_(range.is_on_gpu
                ? register_gpu_memory(pd, range, flags_for(remote))
                : made_by("ibv_reg_mr", register_bytes(pd, range.bytes, remote, more_flags), range.bytes.size())),
        is_remote_(remote.has_value()) {}

  MemoryKey key() const noexcept override { return is_remote_ ? mr_->rkey : mr_->lkey; }

 private:
  // Pages that cannot be pinned for writing can still be sent.
  static ibv_mr* register_bytes(ibv_pd* pd, std::span<std::byte> bytes, std::optional<Access> remote,
                                unsigned more_flags) {
    ibv_mr* mr = ibv_reg_mr(pd, bytes.data(), bytes.size(), flags_for(remote) | more_flags);
    return mr == nullptr && errno == EFAULT && !remote ? ibv_reg_mr(pd, bytes.data(), bytes.size(), 0) : mr;
  }

  static ibv_mr* register_gpu_memory(ibv_pd* pd, const MemoryRange& range, unsigned flags) {
    const auto start = reinterpret_cast<std::uintptr_t>(range.bytes.data());
    const bool is_dma_buf = range.dma_buf >= 0;
    ibv_mr* mr = is_dma_buf
                     ? ibv_reg_dmabuf_mr(pd, start, range.bytes.size(), start, range.dma_buf, static_cast<int>(flags))
                     : ibv_reg_mr(pd, range.bytes.data(), range.bytes.size(), flags);
    if (mr != nullptr) return mr;
    throw Error(Errc::device_failure,
                is_dma_buf
                    ? nic::describe_failure("ibv_reg_dmabuf_mr", errno, 0) +
                          "; it needs Linux 5.12, a driver that takes dma-bufs, and a range inside the dma-buf"
                    : nic::describe_failure("ibv_reg_mr", errno, 0) +
                          "; a GPU's pointer needs a peer-memory module such as nvidia-peermem, or give a dma-buf");
  }

  static unsigned flags_for(std::optional<Access> remote) {
    unsigned flags = remote == Access::read ? 0 : IBV_ACCESS_LOCAL_WRITE;
    if (remote && remote != Access::write) flags |= IBV_ACCESS_REMOTE_READ;
    if (remote && remote != Access::read) flags |= IBV_ACCESS_REMOTE_WRITE;
    return flags;
  }

  const MrHandle mr_;
  const bool is_remote_;
};

std::optional<AsyncEvent> translate_event(const ibv_async_event& event, int port) {
  const char* description = ibv_event_type_str(event.event_type);
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return AsyncEvent{AsyncEvent::Kind::qp_failed, description, event.element.qp->qp_context,
                        event.element.qp->qp_num};
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return AsyncEvent{AsyncEvent::Kind::last_wqe_reached, description, event.element.qp->qp_context,
                        event.element.qp->qp_num};
    case IBV_EVENT_CQ_ERR: return AsyncEvent{AsyncEvent::Kind::cq_failed, description, event.element.cq};
    case IBV_EVENT_SRQ_ERR: return AsyncEvent{AsyncEvent::Kind::srq_failed, description, event.element.srq};
    case IBV_EVENT_DEVICE_FATAL: return AsyncEvent{AsyncEvent::Kind::device_fatal, description};
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
      if (event.element.port_num != port) return std::nullopt;
      return AsyncEvent{event.event_type == IBV_EVENT_PORT_ERR ? AsyncEvent::Kind::port_down
                                                               : AsyncEvent::Kind::port_up};
    default: return std::nullopt;
  }
}

// Owns the protection domain that all of the port's objects are in.
class VerbsPort final : public nic::Port {
 public:
  VerbsPort(const nic::DeviceSelector& selector, TransportOptions options)
      : options_(std::move(options)),
        port_(choose_port(selector, options_.fabric.pkey)),
        latest_(std::make_shared<ChosenPort>(port_)),
        pd_(made_by("ibv_alloc_pd", ibv_alloc_pd(context()))) {
    make_nonblocking(context()->async_fd);
  }

  unsigned number() const noexcept override { return port_.number; }
  std::string sysfs_path() const override { return context()->device->ibdev_path; }
  const void* device() const noexcept override { return context()->device; }

  nic::PortLimits limits() const noexcept override {
    const auto size = [](int limit) { return static_cast<std::size_t>(std::max(limit, 0)); };
    const ibv_device_attr& device = port_.device;
    return {.completions = size(device.max_cqe),
            .sends = size(device.max_qp_wr - 1),  // one entry is kept for the drain's marker
            .own_receives = size(device.max_qp_wr),
            .shared_receives =
                device.max_srq != 0 && DriverFaults::of(device).can_share_receives() ? size(device.max_srq_wr) : 0,
            .flushes_receives = true};
  }

  Error failure_of(int status) const override {
    const std::string cause = ibv_wc_status_str(static_cast<ibv_wc_status>(status));
    switch (status) {
      case IBV_WC_WR_FLUSH_ERR: return {};
      case IBV_WC_RETRY_EXC_ERR: return {Errc::peer_lost, cause + nic::kNoAcknowledgement};
      case IBV_WC_REM_ACCESS_ERR: return {Errc::access_denied, cause + "; has the peer revoked that memory?"};
      default: return {Errc::device_failure, cause};
    }
  }

  std::unique_ptr<nic::MemoryRegion> register_memory(const MemoryRange& range, std::optional<Access> remote) override {
    return std::make_unique<VerbsMemoryRegion>(pd_.get(), range, remote);
  }

  // A driver that has no relaxed ordering ignores the flag.
  std::unique_ptr<nic::MemoryRegion> register_pool(std::span<std::byte> bytes) override {
    const unsigned ordering = options_.fabric.relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0;
    return std::make_unique<VerbsMemoryRegion>(pd_.get(), MemoryRange{bytes}, std::nullopt, ordering);
  }

  std::vector<nic::DeviceSelector> choices(const nic::DeviceSelector& wanted) const override {
    std::vector<nic::DeviceSelector> ports;
    for (unsigned each = 1; each <= port_.device.phys_port_cnt; ++each) {
      // A NIC in switchdev mode has a further port for each of its representors.
      constexpr unsigned kMostCabledPorts = 4;
      if (wanted.port ? wanted.port == each : each <= kMostCabledPorts || each == number())
        ports.push_back({wanted.name, each, wanted.address_index});
    }
    return ports;
  }
  bool is_bound_to_address() const noexcept override { return port_.wanted_gid.has_value(); }

  // True only on an old kernel, if it was too late for ibv_fork_init().
  bool needs_dontfork() const noexcept override { return ibv_is_fork_initialized() == IBV_FORK_DISABLED; }

  unsigned address_index() const override { return latest()->gids.front().index; }
  std::string explain() const override {
    const std::shared_ptr<const ChosenPort> port = latest();
    const Gid& gid = port->gids.front();
    const std::string by_itself =
        port->is_ethernet() ? "the best in the table: " + gid.describe() : "InfiniBand routes by LID";
    return "GID " + std::to_string(gid.index) + " = " + nic::address_text(gid.address) + " (" +
           (port->wanted_gid ? "as asked" : by_itself) + ")" +
           (port->skipped_ports.empty() ? "" : "; " + port->skipped_ports);
  }

  void refresh() override {
    auto refreshed = std::make_shared<ChosenPort>(*latest());
    refreshed->refresh();
    const std::lock_guard lock(mutex_);
    latest_ = std::move(refreshed);
  }
  std::vector<Path> paths_to(const Destination& destination) const override {
    return gid_paths(*latest(), destination);
  }

  std::unique_ptr<nic::CompletionChannel> make_channel() override { return std::make_unique<VerbsChannel>(context()); }

  std::unique_ptr<nic::CompletionQueue> make_completion_queue(nic::CompletionChannel& channel,
                                                              std::size_t size) override {
    return std::make_unique<VerbsCompletionQueue>(static_cast<VerbsChannel&>(channel), size);
  }

  std::unique_ptr<nic::ReceiveQueue> make_shared_receive_queue(std::size_t depth) override {
    return std::make_unique<VerbsReceiveQueue>(pd_.get(), depth);
  }

  std::unique_ptr<nic::QueuePair> make_queue_pair(const nic::QueuePair::Config& config) override {
    return std::make_unique<VerbsQueuePair>(latest(), pd_.get(), options_, config);
  }

  int event_descriptor() const noexcept override { return context()->async_fd; }

  // An object cannot be destroyed while an event about it is unacknowledged. So each event's object is read before the
  // event is acknowledged.
  bool read_async_events(std::vector<AsyncEvent>& events) override {
    for (;;) {
      ibv_async_event event{};
      if (ibv_get_async_event(context(), &event) != 0) return errno == EAGAIN || errno == EINTR;
      const std::optional<AsyncEvent> translated = translate_event(event, port_.number);
      ibv_ack_async_event(&event);
      if (translated) events.push_back(*translated);
    }
  }

 private:
  ibv_context* context() const { return port_.context.get(); }

  std::shared_ptr<const ChosenPort> latest() const {
    const std::lock_guard lock(mutex_);
    return latest_;
  }

  const TransportOptions options_;
  const ChosenPort port_;  // as it was when it was opened
  // refresh() replaces the whole description, so that a QP which is being set up on another thread keeps its own.
  mutable std::mutex mutex_;
  std::shared_ptr<const ChosenPort> latest_;
  const PdHandle pd_;
};

class VerbsLibrary final : public nic::Library {
 public:
  std::vector<std::string> device_names() override { return verbs_device_names(); }
  std::unique_ptr<nic::Port> open(const nic::DeviceSelector& selector, const TransportOptions& options) override {
    return std::make_unique<VerbsPort>(selector, options);
  }
  nic::DeviceInfo query(const std::string& name) override { return query_device_info(name); }
  std::string describe(std::string_view link_address) override { return VerbsAddress::parse(link_address).describe(); }
};

}  // namespace

nic::Library& verbs_library() {
  static constinit VerbsLibrary library;
  return library;
}

}  // namespace cqpoll::detail
