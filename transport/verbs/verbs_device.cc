#include "transport/verbs/verbs_device.h"

#include <sys/mman.h>

#include "runtime/process.h"
#include "runtime/verbs_channel.h"
#include "transport/verbs/verbs_link.h"
#include "transport/verbs/verbs_queue.h"

namespace cqpoll::detail {

VerbsDevice::VerbsDevice(TransportOptions options)
    : options_(std::move(options)),
      port_(choose_port(options_)),
      name_(ibv_get_device_name(context()->device)),
      pd_(made_by("ibv_alloc_pd", ibv_alloc_pd(context()))) {
  precede_exit_hooks_of(context()->device);
  make_nonblocking(context()->async_fd);
  if (options_.sq_size >= static_cast<std::size_t>(port_.device.max_qp_wr)) {
    throw Error(Errc::invalid_option,
                "sq_size must be below " + std::to_string(port_.device.max_qp_wr) + " on " + name_);
  }
}

std::shared_ptr<Queue> VerbsDevice::make_queue(const PollerHandle& poller) {
  auto queue = std::make_shared<VerbsQueue>(shared_from_this(), poller);
  const std::lock_guard lock(mutex_);
  queues_.emplace_back(queue);
  return queue;
}

std::uint32_t VerbsDevice::local_key(std::uint32_t region) {
  const std::lock_guard lock(mutex_);
  if (region >= regions_.size()) regions_.resize(region + 1);
  if (!regions_[region]) {
    const std::span<std::byte> memory = pool_region(region);
    // Before Linux 5.12, a fork would otherwise leave the device writing to pages that have become the child's.
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ::madvise(memory.data(), memory.size(), MADV_DONTFORK);
    ibv_mr* mr = ibv_reg_mr(pd(), memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE);
    regions_[region].reset(made_by("ibv_reg_mr", mr, memory.size()));
  }
  return regions_[region]->lkey;
}

bool VerbsDevice::handle_events() noexcept {
  for (ibv_async_event event{}; ibv_get_async_event(context(), &event) == 0;) dispatch(event);
  return errno == EAGAIN || errno == EINTR;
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
  const auto queues = queues_;
  lock.unlock();
  for (const auto& queue : queues) {
    if (const auto alive = queue.lock()) alive->tell(news);
  }
}

}  // namespace cqpoll::detail
