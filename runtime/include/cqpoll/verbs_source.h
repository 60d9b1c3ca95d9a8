#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <memory>
#include <span>

#include "cqpoll/poller.h"

namespace cqpoll {

// Lets a poller drain a completion queue of your own. The queue must outlive the source's registration.
//
// For a poller that sleeps, the queue needs a completion channel. The source makes that channel non-blocking, and reads
// and acknowledges its events, so queues that share a channel must be in the same poller.
//
// `on_failure` is called once if polling or arming fails, and the source reports nothing after that. By default the
// failure is logged.
std::shared_ptr<Source> make_verbs_source(ibv_cq* cq, std::function<void(std::span<const ibv_wc>)> on_completions,
                                          std::function<void(const Error&)> on_failure = {});

}  // namespace cqpoll
