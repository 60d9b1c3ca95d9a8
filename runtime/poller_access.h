#pragma once

#include <functional>
#include <string>

#include "cqpoll/poller.h"
#include "runtime/resource.h"

// What the transport needs of a poller beyond the public API. Any thread may call these.
namespace cqpoll::detail {

// For a resource that has just told `poller` to call it no more. Returns true once no such callback is running.
// Returns false if it cannot wait for that; the poller then keeps `token` until the callback has returned.
bool wait_for_callbacks(const PollerHandle& poller, const Resource::ReleaseToken& token) noexcept;

// The error for a call that `poller` refused because it is not running. The text begins with `what`.
Error refusal_of(const PollerHandle& poller, const std::string& what);

// Adds one to PollerStats::stalls.
void count_stall(const PollerHandle& poller) noexcept;

// Like PollerHandle::post(), but a poller that is stopping takes the task too. The task may then run after the sources'
// on_stop(). Returns false if the poller has stopped.
bool post_until_stopped(const PollerHandle& poller, std::function<void()> task);
bool post_until_stopped(const PollerHandle& poller, Task& task) noexcept;

// Whether the caller lingers for a poller that exit() has abandoned. It must then neither call nor destroy a function
// of the user's.
bool is_lingering_at_exit() noexcept;

// Runs `task` after the callback that the caller is in, even if the poller is stopping. Returns false, and leaves
// `task` with the caller, if the caller is in no callback, the poller has stopped, or memory has run out.
bool post_to_current_poller(std::function<void()>& task) noexcept;

}  // namespace cqpoll::detail
