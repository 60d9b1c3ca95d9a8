#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>

#include "mock_verbs/engine/context.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/pacer.h"
#include "mock_verbs/engine/receive_ring.h"
#include "mock_verbs/engine/remote_memory.h"
#include "mock_verbs/engine/sub_cq.h"

namespace cqpoll::mock {

struct Outcome {
  enum class Kind : std::uint8_t {
    finished,            // The request has finished with `status`.
    receiver_not_ready,  // The peer has no receive posted, and asks for a pause of `rnr_timer`.
    no_response,         // No responder can be reached.
    pending,             // The request is waiting for the peer's agent.
    paced,               // The request is waiting for a port's bandwidth.
    evicted,             // The requester was evicted and starts again. execute() never returns this kind.
  };

  Kind kind = Kind::finished;
  std::uint8_t status = IBV_WC_SUCCESS;
  std::uint8_t rnr_timer = 0;
  std::uint32_t length = 0;
};

// Executes one work request in one step, acting as the NICs of both ends: it checks the keys, claims the peer's
// receive, copies the bytes and writes the peer's completion. The send queue owns the requester and decides when and
// how often to call it. The queue pair's lock guards it.
class Requester {
 public:
  Requester(Node& node, Context& context, std::uint32_t pd, ibv_qp_type type, std::uint32_t counter_stripe)
      : context_(context),
        node_(node),
        link_state_(node_.fabric().link_state()),
        pd_(pd),
        type_(type),
        counter_stripe_(counter_stripe),
        may_stage_(node_.fabric().settings().copy_path == CopyPath::automatic) {}

  // The caller also holds the control lock.
  void connect(std::uint32_t own_qpn, const ibv_qp_attr& attributes);

  void set_qkey(std::uint32_t qkey) { qkey_ = qkey; }
  // The queue pair that `request` is for, and this queue pair's port as the PortCounters number it.
  std::uint32_t target_of(const ibv_send_wr& request) const {
    return type_ == IBV_QPT_UD ? request.wr.ud.remote_qpn : peer_qpn_;
  }
  std::uint32_t port_index() const { return PortCounters::index_of(context_.device(), port_); }

  // Null unless a port of the route has a bandwidth.
  Pacer* pacer() const { return pacer_.get(); }

  // If `receive_status` is an error, a SEND fails the receive that it claims with that status. Fault injection uses
  // this.
  Outcome execute(const ibv_send_wr& request, std::uint8_t receive_status);

 private:
  // What the requester learnt about the peer inside the peer's gate. The route is valid while the gate's identity, the
  // peer's incarnation and the epoch of the link state stay the same.
  struct Route {
    std::uint64_t identity = 0;
    std::uint32_t incarnation = 0;
    std::uint32_t link_epoch = 0;
    std::uint32_t pd = 0;
    std::uint32_t largest_message = 0;  // A longer message meets a difference in MTU, or a switch that drops it.
    bool is_limited_by_switch = false;
    bool serves_fetches = false;
    ReceiveRing receives;
    SubCqWriter sub_cq;
    PortCounters::Traffic* outbound = nullptr;
    PortCounters::Traffic* inbound = nullptr;  // The bytes of a READ or an atomic travel towards the requester.
  };

  ibv_wc_status gather(const ibv_send_wr& request, SgList& local) const;
  [[gnu::cold]] void report_bad_key(const ibv_send_wr& request, const ibv_sge& sge) const;
  Outcome send_datagram(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status);
  Outcome execute_connected(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status);
  bool enter();
  bool refresh_route(ResponderGate::State gate, std::uint32_t incarnation);
  Outcome execute_at_responder(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status);
  [[gnu::cold]] Outcome execute_when_due(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status);

  Outcome send(const ibv_send_wr& request, const SgList& local, std::uint8_t receive_status);
  Outcome send_directly(Cqe entry, ReceiveSlot& slot, const SgList& local);
  Outcome fetch(const ibv_send_wr& request, const SgList& local);
  Outcome transfer(const ibv_send_wr& request, const SgList& local);
  Outcome apply_atomic(const ibv_send_wr& request, const SgList& local);

  const RegionRecord* find_remote(std::uint32_t key, std::uint64_t iova, std::uint64_t length,
                                  std::uint32_t right) const;
  bool may_invalidate(std::uint32_t key) const;
  bool claim_receive(const ibv_send_wr& request, std::size_t length, Cqe& entry);
  Outcome no_receive() const;
  bool complete_receive(const Cqe& entry, const SgList& payload);
  Outcome fail_receive(Cqe entry, ibv_wc_status responder_status, ibv_wc_status requester_status);
  Outcome fail_responder(ResponderError error, ibv_wc_status status);
  Outcome outcome_of(RemoteMemory::Result result);

  Context& context_;
  Node& node_;
  LinkState& link_state_;
  const std::uint32_t pd_;
  const ibv_qp_type type_;
  const std::uint32_t counter_stripe_;
  const bool may_stage_;

  std::uint32_t own_qpn_ = 0;
  std::uint32_t peer_qpn_ = 0;
  std::uint32_t port_ = 0;
  std::uint32_t qkey_ = 0;
  std::uint32_t mtu_bytes_ = 0;
  std::uint32_t first_psn_ = 0;
  std::uint32_t max_message_ = 0;
  std::uint16_t pkey_ = 0;
  bool may_fetch_ = false;
  ibv_ah_attr address_{};
  ProcessSlot* process_ = nullptr;
  Arena* arena_ = nullptr;  // This is null if the peer's QP number names no process slot.
  ArenaMapping* mapping_ = nullptr;
  QpRecord* record_ = nullptr;
  Route route_;
  std::unique_ptr<Pacer> pacer_;
  RemoteMemory memory_;
};

}  // namespace cqpoll::mock
