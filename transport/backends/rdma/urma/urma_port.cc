// The URMA module's entry point, and its implementations of nic::Library and nic::Port.
#include <poll.h>

#include "runtime/system.h"
#include "transport/backends/rdma/urma/jetty.h"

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

std::optional<AsyncEvent> translate_event(const urma_async_event_t& event, unsigned port) {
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
      if (event.element.port_id + 1 != port) return std::nullopt;
      return AsyncEvent{event.event_type == URMA_EVENT_PORT_DOWN ? AsyncEvent::Kind::port_down
                                                                 : AsyncEvent::Kind::port_up};
    default: return std::nullopt;
  }
}

class UrmaPort final : public nic::Port {
 public:
  UrmaPort(const UrmaErrors& errors, const nic::DeviceSelector& selector) : context_(errors, selector) {
    make_nonblocking(event_descriptor());
  }

  unsigned number() const noexcept override { return context_.port(); }
  std::string sysfs_path() const override { return UrmaContext::sysfs_path_of(context_.get()->dev->name); }
  const void* device() const noexcept override { return context_.get()->dev; }

  // In RM mode, anyone who has a JFR's token can send to every jetty that uses the JFR. So in that mode no two peers
  // share a JFR.
  nic::PortLimits limits() const noexcept override {
    const urma_device_cap_t& caps = context_.caps();
    return {.completions = caps.max_jfc_depth,
            .sends = caps.max_jfs_depth,
            .own_receives = caps.max_jfr_depth,
            .shared_receives = context_.mode() == URMA_TM_RC ? caps.max_jfr_depth : 0};
  }

  Error failure_of(int status) const override {
    const UrmaErrors& errors = context_.errors();
    const auto index = static_cast<std::size_t>(status);
    const std::string cause =
        index < kStatusDescriptions.size() ? kStatusDescriptions[index] : "URMA status " + std::to_string(status);
    if (status == URMA_CR_WR_FLUSH_ERR || status == URMA_CR_WR_UNHANDLED) return {};
    if (status == URMA_CR_ACK_TIMEOUT_ERR) {
      return errors.make(Errc::peer_lost, cause + "; the peer is dead or unreachable");
    }
    if (status == URMA_CR_REM_ACCESS_ABORT_ERR) {
      return errors.make(Errc::access_denied, cause + "; has the peer revoked that memory?");
    }
    return errors.make(Errc::device_failure, cause);
  }

  std::unique_ptr<nic::MemoryRegion> register_memory(std::span<std::byte> bytes,
                                                     std::optional<Access> remote) override {
    return register_segment(context_, bytes, remote);  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): a unique_ptr
  }

  bool needs_dontfork() const noexcept override { return true; }
  unsigned address_index() const override { return context_.get()->eid_index; }
  std::string explain() const override { return context_.explain(); }
  void refresh() override { context_.refresh(); }
  int affinity(std::string_view peer_address) const override { return Jetty::affinity(context_, peer_address); }
  std::unique_ptr<nic::CompletionChannel> make_channel() override { return std::make_unique<Jfce>(context_); }

  std::unique_ptr<nic::CompletionQueue> make_completion_queue(nic::CompletionChannel& channel,
                                                              std::size_t size) override {
    return std::make_unique<Jfc>(context_, static_cast<Jfce&>(channel), size);
  }

  std::unique_ptr<nic::ReceiveQueue> make_receive_queue(nic::CompletionQueue& /*first*/, std::size_t depth) override {
    return std::make_unique<Jfr>(context_, depth);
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
      const std::optional<AsyncEvent> translated = translate_event(event, number());
      urma_ack_async_event(&event);
      if (translated) events.push_back(*translated);
    }
  }

 private:
  const UrmaContext context_;
};

class UrmaLibrary final : public nic::Library {
 public:
  explicit UrmaLibrary(const std::error_category& category) : errors_(category) {}

  std::vector<std::string> device_names() override { return UrmaContext::device_names(errors_); }
  std::unique_ptr<nic::Port> open(const nic::DeviceSelector& selector) override {
    return std::make_unique<UrmaPort>(errors_, selector);
  }
  nic::DeviceInfo query(const std::string& name) override { return UrmaContext::query_device_info(errors_, name); }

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
