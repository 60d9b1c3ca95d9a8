#pragma once

#include <rdma/rdma_cma.h>

#include <atomic>
#include <optional>

#include "mock_verbs/cm/library_core.h"
#include "mock_verbs/engine/event_queue.h"
#include "mock_verbs/front/tracked.h"

namespace cqpoll::mock::cm {

// The object behind an rdma_event_channel. The Library owns it.
struct Channel : rdma_event_channel, TrackedObject<Channel, Object::cm_channel> {
  LibraryCore* library = nullptr;
  std::optional<EventQueue> engine;
  std::atomic<int> readers{0};
};

inline Channel& to_mock(rdma_event_channel* channel) { return static_cast<Channel&>(*channel); }

}  // namespace cqpoll::mock::cm
