// The URMA module's entry point, and its implementations of nic::Library and nic::Port.
#include <poll.h>

#include "runtime/system.h"
#include "transport/backends/rdma/urma/jetty.h"
#include "transport/backends/rdma/urma/urma_address.h"
#include "transport/backends/rdma/urma/urma_paths.h"

namespace cqpoll::detail {
namespace {

using nic::AsyncEvent;

constexpr std::array kStatusDescriptions{"success",
                                         "unsupported opcode",
                                         "local length error",
                                         "local operation error",
                                         "local access error",
                                         "bad response length",
                                         "request unsupported by the peer",
                                         "remote operation error",
                                         "remote access error",
                                         "no acknowledgement in time",
                                         "the peer had no receive ready"};

std::optional<AsyncEvent> translate_event(const urma_async_event_t& event, const UrmaContext& context) {
  switch (event.event_type) {
    case URMA_EVENT_JETTY_ERR: {
      const urma_jetty_t& jetty = *event.element.jetty;
      return AsyncEvent{AsyncEvent::Kind::qp_failed, "jetty error",
                        reinterpret_cast<const void*>(jetty.jetty_cfg.user_ctx), jetty.jetty_id.id};
    }
    case URMA_EVENT_JFC_ERR: return AsyncEvent{AsyncEvent::Kind::cq_failed, "JFC error", event.element.jfc};
    case URMA_EVENT_JFR_ERR: return AsyncEvent{AsyncEvent::Kind::srq_failed, "JFR error", event.element.jfr};
    case URMA_EVENT_DEV_FATAL: return AsyncEvent{AsyncEvent::Kind::device_fatal, "fatal error"};
    case URMA_EVENT_PORT_DOWN:
    case URMA_EVENT_PORT_ACTIVE:
      // A bonding device does not say which of its members' ports it means.
      if (context.is_bonding() || event.element.port_id + 1 != context.port()) return std::nullopt;
      return AsyncEvent{event.event_type == URMA_EVENT_PORT_DOWN ? AsyncEvent::Kind::port_down
                                                                 : AsyncEvent::Kind::port_up};
    default: return std::nullopt;
  }
}

class UrmaPort final : public nic::Port {
 public:
  UrmaPort(const UrmaErrors& errors, const nic::DeviceSelector& selector, const TransportOptions& options)
      : context_(errors, selector, options),
        explanation_("EID " + std::to_string(address_index()) + " = " + nic::address_text(context_.get()->eid.raw) +
                     ", " + explain_urma_paths(context_)) {
    make_nonblocking(event_descriptor());
  }

  unsigned number() const noexcept override { return context_.port(); }
  std::string sysfs_path() const override { return urma_sysfs_path(context_.name()); }
  const void* device() const noexcept override { return context_.get()->dev; }

  // No JFR is shared. It would be oversubscribed, and udma does not promise to retry a send that finds no receive. And
  // in RM mode, anyone who has a JFR's token can send to every jetty that uses the JFR.
  nic::PortLimits limits() const noexcept override {
    const urma_device_cap_t& caps = context_.caps();
    return {.completions = caps.max_jfc_depth, .sends = caps.max_jfs_depth, .own_receives = caps.max_jfr_depth};
  }

  Error failure_of(int status) const override {
    const UrmaErrors& errors = context_.errors();
    const auto index = static_cast<std::size_t>(status);
    const std::string cause =
        index < kStatusDescriptions.size() ? kStatusDescriptions[index] : "URMA status " + std::to_string(status);
    if (status == URMA_CR_WR_FLUSH_ERR || status == URMA_CR_WR_UNHANDLED) return {};
    if (status == URMA_CR_ACK_TIMEOUT_ERR) {
      return errors.make(Errc::peer_lost, cause + nic::kNoAcknowledgement);
    }
    if (status == URMA_CR_REM_ACCESS_ABORT_ERR) {
      return errors.make(Errc::access_denied, cause + "; has the peer revoked that memory?");
    }
    return errors.make(Errc::device_failure, cause);
  }

