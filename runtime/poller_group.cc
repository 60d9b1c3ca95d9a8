#include "cqpoll/poller_group.h"

#include <mutex>

#include "runtime/poller_threads.h"

namespace cqpoll {

using detail::PollerThreads;

struct PollerGroup::State {
  std::shared_ptr<PollerThreads> current_threads() {
    if (generation.is_inherited()) return threads;  // the fork may have copied the mutex while it was locked
    const std::lock_guard lock(threads_mutex);
    return threads;
  }

  const ForkGeneration generation;
  PollerGroupOptions options;
  bool stops_last = false;
  std::mutex start_mutex;
  std::mutex threads_mutex;  // never held while waiting, because callbacks take it too
  std::shared_ptr<PollerThreads> threads;
};

PollerGroup::PollerGroup(PollerGroupOptions options) : PollerGroup(std::move(options), false) {}

PollerGroup::PollerGroup(PollerGroupOptions options, bool stops_last) : state_(std::make_unique<State>()) {
  state_->options = std::move(options);
  state_->stops_last = stops_last;
  state_->threads = PollerThreads::start(state_->options, state_->stops_last);
}

PollerGroup::~PollerGroup() { stop(); }

void PollerGroup::start() {
  if (state_->generation.is_inherited()) {
    throw detail::PollerCore::refusal_of(pollers().front(), "cannot start the group");
  }
  if (state() == RunState::running) return;
  if (detail::PollerCore::current != nullptr) {
    throw Error(Errc::would_deadlock, "a callback cannot start a poller group again; do it from another thread");
  }
  const std::lock_guard starting(state_->start_mutex);
  if (state() == RunState::running) return;
  stop();
  std::shared_ptr<PollerThreads> threads = PollerThreads::start(state_->options, state_->stops_last);
  const std::lock_guard lock(state_->threads_mutex);
  state_->threads.swap(threads);
}

std::error_code PollerGroup::stop() noexcept {
  if (state_->generation.is_inherited()) return Errc::forked;
  const std::shared_ptr<PollerThreads> threads = state_->current_threads();
  threads->request_stop();
  if (detail::PollerCore::current != nullptr) return {};  // a callback must not wait
  return threads->join() ? std::error_code() : Errc::timed_out;
}

void PollerGroup::request_stop() noexcept { state_->current_threads()->request_stop(); }

RunState PollerGroup::state() const noexcept { return state_->current_threads()->state(); }

const std::string& PollerGroup::tag() const noexcept { return state_->options.tag; }

std::vector<PollerHandle> PollerGroup::pollers() const { return state_->current_threads()->pollers(); }

std::vector<int> PollerGroup::cpus() const { return state_->current_threads()->cpus(); }

std::string PollerGroup::explain() const {
  const PollerGroupOptions& options = state_->options;
  if (!options.pin) return "the pollers are not pinned, as asked";
  const std::string chosen = "the pollers are on CPU " + detail::format_cpu_list(cpus());
  if (!options.cpus.empty()) return chosen + ", as asked";
  return chosen + ": the least used of those allowed (" + detail::format_cpu_list(detail::allowed_cpus()) + ")" +
         (options.preferred_cpus.empty() ? "" : ", preferring " + detail::format_cpu_list(options.preferred_cpus));
}

}  // namespace cqpoll
