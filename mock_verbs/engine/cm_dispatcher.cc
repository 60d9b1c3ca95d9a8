#include "mock_verbs/engine/cm_dispatcher.h"

#include <algorithm>
#include <set>
#include <utility>

#include "mock_verbs/engine/cm_addresses.h"

namespace cqpoll::mock {
namespace {

using MessageKind = CmMessage::Kind;

constexpr std::chrono::milliseconds kRetryInterval{20};
constexpr std::chrono::seconds kMessageLifetime{10};

}  // namespace

CmDispatcher::CmDispatcher(NodeCore& node) : node_(node), ports_(node.fabric(), node.slot()) {
  for (const Topic topic : {Topic::mailboxes, Topic::contexts}) node_.agent().subscribe(topic, *this);
}

CmDispatcher::~CmDispatcher() {
  for (const Topic topic : {Topic::mailboxes, Topic::contexts}) node_.agent().unsubscribe(topic, *this);
}

CmId& CmDispatcher::add(bool for_datagrams) {
  const std::uint32_t number = node_.new_number();
  CmHost& host = *this;
  return ids_.try_emplace(number, host, fabric(), number, for_datagrams).first->second;
}

void CmDispatcher::remove(CmId& id) {
  for (const CmId::Event& event : id.unread_events()) {
    if (event.new_id != nullptr) remove(*event.new_id);
  }
  id.close();
  ids_.erase(id.number());
}

void CmDispatcher::send(CmMessage message) {
  message.from = {own_comm_id().slot, own_comm_id().incarnation, message.from.number};
  node_.agent().watch(message.to.slot, message.to.incarnation);
  outgoing_.push_back({message, Clock::now() + kMessageLifetime});
  send_outgoing();
}

void CmDispatcher::send_outgoing() {
  using Result = Mailboxes<CmMessage>::Result;
  std::set<std::uint32_t> blocked_ids;  // These ids have a message stuck, which their later messages must not overtake.
  std::erase_if(outgoing_, [&](const Outgoing& each) {
    const CmMessage& message = each.message;
    ProcessSlot& process = node_.fabric().slot(message.to.slot);
    if (process.incarnation.load() != message.to.incarnation || Clock::now() > each.expires) return true;
    const bool can_go = !blocked_ids.contains(message.from.number) && is_up(fabric(), message.source) &&
                        is_up(fabric(), message.destination);
    const auto write = [&](CmMessage& posted) { posted = message; };
    bool is_posted = false;
    if (can_go) {
      Mailboxes<CmMessage>& mailboxes = node_.arena_of(message.to.slot).cm_messages;
      is_posted = mailboxes.post(node_.slot(), message.to.incarnation, write) != Result::full;
    }
    if (!is_posted) {
      blocked_ids.insert(message.from.number);
      return false;
    }
    process.notify(Topic::mailboxes);
    return true;
  });
  if (!outgoing_.empty()) wake_at(Clock::now() + kRetryInterval);
}

void CmDispatcher::dispatch(const CmMessage& message) {
  if (message.kind == MessageKind::request) {
    const auto listener = std::ranges::find_if(ids_, [&](const auto& each) { return each.second.listens_to(message); });
    if (listener == ids_.end()) {
      send(rejection_of(message, kRejectedForNoListener));
      return;
    }
    if (!listener->second.has_room_for_request()) {
      beyond_backlog_.push_back(message);
      return;
    }
    node_.agent().watch(message.from.slot, message.from.incarnation);
    listener->second.add_connect_request(add(message.for_datagrams), message);
    return;
  }
  std::erase_if(beyond_backlog_, [&](const CmMessage& request) { return request.from == message.from; });
  // An active side that gives up early has not yet learnt which id took its request, so its message has no id number.
  const auto id =
      message.to.number != 0
          ? ids_.find(message.to.number)
          : std::ranges::find_if(ids_, [&](const auto& each) { return each.second.has_peer(message.from); });
  if (id != ids_.end()) {
    id->second.receive(message);
    return;
  }
  if (message.kind == MessageKind::reply || message.kind == MessageKind::disconnect) {
    send(rejection_of(message, kRejectedForTimeout));
  }
}

void CmDispatcher::service() {
  for (std::uint32_t slot = 0; slot < kProcessSlots; ++slot) {
    incarnations_[slot] = fabric().slot(slot).incarnation.load();
  }
  const std::list<CmMessage> waiting = std::exchange(beyond_backlog_, {});
  for (const CmMessage& request : waiting) {
    if (!has_died(request.from)) dispatch(request);
  }
  const auto receive = [this](const CmMessage& message) {
    if (ProcessSlot::is_alive(fabric().slot(message.from.slot).incarnation.load())) {
      // The sender may have joined the fabric since the snapshot above.
      incarnations_[message.from.slot] = fabric().slot(message.from.slot).incarnation.load();
    }
    dispatch(message);
  };
  // Every post sends a notification, and a sender that finds a mailbox full retries on a timer. So no sender has to be
  // resumed, and messages that arrive meanwhile need no second pass.
  node_.arena().cm_messages.collect(own_comm_id().incarnation, receive, [](std::uint32_t) {});
  send_outgoing();
  Clock::time_point next = beyond_backlog_.empty() ? Clock::time_point::max() : Clock::now() + kRetryInterval;
  for (auto& [number, id] : ids_) next = std::min(next, id.service());
  wake_at(next);
}

}  // namespace cqpoll::mock
