#pragma once

#include <optional>

#include "mock_verbs/engine/node_core.h"

// How a sender that nobody expects gets a queue pair to talk to: it leaves word with a public one, whose process's
// agent makes another for it. The word is written in one step, so a caller that dies leaves nothing locked.
namespace cqpoll::mock {

struct ConnectRequest {
  std::uint64_t qpn : 24;
  std::uint64_t public_qpn : 24;
  std::uint64_t device : 8;
  std::uint64_t gid_index : 8;
};

// Without the control lock. Returns the number of the queue pair that was made, or 0 if nobody answers in time.
std::uint32_t send_connect_request(NodeCore& node, ConnectRequest request, std::uint32_t public_qpn);

// The other end, with the control lock held. The agent is rung about Topic::queue_pairs for each caller.
void set_listening(NodeCore& node, std::uint32_t public_qpn, bool listening);
std::optional<ConnectRequest> pending_connect_request(NodeCore& node, std::uint32_t public_qpn);
// `qpn` is 0 to refuse.
void reply_to_connect_request(NodeCore& node, std::uint32_t public_qpn, ConnectRequest request, std::uint32_t qpn);

}  // namespace cqpoll::mock
