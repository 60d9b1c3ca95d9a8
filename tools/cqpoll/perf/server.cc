#include "tools/cqpoll/perf/server.h"

#include <csignal>
#include <optional>

#include "tools/cqpoll/perf/batch_target.h"
#include "tools/cqpoll/perf/metrics.h"

namespace cqpoll::tool {
namespace {

// One client's connection: a Workload, and then what that describes.
class Responder {
 public:
  Responder(std::size_t max_size, const Transport& transport, JobThread& jobs)
      : max_size_(max_size), transport_(transport), jobs_(jobs) {}

  void operator()(Connection& client, Message message) {
    if (!begun_) [[unlikely]] {
      return begin(client, message);
    }
    // An echo is checked by the client, which sees what both directions did to it.
    if (workload_.pattern == Workload::Pattern::echo) return reply(client, std::move(message));
    if (target_) return target_->on_notice(client, message);
    const bool is_right = payloads_ ? payloads_->is_right(message, received_) : message.size() == workload_.size;
    wrong_ += is_right ? 0 : 1;
    ++received_;
    if (++unconfirmed_ != workload_.burst) return;
    unconfirmed_ = 0;
    reply(client, message_of(std::exchange(wrong_, 0)));
  }

 private:
  void begin(Connection& client, const Message& message) {
    const std::optional<BatchWorkload> batches = value_of<BatchWorkload>(message);
    const std::optional<Workload> workload = batches ? batches->workload : value_of<Workload>(message);
    if (!workload || (batches ? !batches->is_possible() || !workload->is_of_batches() : workload->is_of_batches()) ||
        workload->magic != Workload::kMagic || (!batches && workload->size > max_size_) || workload->burst == 0) {
      return client.abort();
    }
    workload_ = *workload;
    begun_ = true;
    if (batches) target_ = std::make_shared<BatchTarget>(*batches, client, transport_, jobs_);
    if (workload_.verify != 0 && workload_.pattern == Workload::Pattern::stream)
      payloads_ = std::make_shared<Payloads>(workload_);
  }

  static void reply(Connection& client, Message&& message) {
    if (const std::error_code refusal = client.send(std::move(message)); refusal && refusal != Errc::closed)
      client.abort();
  }

  std::size_t max_size_;
  const Transport& transport_;
  JobThread& jobs_;
  bool begun_ = false;
  Workload workload_;
  std::shared_ptr<Payloads> payloads_;
  std::shared_ptr<BatchTarget> target_;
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
  JobThread jobs;
  const Listener listener = transport.listen(settings.listen, [&](Connection&) {
    return Handlers{.on_message = Responder(settings.transport.max_message_size, transport, jobs)};
  });
  on_ready(listener.address(), runtime.group().cpus());
  int signal = 0;
  ::sigwait(&endings, &signal);
  runtime.stop();
}

}  // namespace cqpoll::tool
