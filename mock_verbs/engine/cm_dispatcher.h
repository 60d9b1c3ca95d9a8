#pragma once

#include <list>
#include <map>
#include <memory>

#include "mock_verbs/engine/cm_id.h"
#include "mock_verbs/engine/node_core.h"

namespace cqpoll::mock {

// Owns a process's connection-manager ids and carries their messages, which wait while a link is down. The node's
// control lock guards it, and its making and destruction too.
class CmDispatcher final : Agent::Client, CmHost {
 public:
  explicit CmDispatcher(NodeCore& node);
  ~CmDispatcher();

  CmId& add(bool for_datagrams);
  // With the callers that it has not handed over.
  void remove(CmId& id);

  const Fabric& fabric() const { return node_.fabric(); }

 private:
  struct Outgoing {
    CmMessage message;
    Clock::time_point expires;
  };

  void send(CmMessage message) override;
  void wake_at(Clock::time_point time) override { node_.agent().wake_at(*this, time); }
  CmPorts& ports() override { return ports_; }
  CmCommId own_comm_id() const override { return {node_.slot(), fabric().slot(node_.slot()).incarnation.load()}; }
  bool has_died(const CmCommId& peer) const override { return incarnations_[peer.slot] != peer.incarnation; }

  void service() override;
  void dispatch(const CmMessage& message);
  void send_outgoing();

  NodeCore& node_;
  CmPorts ports_;
  std::map<std::uint32_t, CmId> ids_;
  std::list<Outgoing> outgoing_;
  std::list<CmMessage> beyond_backlog_;                      // requests, which their senders would repeat
  std::array<std::uint32_t, kProcessSlots> incarnations_{};  // as they were before the mail was last collected
};

}  // namespace cqpoll::mock
