#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "mock_verbs/engine/event_queue.h"
#include "mock_verbs/engine/node_core.h"

namespace cqpoll::mock {

// An opened device, and the events that the device raises. The front end's OpenDevice owns the context. The context
// keeps the node alive, and outlives every object that is created on it.
class Context final : Agent::Client {
 public:
  // An object made on the context that has to stop working when the device is removed.
  class RemovalListener {
   public:
    // The agent calls this at most once, with the control lock held.
    virtual void on_device_removed() = 0;

   protected:
    ~RemovalListener() = default;
  };

  // The constructor and the destructor take the control lock themselves.
  Context(std::shared_ptr<NodeCore> node, std::uint32_t device);
  ~Context();

  NodeCore& node() const { return *node_; }
  std::uint32_t device() const { return device_; }
  const DeviceSpec& spec() const { return node_->fabric().machine().devices[device_]; }
  Api api() const { return spec().api; }
  const Limits& limits() const { return spec().limits; }
  bool is_port_active(std::uint32_t port) const {
    return spec().port(port)->active && !link_state().ports[port - 1].down.is_active();
  }
  // Removal is permanent for this context. If the device comes back, the program has to open it again.
  bool is_removed() const { return link_state().removed.changes.load() != removals_at_opening_; }

  // The caller holds the control lock. A listener must be removed before it is destroyed.
  void add_listener(RemovalListener& listener) { listeners_.insert(&listener); }
  void remove_listener(RemovalListener& listener) { listeners_.erase(&listener); }

  // Any thread may call the functions of this group.
  EventQueue& events() { return events_; }
  void raise(ibv_event_type type, void* subject) { deliver(events_, {subject, type, 0}); }
  // Pushes the event to `queue`. Chaos may delay the event, but events always keep their order.
  void deliver(EventQueue& queue, Event event);
  // Drops the delayed events about `subject`. Call this when the subject is being destroyed.
  void forget(void* subject);

 private:
  struct LateEvent {
    Clock::time_point due;
    EventQueue* queue = nullptr;
    Event event;
  };

  const LinkState::Device& link_state() const { return node_->fabric().link_state().devices[device_]; }
  void service() override;
  void report_link_changes();

  std::shared_ptr<NodeCore> node_;
  const std::uint32_t device_;
  EventQueue events_;
  std::set<RemovalListener*> listeners_;

  // Only the agent changes the members of this group.
  const std::uint32_t removals_at_opening_;
  bool removal_reported_ = false;
  std::array<std::uint32_t, kMaxPorts> port_changes_reported_{};

  std::mutex late_mutex_;
  std::optional<Chaos> chaos_;
  std::deque<LateEvent> late_;
};

}  // namespace cqpoll::mock
