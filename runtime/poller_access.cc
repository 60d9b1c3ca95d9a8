#include "runtime/poller_access.h"

#include <new>

#include "runtime/poller_core.h"

namespace cqpoll::detail {

bool wait_for_callbacks(const PollerHandle& poller, const Resource::ReleaseToken& token) noexcept {
  return PollerCore::wait_or_hold(poller, token);
}

Error refusal_of(const PollerHandle& poller, const std::string& what) { return PollerCore::refusal_of(poller, what); }

void count_stall(const PollerHandle& poller) noexcept { PollerCore::note_stall(poller); }

bool post_until_stopped(const PollerHandle& poller, std::function<void()> task) {
  return PollerCore::post_until_stopped(poller, task);
}

bool post_until_stopped(const PollerHandle& poller, Task& task) noexcept {
  return PollerCore::post_until_stopped(poller, task);
}

bool is_lingering_at_exit() noexcept { return PollerCore::is_lingering_at_exit; }

bool post_to_current_poller(std::function<void()>& task) noexcept try {
  return PollerCore::current != nullptr && PollerCore::current->post(task, Inbox::Admit::until_stopped);
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace cqpoll::detail
