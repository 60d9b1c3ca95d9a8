#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <map>
#include <mutex>

#include "mock_verbs/engine/agent.h"
#include "mock_verbs/engine/arena.h"
#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/node_core.h"
#include "mock_verbs/engine/receive_queue.h"
#include "mock_verbs/engine/sg_list.h"

namespace cqpoll::mock {

// The `handle` field holds the handle of the PD that the address handle belongs to.
struct AddressHandle : ibv_ah {
  AddressHandle() : ibv_ah{} {}
  ibv_ah_attr attributes{};
};

// Sends and receives the UD traffic of a process. A datagram goes to the mailbox of the receiving process. That process
// copies the datagram into a receive when it next polls or posts, or else its agent does. The node owns this object,
// and any thread may call it.
class Datagrams final : Agent::Client {
 public:
  struct UdQp {
    const Context* context = nullptr;
    std::uint32_t qpn = 0;
    std::uint32_t port = 0;
    std::uint32_t qkey = 0;
  };

  // The constructor takes the control lock. The object never unsubscribes from the agent, so the agent must be stopped
  // before the object is destroyed.
  explicit Datagrams(NodeCore& node);

  // Returns false if the receiver's mailbox is full, in which case the caller has to send the datagram again later.
  bool send(const UdQp& from, const ibv_send_wr& request, const SgList& payload, std::uint8_t receive_status);

  // These two start and stop delivery to a queue pair. The caller holds the queue pair's lock. Nothing is delivered to
  // the queue pair after close() has returned.
  void open(const UdQp& qp, const QpEntry& queue_pair);
  void close(std::uint32_t qpn);

  // Empties this process's mailboxes. On return, every datagram that was sent before the call has been delivered or
  // dropped.
  void collect();
  // Call this before each poll of a completion queue and each post to a receive queue. If a UD queue pair uses `queue`,
  // the poll then sees the datagrams that have arrived, and none of them can land in a receive that is posted later.
  template <class Queue>
  void collect_for(const Queue& queue) {
    if (queue.takes_datagrams()) [[unlikely]] {
      collect();
    }
  }

 private:
  struct Recipient {
    UdQp qp;
    const QpEntry* queue_pair = nullptr;
  };

  void service() override { collect(); }
  void deliver(Datagram& datagram);
  bool is_up(const UdQp& qp) const;

  NodeCore& node_;
  std::mutex sending_;
  std::array<Clock::time_point, kProcessSlots> full_since_{};
  std::mutex receiving_;
  std::map<std::uint32_t, Recipient> recipients_;
};

}  // namespace cqpoll::mock
