#pragma once

#include <rdma/rdma_cma.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include "mock_verbs/cm/library_core.h"
#include "mock_verbs/engine/cm_id.h"
#include "mock_verbs/front/tracked.h"

namespace cqpoll::mock::cm {

// The object behind an rdma_cm_id. The Library owns the Id, and the dispatcher owns the CmId that `engine` points to.
struct Id : rdma_cm_id, TrackedObject<Id, Object::cm_id> {
  LibraryCore* library = nullptr;
  CmId* engine = nullptr;
  bool is_synchronous = false;                 // A synchronous id has a private channel.
  std::atomic<bool> had_connect_error{false};  // CONNECT_ERROR is the id's last event, so later events are hidden.
  ibv_sa_path_rec path{};
  std::uint8_t type_of_service = 0;
  std::uint8_t ack_timeout = 16;
  std::uint8_t retry_count = 7;
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  // Set for a listener that rdma_create_ep() created. Each incoming request gets a queue pair with these attributes.
  std::optional<ibv_qp_init_attr> qp_init_for_requests;
};

inline Id& to_mock(rdma_cm_id* id) { return static_cast<Id&>(*id); }
inline bool is_for_datagrams(const rdma_cm_id& id) { return id.qp_type == IBV_QPT_UD; }

// Copies the engine's addresses into the public structure, and attaches the id to the device of its source address.
// Call this without the control lock. Throws if the device cannot be opened.
void publish_addresses(Id& id);

}  // namespace cqpoll::mock::cm
