#include "tools/cqpoll/perf/server.h"

#include <csignal>
#include <optional>

#include "tools/cqpoll/perf/metrics.h"

namespace cqpoll::tool {
namespace {

// One client's connection: a Workload, and then what that describes.
class Responder {
 public:
  explicit Responder(std::size_t max_size) : max_size_(max_size) {}

  void operator()(Connection& client, Message message) {
    if (!begun_) [[unlikely]] {
      return begin(client, message);
    }
    // An echo is checked by the client, which sees what both directions did to it.
    if (workload_.pattern == Workload::Pattern::echo) return reply(client, std::move(message));
    const bool is_right = payloads_ ? payloads_->is_right(message, received_) : message.size() == workload_.size;
    wrong_ += is_right ? 0 : 1;
    ++received_;
    if (++unconfirmed_ != workload_.burst) return;
    unconfirmed_ = 0;
    reply(client, message_of(std::exchange(wrong_, 0)));
  }

 private:
  void begin(Connection& client, const Message& message) {
    const std::optional<Workload> workload = value_of<Workload>(message);
    if (!workload || workload->magic != Workload::kMagic || workload->size > max_size_ || workload->burst == 0) {
      return client.abort();
    }
    workload_ = *workload;
    begun_ = true;
    if (workload_.verify != 0 && workload_.pattern == Workload::Pattern::stream)
      payloads_ = std::make_shared<Payloads>(workload_);
  }

  static void reply(Connection& client, Message&& message) {
    if (const std::error_code refusal = client.send(std::move(message)); refusal && refusal != Errc::closed)
      client.abort();
  }

  std::size_t max_size_;
  bool begun_ = false;
  Workload workload_;
  std::shared_ptr<Payloads> payloads_;
  std::uint64_t received_ = 0;
  std::uint32_t unconfirmed_ = 0;
  std::uint32_t wrong_ = 0;
};

}  // namespace

void serve(const PerfSettings& settings,
           const std::function<void(const std::string&, const std::vector<int>&)>& on_ready) {
  sigset_t endings;
  ::sigemptyset(&endings);
  ::sigaddset(&endings, SIGINT);
  ::sigaddset(&endings, SIGTERM);
  ::pthread_sigmask(SIG_BLOCK, &endings, nullptr);

  Runtime runtime(settings.runtime);
  const Transport transport(runtime, settings.transport);
  const auto metrics = serve_metrics(settings.metrics, transport);
  const Listener listener = transport.listen(settings.listen, [&](Connection&) {
    return Handlers{.on_message = Responder(settings.transport.max_message_size)};
  });
  on_ready(listener.address(), runtime.group().cpus());
  int signal = 0;
  ::sigwait(&endings, &signal);
  runtime.stop();
}

}  // namespace cqpoll::tool
