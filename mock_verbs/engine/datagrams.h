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

// Its `handle` is that of its PD.
struct AddressHandle : ibv_ah {
  AddressHandle() : ibv_ah{} {}
  ibv_ah_attr attributes{};
};

// A process's UD traffic. A datagram goes to the mailbox of the receiving process, which puts it into a receive when it
// next polls or posts, or else by its agent. Any thread.
class Datagrams final : Agent::Client {
 public:
  struct UdQp {
    const Context* context = nullptr;
    std::uint32_t qpn = 0;
    std::uint32_t port = 0;
    std::uint32_t qkey = 0;
  };

  // Takes the control lock. It lasts as long as the agent.
  explicit Datagrams(NodeCore& node);

  // Returns false if it has to be sent again, as the receiver has yet to make room.
  bool send(const UdQp& from, const ibv_send_wr& request, const SgList& payload, std::uint8_t receive_status);

  // With the queue pair's lock held. Nothing is delivered to it once close() has returned.
  void open(const UdQp& qp, const QpEntry& queue_pair);
  void close(std::uint32_t qpn);

  // On return, all that was sent before the call has been delivered or dropped.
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
