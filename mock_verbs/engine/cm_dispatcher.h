#pragma once

#include <list>
#include <map>
#include <memory>

#include "mock_verbs/engine/cm_id.h"
#include "mock_verbs/engine/node_core.h"

namespace cqpoll::mock {

// Owns the connection-manager ids of a process, and sends and receives their messages. A message waits while a link is
// down. Hold the node's control lock for every call, including the constructor and the destructor.
class CmDispatcher final : Agent::Client, CmHost {
 public:
  explicit CmDispatcher(NodeCore& node);
  ~CmDispatcher();

  CmId& add(bool for_datagrams);
  // Closes and destroys the id. Also removes the new ids of any connection requests that the program has not yet read.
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
  // These requests found the listener's backlog full. A real sender would repeat them, so they are tried again later.
  std::list<CmMessage> beyond_backlog_;
  // The incarnation of each process slot, as it was just before the mailboxes were last read.
  std::array<std::uint32_t, kProcessSlots> incarnations_{};
};

}  // namespace cqpoll::mock
