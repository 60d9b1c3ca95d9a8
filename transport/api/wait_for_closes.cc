#include "transport/api/wait_for_closes.h"

#include <future>
#include <memory>

#include "transport/connection/endpoint.h"
#include "transport/setup/option_ranges.h"

namespace cqpoll::detail {

// Each closing connection holds a token, and so does the task that hands it out. That task runs after the tasks of the
// closes that came before this call. The future becomes ready when the last token has gone.
Error wait_for_closes(TransportCore& core, std::chrono::milliseconds timeout) {
  if (core.is_inherited()) return refusal_of(core.background, "cannot wait for closes");
  if (PollerHandle::is_any_current()) {
    return {Errc::would_deadlock, "wait_for_closes() blocks, so a callback cannot call it; use on_close"};
  }
  std::promise<void> promise;
  const std::future<void> all_closed = promise.get_future();
  std::shared_ptr<void> token(
      nullptr, [promise = std::make_shared<std::promise<void>>(std::move(promise))](void*) { promise->set_value(); });
  for (const auto& shard : core.shards()) {
    shard->post_until_stopped([shard, token] {
      shard->for_each_owner([&](LaneOwner& owner) {
        if (auto* endpoint = dynamic_cast<Endpoint*>(&owner)) endpoint->hold_until_closed(token);
      });
    });
  }
  token.reset();

  if (all_closed.wait_for(std::min(timeout, std::chrono::milliseconds(kTimeoutsMs.most))) ==
      std::future_status::ready) {
    return core.registry.take_possible_loss();
  }
  return {Errc::timed_out, "connections are still closing after " + std::to_string(timeout.count()) +
                               " ms; if this thread drives their poller, poll until on_close instead"};
}

}  // namespace cqpoll::detail
