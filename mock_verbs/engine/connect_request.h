#pragma once

#include <optional>

#include "mock_verbs/engine/node_core.h"

// Lets a sender get a peer queue pair from a process that does not expect the sender, as a URMA RM jetty must. The
// sender stores a request in the record of a well-known, public queue pair. The agent of the process that owns the
// public queue pair then creates another queue pair for the sender. A request is written in one atomic step, so a
// sender that dies leaves nothing locked.
namespace cqpoll::mock {

struct ConnectRequest {
  std::uint64_t qpn : 24;
  std::uint64_t public_qpn : 24;
  std::uint64_t device : 8;
  std::uint64_t gid_index : 8;
};

// Blocks until the reply arrives, so call this without the control lock. Returns the number of the queue pair that the
// other process created, or 0 if the request is rejected or no reply arrives in time.
std::uint32_t send_connect_request(NodeCore& node, ConnectRequest request, std::uint32_t public_qpn);

// The listening side calls these three functions, with the control lock held. Each request notifies the listener's
// agent of Topic::queue_pairs.
void set_listening(NodeCore& node, std::uint32_t public_qpn, bool listening);
std::optional<ConnectRequest> pending_connect_request(NodeCore& node, std::uint32_t public_qpn);
// `qpn` is the queue pair that was created for the request, or 0 to reject the request.
void reply_to_connect_request(NodeCore& node, std::uint32_t public_qpn, ConnectRequest request, std::uint32_t qpn);

}  // namespace cqpoll::mock
