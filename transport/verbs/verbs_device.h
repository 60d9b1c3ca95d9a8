#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/backend.h"
#include "transport/verbs/handles.h"
#include "transport/verbs/port_choice.h"

namespace cqpoll::detail {

// One port of a verbs device, with a protection domain in which the pool's regions are registered. Any thread.
class VerbsDevice final : public Device, public std::enable_shared_from_this<VerbsDevice> {
 public:
  explicit VerbsDevice(TransportOptions options);

  Backend backend() const noexcept override { return Backend::verbs; }
  std::string_view name() const noexcept override { return name_; }
  std::shared_ptr<Queue> make_queue(const PollerHandle& poller) override;
  int event_descriptor() const noexcept override { return context()->async_fd; }
  bool handle_events() noexcept override;

  const TransportOptions& options() const { return options_; }
  const ChosenPort& port() const { return port_; }
  ibv_context* context() const { return port_.context.get(); }
  ibv_pd* pd() const { return pd_.get(); }

  // Registers the region on its first use, for local access only: no peer gets a key to the pool. Throws Error.
  std::uint32_t local_key(std::uint32_t region);

 private:
  void dispatch(const ibv_async_event& event);

  const TransportOptions options_;
  const ChosenPort port_;
  const std::string name_;
  const PdHandle pd_;
  std::mutex mutex_;
  std::vector<MrHandle> regions_;
  std::vector<std::weak_ptr<class VerbsQueue>> queues_;
};

}  // namespace cqpoll::detail
