// The URMA module: its entry, and an opened device as the transport sees it.
#include <poll.h>

#include "runtime/system.h"
#include "transport/urma/jetty.h"

namespace cqpoll::detail {
namespace {

using driver::News;

constexpr std::array kStatusWords{"success",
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

std::optional<News> news_of(const urma_async_event_t& event) {
  switch (event.event_type) {
    case URMA_EVENT_JETTY_ERR: {
      const urma_jetty_t& jetty = *event.element.jetty;
      return News{News::Kind::pair_failed, "jetty error", reinterpret_cast<const void*>(jetty.jetty_cfg.user_ctx),
                  jetty.jetty_id.id};
    }
    case URMA_EVENT_JFC_ERR: return News{News::Kind::queue_failed, "JFC error", event.element.jfc};
    case URMA_EVENT_JFR_ERR: return News{News::Kind::receives_failed, "JFR error", event.element.jfr};
    case URMA_EVENT_DEV_FATAL: return News{News::Kind::device_died, "fatal error"};
    default: return std::nullopt;
  }
}

class UrmaPort final : public driver::Port {
 public:
  UrmaPort(const UrmaErrors& errors, const driver::Wish& wish) : context_(errors, wish) {
    make_nonblocking(event_descriptor());
  }

  unsigned number() const noexcept override { return context_.port(); }
  std::string sysfs_path() const override { return UrmaContext::sysfs_path_of(context_.get()->dev->name); }
  const void* device() const noexcept override { return context_.get()->dev; }

  // On RM anyone with a JFR's token can send to each of its jetties, so there no two peers share one.
  driver::PortLimits limits() const noexcept override {
    const urma_device_cap_t& caps = context_.caps();
    return {.completions = caps.max_jfc_depth,
            .sends = caps.max_jfs_depth,
            .own_receives = caps.max_jfr_depth,
            .shared_receives = context_.mode() == URMA_TM_RC ? caps.max_jfr_depth : 0,
            .shuts_down_slowly = true};
  }

  Error failure_of(int status) const override {
    const UrmaErrors& errors = context_.errors();
    const auto index = static_cast<std::size_t>(status);
    const std::string cause =
        index < kStatusWords.size() ? kStatusWords[index] : "URMA status " + std::to_string(status);
    if (status == URMA_CR_WR_FLUSH_ERR || status == URMA_CR_WR_UNHANDLED) return {};
    if (status == URMA_CR_ACK_TIMEOUT_ERR)
      return errors.make(Errc::peer_lost, cause + "; the peer is dead or unreachable");
    if (status == URMA_CR_REM_ACCESS_ABORT_ERR)
      return errors.make(Errc::access_denied, cause + "; has the peer revoked that memory?");
    return errors.make(Errc::device_failure, cause);
  }

  std::unique_ptr<driver::Registration> register_memory(std::span<std::byte> bytes,
                                                        std::optional<Access> remote) override {
    return register_segment(context_, bytes, remote);  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): a unique_ptr
  }

  bool fears_fork() const noexcept override { return true; }
  unsigned address_index() const override { return context_.get()->eid_index; }
  std::string explain() const override { return context_.explain(); }
  void refresh() override { context_.refresh(); }
  int affinity(std::string_view peer_address) const override { return Jetty::affinity(context_, peer_address); }
  std::unique_ptr<driver::Channel> make_channel() override { return std::make_unique<Jfce>(context_); }

  std::unique_ptr<driver::CompletionQueue> make_completion_queue(driver::Channel& channel, std::size_t size) override {
    return std::make_unique<Jfc>(context_, static_cast<Jfce&>(channel), size);
  }

  std::unique_ptr<driver::ReceiveQueue> make_receive_queue(driver::CompletionQueue& /*first*/,
                                                           std::size_t depth) override {
    return std::make_unique<Jfr>(context_, depth);
  }

  std::unique_ptr<driver::Pair> make_pair(const driver::Pair::Parts& parts) override {
    return std::make_unique<Jetty>(context_, parts);
  }

  int event_descriptor() const noexcept override { return context_.get()->async_fd; }

  // Nothing promises that the driver heeds O_NONBLOCK, so the descriptor is asked first.
  bool read_news(std::vector<News>& news) override {
    for (pollfd readable{event_descriptor(), POLLIN, 0}; ::poll(&readable, 1, 0) > 0;) {
      urma_async_event_t event{};
      errno = 0;
      if (urma_get_async_event(context_.get(), &event) != URMA_SUCCESS) {
        if (errno != 0) return errno == EAGAIN || errno == EINTR;
        news.push_back({News::Kind::device_died, "it has been reset"});  // liburma turns those events into failures
        return false;
      }
      const std::optional<News> item = news_of(event);
      urma_ack_async_event(&event);
      if (item) news.push_back(*item);
    }
    return true;
  }

 private:
  const UrmaContext context_;
};

class UrmaDriver final : public driver::Driver {
 public:
  explicit UrmaDriver(const std::error_category& category) : errors_(category) {}

  std::vector<std::string> device_names() override { return UrmaContext::device_names(errors_); }
  std::unique_ptr<driver::Port> open(const driver::Wish& wish) override {
    return std::make_unique<UrmaPort>(errors_, wish);
  }
  driver::Survey survey(const std::string& name) override { return UrmaContext::survey(errors_, name); }

 private:
  const UrmaErrors errors_;
};

}  // namespace

// One driver for each call, as a process may hold several copies of cqpoll. The caller keeps it for good.
extern "C" [[gnu::visibility("default")]] driver::Driver* cqpoll_urma_driver(const std::error_category& errors) {
  return new UrmaDriver(errors);
}
static_assert(std::is_same_v<decltype(cqpoll_urma_driver), driver::ModuleEntry>);

}  // namespace cqpoll::detail
