#pragma once

#include <urma_api.h>

#include <functional>
#include <memory>
#include <span>

#include "cqpoll/poller.h"

namespace cqpoll {

// Lets a poller drain a JFC of your own. The JFC must outlive the source's registration.
//
// For a poller that sleeps, the JFC needs a JFCE. The source reads and acknowledges the JFCE's events, so JFCs that
// share a JFCE must be in the same poller. Marker records are passed to `on_records` too, so test `status` before you
// use `user_ctx`.
//
// `on_failure` is called once if polling or arming fails, and the source reports nothing after that. By default the
// failure is logged.
std::shared_ptr<Source> make_urma_source(urma_jfc_t* jfc, std::function<void(std::span<const urma_cr_t>)> on_records,
                                         std::function<void(const Error&)> on_failure = {});

}  // namespace cqpoll
