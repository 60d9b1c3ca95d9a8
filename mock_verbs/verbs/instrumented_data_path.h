#pragma once

#include <infiniband/verbs.h>

namespace cqpoll::mock::verbs {

// Fills in the operations for posting, polling and arming, for an instrumented launch.
void install_instrumented_data_path(ibv_context_ops& ops);

// Posts either every request of the list or none. Returns 0 or an errno. Any thread may call this, on any launch.
int post_whole_list(ibv_qp* qp, ibv_send_wr* first) noexcept;

}  // namespace cqpoll::mock::verbs
