#include "transport/verbs/verbs_device.h"

#include <arpa/inet.h>
#include <sys/mman.h>

#include <algorithm>

#include "runtime/log.h"
#include "runtime/process.h"
#include "runtime/verbs_channel.h"
#include "transport/random.h"
#include "transport/verbs/verbs_link.h"
#include "transport/wire.h"

namespace cqpoll::detail {
namespace {

class VerbsMemory final : public DeviceMemory {
 public:
  VerbsMemory(std::shared_ptr<VerbsDevice> device, std::span<std::byte> bytes, unsigned access, bool is_remote)
      : device_(std::move(device)),
        mr_(made_by("ibv_reg_mr", ibv_reg_mr(device_->pd(), bytes.data(), bytes.size(), access), bytes.size())),
        key_(is_remote ? mr_->rkey : mr_->lkey) {}
  std::uint32_t key() const noexcept override { return key_; }

 private:
  const std::shared_ptr<VerbsDevice> device_;
  const MrHandle mr_;
  const std::uint32_t key_;
};

std::string describe(const std::string& name, const ChosenPort& port) {
  std::array<char, INET6_ADDRSTRLEN> gid{};
  ::inet_ntop(AF_INET6, port.gid.gid.raw, gid.data(), gid.size());
  return name + " port " + std::to_string(port.number) + " (" + port.why_device + "), GID " +
         std::to_string(port.gid.gid_index) + " = " + gid.data() + " (" + port.why_gid + ")";
}

}  // namespace

VerbsAddress VerbsAddress::parse(std::string_view bytes) {
  const VerbsAddress address = bytes.size() >= sizeof(VerbsAddress) ? load<VerbsAddress>(bytes.data()) : VerbsAddress{};
  if (address.mtu < IBV_MTU_256 || address.mtu > IBV_MTU_4096 || (address.qpn | address.psn) >> 24 != 0) {
    throw Error(Errc::protocol_error, "the peer's hello has an impossible verbs address");
  }
  return address;
}

VerbsDevice::VerbsDevice(TransportOptions options, PollerHandle background, ChosenPort port)
    : options_(std::move(options)),
      background_(std::move(background)),
      port_(std::move(port)),
      name_(ibv_get_device_name(context()->device)),
      id_(random_bits()),
      pd_(made_by("ibv_alloc_pd", ibv_alloc_pd(context()))),
      explanation_(describe(name_, port_)) {
  precede_exit_hooks_of(context()->device);
  make_nonblocking(context()->async_fd);
}

std::string VerbsDevice::explain() const {
  const std::lock_guard lock(mutex_);
  return explanation_;
}

std::unique_ptr<DeviceMemory> VerbsDevice::register_memory(std::span<std::byte> bytes, std::optional<Access> remote) {
  unsigned access = remote == Access::read ? 0 : IBV_ACCESS_LOCAL_WRITE;
  if (remote && remote != Access::write) access |= IBV_ACCESS_REMOTE_READ;
  if (remote && remote != Access::read) access |= IBV_ACCESS_REMOTE_WRITE;
  return std::make_unique<VerbsMemory>(shared_from_this(), bytes, access, remote.has_value());
}

void VerbsDevice::check() try {
  if (is_dead_) throw Error(Errc::no_device, "it has failed or been removed");
  port_.refresh();
  const std::lock_guard lock(mutex_);
  explanation_ = describe(name_, port_);
} catch (const Error& error) {
  is_dead_ = is_dead_ || error.code() == std::errc::io_error || error.code() == std::errc::no_such_device;
  throw;
}

int VerbsDevice::affinity(std::string_view peer_address) const {
  const VerbsAddress peer = VerbsAddress::parse(peer_address);
  if ((port_.attributes.link_layer == IBV_LINK_LAYER_ETHERNET) != ((peer.flags & VerbsAddress::ethernet) != 0))
    return -1;
  const auto address = load<in6_addr>(port_.gid.gid.raw);
  const std::size_t subnet_bytes = IN6_IS_ADDR_V4MAPPED(&address) ? 15 : 8;  // a guess: /24, or /64
  return std::equal(peer.gid.begin(), peer.gid.begin() + subnet_bytes, port_.gid.gid.raw) ? 1 : 0;
}

void VerbsDevice::prepare(std::size_t index, const PollerHandle& poller) {
  if (index < queues_.size() && queues_[index] && !queues_[index]->is_spent()) return;
  auto queue = std::make_shared<VerbsQueue>(shared_from_this(), poller);
  const std::lock_guard lock(mutex_);
  std::erase_if(listeners_, [](const auto& listener) { return listener.expired(); });
  listeners_.emplace_back(queue);
  queues_.resize(std::max(queues_.size(), index + 1));
  queues_[index].swap(queue);
}

std::unique_ptr<Link> VerbsDevice::make_link(std::size_t index) { return std::make_unique<VerbsLink>(queues_[index]); }

void VerbsDevice::retire() noexcept {
  std::vector<std::shared_ptr<VerbsQueue>> queues;
  const std::lock_guard lock(mutex_);
  queues.swap(queues_);
}

VerbsDevice::Region& VerbsDevice::region_at(std::uint32_t index) {
  if (index >= regions_.size()) regions_.resize(index + 1);
  return regions_[index];
}

VerbsDevice::PoolKey VerbsDevice::pool_key(std::uint32_t region) {
  const std::lock_guard lock(mutex_);
  PoolKey& key = region_at(region).key;
  if (key.state != PoolKey::State::unknown) return key;
  key.state = PoolKey::State::pending;
  background_.post([weak = weak_from_this(), region] {
    const auto self = weak.lock();
    try {
      if (self) self->register_region(region, true);
    } catch (const Error& error) {
      if (std::exchange(self->is_out_of_locked_memory_, true)) return;
      log_warning(self->name_ + ": " + error.what() + "; messages beyond what is registered will be copied");
    }
  });
  return key;
}

// With headroom, a region that only saves copies is registered a second time for a moment. So it never takes the last
// of the locked memory, which new queue pairs need.
void VerbsDevice::register_region(std::uint32_t region, bool leave_headroom) {
  if (const std::lock_guard lock(mutex_); region_at(region).mr) return;
  const std::span<std::byte> memory = pool_region(region);
  // Before Linux 5.12, a fork would otherwise leave the device writing to pages that have become the child's.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ::madvise(memory.data(), memory.size(), MADV_DONTFORK);
  const auto registered = [&] {
    return MrHandle(ibv_reg_mr(pd(), memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE));
  };
  MrHandle mr = registered();
  int error = errno;
  if (mr && leave_headroom && !registered()) {
    error = errno;
    mr.reset();
  }
  const std::lock_guard lock(mutex_);
  Region& entry = region_at(region);
  entry.key = mr ? PoolKey{PoolKey::State::known, mr->lkey} : PoolKey{PoolKey::State::refused};
  entry.mr = std::move(mr);
  if (!entry.mr) throw verbs_failure("ibv_reg_mr", error, memory.size());
}

BlockRef VerbsDevice::reserve_block(std::size_t bytes) {
  BlockRef block = allocate_reserved_block(bytes);
  register_region(block->region, false);
  return block;
}

bool VerbsDevice::handle_events() noexcept {
  for (ibv_async_event event{}; ibv_get_async_event(context(), &event) == 0;) dispatch(event);
  const bool is_alive = errno == EAGAIN || errno == EINTR;
  if (!is_alive || is_dead_) dispatch({.event_type = IBV_EVENT_DEVICE_FATAL});
  return is_alive;
}

// An object cannot be destroyed while its event is unacknowledged. So what is needed of it is read first, and nothing
// that could drop its last owner happens before the acknowledgement.
void VerbsDevice::dispatch(const ibv_async_event& event) {
  VerbsQueue::News news{event.event_type};
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      news.qpn = event.element.qp->qp_num;
      news.subject = event.element.qp->qp_context;
      break;
    case IBV_EVENT_CQ_ERR: news.subject = event.element.cq; break;
    case IBV_EVENT_SRQ_ERR: news.subject = event.element.srq; break;
    default: break;
  }
  ibv_async_event acknowledged = event;
  ibv_ack_async_event(&acknowledged);
  if (news.subject == nullptr && news.type != IBV_EVENT_DEVICE_FATAL) return;

  std::unique_lock lock(mutex_);
  is_dead_ = is_dead_ || news.type == IBV_EVENT_DEVICE_FATAL;
  const auto queues = listeners_;
  lock.unlock();
  for (const auto& queue : queues) {
    if (const auto alive = queue.lock()) alive->tell(news);
  }
}

}  // namespace cqpoll::detail