  std::unique_ptr<nic::MemoryRegion> register_memory(const MemoryRange& range, std::optional<Access> remote) override {
    if (range.is_on_gpu) return nullptr;
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): a unique_ptr
    return register_segment(context_, range.bytes, remote);
  }

  // liburma does not say which EID reaches which peer, so each of them may be needed.
  std::vector<nic::DeviceSelector> choices(const nic::DeviceSelector& wanted) const override {
    std::vector<nic::DeviceSelector> eids;
    for (const urma_eid_info_t& each : context_.eids()) {
      const bool is_wanted = wanted.address_index.value_or(each.eid_index) == each.eid_index;
      if (is_wanted) eids.push_back({wanted.name, wanted.port, each.eid_index});
    }
    return eids;
  }
  bool is_bound_to_address() const noexcept override { return true; }

  bool needs_dontfork() const noexcept override { return true; }
  unsigned address_index() const override { return context_.get()->eid_index; }
  std::string explain() const override { return explanation_; }
  void refresh() override { context_.refresh(); }
  std::vector<Path> paths_to(const Destination& destination) const override {
    return urma_paths(context_, destination);
  }
  std::unique_ptr<nic::CompletionChannel> make_channel() override { return std::make_unique<Jfce>(context_); }

  std::unique_ptr<nic::CompletionQueue> make_completion_queue(nic::CompletionChannel& channel,
                                                              std::size_t size) override {
    return std::make_unique<Jfc>(context_, static_cast<Jfce&>(channel), size);
  }

  std::unique_ptr<nic::QueuePair> make_queue_pair(const nic::QueuePair::Config& config) override {
    return std::make_unique<Jetty>(context_, config);
  }

  int event_descriptor() const noexcept override { return context_.get()->async_fd; }

  // The driver does not promise to honour O_NONBLOCK, so the descriptor is polled before each read.
  bool read_async_events(std::vector<AsyncEvent>& events) override {
    for (;;) {
      pollfd readable{event_descriptor(), POLLIN, 0};
      if (::poll(&readable, 1, 0) <= 0) return true;
      urma_async_event_t event{};
      errno = 0;
      if (urma_get_async_event(context_.get(), &event) != URMA_SUCCESS) {
        if (errno != 0) return errno == EAGAIN || errno == EINTR;
        // liburma reports a device's reset as a failure with no errno, and not as an event.
        events.push_back({AsyncEvent::Kind::device_fatal, "it has been reset"});
        return false;
      }
      const std::optional<AsyncEvent> translated = translate_event(event, context_);
      urma_ack_async_event(&event);
      if (translated) events.push_back(*translated);
    }
  }

 private:
  const UrmaContext context_;
  const std::string explanation_;
};

class UrmaLibrary final : public nic::Library {
 public:
  explicit UrmaLibrary(const std::error_category& category) : errors_(category) {}

  std::vector<std::string> device_names() override { return urma_device_names(errors_); }
  std::unique_ptr<nic::Port> open(const nic::DeviceSelector& selector, const TransportOptions& options) override {
    return std::make_unique<UrmaPort>(errors_, selector, options);
  }
  nic::DeviceInfo query(const std::string& name) override { return urma_device_info(errors_, name); }
  std::string describe(std::string_view link_address) override {
    return UrmaAddress::parse(errors_, link_address).describe();
  }

 private:
  const UrmaErrors errors_;
};

}  // namespace

// Each call makes a new Library, because a process may hold several copies of cqpoll, each with its own error category.
// The caller never destroys the Library.
extern "C" [[gnu::visibility("default")]] nic::Library* cqpoll_urma_driver(const std::error_category& errors) {
  return new UrmaLibrary(errors);
}
static_assert(std::is_same_v<decltype(cqpoll_urma_driver), nic::ModuleEntry>);

}  // namespace cqpoll::detail
