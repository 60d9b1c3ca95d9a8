#include "cqpoll/runtime.h"

#include <set>
#include <span>

#include "runtime/blocking_pool.h"
#include "runtime/log.h"

namespace cqpoll {

using detail::BlockingThreads;

Runtime::Runtime(const RuntimeOptions& options)
    : device_threads_(std::make_shared<BlockingThreads>(BlockingThreads::Purpose::device_calls)),
      lookup_threads_(std::make_shared<BlockingThreads>(BlockingThreads::Purpose::name_lookups)) {
  std::set<std::string> tags;
  for (const PollerGroupOptions& group : options.groups) {
    if (tags.insert(group.tag).second) continue;
    throw Error(Errc::invalid_option,
                "two poller groups have the tag " + detail::in_quotes(group.tag) + "; rename one");
  }
  for (const PollerGroupOptions& group : options.groups) groups_.push_back(std::make_unique<PollerGroup>(group));

  // Only the background poller feeds the blocking threads, so they stop with it, however it comes to stop.
  PollerGroupOptions background{.tag = "bg", .spin_for = {}, .pin = false};
  background.hooks.on_stop = [device_threads = device_threads_, lookup_threads = lookup_threads_](std::size_t) {
    lookup_threads->stop();
    device_threads->stop();
  };
  groups_.push_back(std::unique_ptr<PollerGroup>(new PollerGroup(std::move(background), true)));
}

Runtime::~Runtime() { stop(); }

PollerGroup& Runtime::group(std::string_view tag) const {
  const auto named = std::span(groups_).first(groups_.size() - 1);
  std::string known;
  for (const auto& group : named) {
    if (group->tag() == tag) return *group;
    known += (known.empty() ? "; the tags are " : ", ") + detail::in_quotes(group->tag());
  }
  if (tag.empty() && !named.empty()) return *named.front();
  throw Error(Errc::invalid_option, "no poller group has the tag " + detail::in_quotes(tag) + known);
}

PollerHandle Runtime::background() const { return groups_.back()->pollers().front(); }

void Runtime::start() {
  for (const auto& group : groups_) group->start();
}

// The background group stops last, because the other groups post work to it until they have stopped.
std::error_code Runtime::stop() noexcept {
  for (const auto& group : std::span(groups_).first(groups_.size() - 1)) group->request_stop();
  std::error_code first_error;
  for (const auto& group : groups_) {
    const std::error_code error = group->stop();
    if (!first_error) first_error = error;
  }
  return first_error;
}

}  // namespace cqpoll
