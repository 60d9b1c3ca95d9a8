#pragma once

#include <list>
#include <map>
#include <memory>

#include "mock_verbs/engine/cm_id.h"
#include "mock_verbs/engine/node.h"

namespace cqpoll::mock {

// Owns a process's connection-manager ids and carries their messages, which wait while a link is down. The node's
// control lock guards it, and its making and destruction too.
class CmExchange final : Agent::Client {
 public:
  explicit CmExchange(Node& node);
  ~CmExchange();

  CmId& add(bool for_datagrams);
  // With the callers that it has not handed over.
  void remove(CmId& id);

  // For the ids.
  const Fabric& fabric() const { return node_.fabric(); }
  CmPorts& ports() { return ports_; }
  CmName own_name() const { return {node_.slot(), fabric().slot(node_.slot()).life.load()}; }
  void wake_at(Clock::time_point time) { node_.agent().wake_at(*this, time); }
  void send(CmMessage message);
  void turn_away(const CmMessage& message, int reason);
  // Only once all that it sent has been received.
  bool has_died(const CmName& peer) const { return lives_[peer.slot] != peer.life; }

 private:
  struct Outgoing {
    CmMessage message;
    Clock::time_point expires;
  };

  void attend() override;
  void dispatch(const CmMessage& message);
  void send_what_can_go();

  Node& node_;
  CmPorts ports_;
  std::map<std::uint32_t, CmId> ids_;
  std::list<Outgoing> outgoing_;
  std::list<CmMessage> beyond_backlog_;               // requests, which their senders would repeat
  std::array<std::uint32_t, kProcessSlots> lives_{};  // as they were before the mail was last collected
};

}  // namespace cqpoll::mock
