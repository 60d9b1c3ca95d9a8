#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/lane.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/receive_ring.h"
#include "mock_verbs/engine/remote_memory.h"

namespace cqpoll::mock {

struct Outcome {
  enum class Kind : std::uint8_t {
    finished,    // with `status`
    not_ready,   // the peer has no receive posted, and asks for a pause of `rnr_timer`
    unanswered,  // nobody is there
    pending,     // waiting for the peer's agent
    evicted,     // never leaves the requester, which starts again
  };

  Kind kind = Kind::finished;
  std::uint8_t status = IBV_WC_SUCCESS;
  std::uint8_t rnr_timer = 0;
  std::uint32_t length = 0;
};

// Executes one work request in one step, as both NICs: it checks the keys, claims the peer's receive, moves the bytes
// and writes the peer's completion. When and how often to call it is up to the send queue, whose lock guards it.
class Requester {
 public:
  Requester(Node& node, Context& context, std::uint32_t pd, ibv_qp_type type)
      : context_(context),
        node_(node),
        weather_(node_.fabric().weather()),
        pd_(pd),
        type_(type),
        may_stage_(node_.fabric().settings().copy_path == CopyPath::automatic) {}

  // With the control lock held too.
  void connect(std::uint32_t own_qpn, const ibv_qp_attr& attributes);

  void set_qkey(std::uint32_t qkey) { qkey_ = qkey; }

  // A SEND whose `receive_status` is an error fails the receive that it takes with that.
  Outcome execute(const ibv_send_wr& request, std::uint8_t receive_status);

 private:
  // What was learnt about the peer at its door, valid while the door, its process and the weather are the same.
  struct Route {
    std::uint64_t identity = 0;
    std::uint32_t life = 0;
    std::uint32_t weather_epoch = 0;
    std::uint32_t pd = 0;
    std::uint32_t largest_message = 0;
    ReceiveRing receives;
    LaneWriter lane;
  };

  ibv_wc_status gather(const ibv_send_wr& request, Gather& local) const;
  [[gnu::cold]] void report_bad_key(const ibv_send_wr& request, const ibv_sge& sge) const;
  Outcome send_datagram(const ibv_send_wr& request, const Gather& local, std::uint8_t receive_status);
  Outcome call_on_peer(const ibv_send_wr& request, const Gather& local, std::uint8_t receive_status);
  bool enter();
  bool learn_route(Door::State door, std::uint32_t life);
  Outcome visit(const ibv_send_wr& request, const Gather& local, std::uint8_t receive_status);

  Outcome send(const ibv_send_wr& request, const Gather& local, std::uint8_t receive_status);
  Outcome send_directly(Entry entry, ReceiveSlot& slot, const Gather& local);
  Outcome transfer(const ibv_send_wr& request, const Gather& local);
  Outcome apply_atomic(const ibv_send_wr& request, const Gather& local);

  const RegionRecord* find_remote(std::uint32_t key, std::uint64_t iova, std::uint64_t length,
                                  std::uint32_t right) const;
  bool may_invalidate(std::uint32_t key) const;
  bool claim_receive(const ibv_send_wr& request, std::size_t length, Entry& entry);
  Outcome no_receive() const;
  bool complete_receive(const Entry& entry, const Gather& payload);
  Outcome fail_receive(Entry entry, ibv_wc_status theirs, ibv_wc_status ours);
  Outcome offend(Offence offence, ibv_wc_status status);
  Outcome outcome_of(RemoteMemory::Result result);

  Context& context_;
  Node& node_;
  const Weather& weather_;
  const std::uint32_t pd_;
  const ibv_qp_type type_;
  const bool may_stage_;

  std::uint32_t own_qpn_ = 0;
  std::uint32_t peer_qpn_ = 0;
  std::uint32_t port_ = 0;
  std::uint32_t qkey_ = 0;
  std::uint32_t mtu_bytes_ = 0;
  std::uint32_t first_psn_ = 0;
  std::uint32_t max_message_ = 0;
  ibv_ah_attr address_{};
  ProcessSlot* process_ = nullptr;
  Arena* arena_ = nullptr;  // null if the peer's number names no process
  QpRecord* record_ = nullptr;
  Route route_;
  RemoteMemory memory_;
};

}  // namespace cqpoll::mock
