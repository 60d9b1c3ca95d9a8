#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <cstddef>

#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {

// Polls at most `most` completions into the array, and returns how many there were. Any thread may call this.
inline int poll_into(Cq& cq, int most, ibv_wc* completions) {
  cq.datagrams->collect_for(*cq.engine);
  ibv_wc* next = completions;
  cq.engine->poll(static_cast<std::size_t>(std::max(most, 0)),
                  [&](const Completion& completion) { *next++ = completion.wc; });
  return static_cast<int>(next - completions);
}

// Posts a list of receives, and returns 0 or an errno. Any thread may call this.
inline int post_to_srq(Srq& srq, ibv_recv_wr* request, ibv_recv_wr** bad_wr) {
  srq.datagrams->collect_for(*srq.engine);
  return srq.engine->post(request, bad_wr);
}

// Fills in the operations for posting, polling and arming, for a launch that is not instrumented.
void install_data_path(ibv_context_ops& ops);

}  // namespace cqpoll::mock::verbs
