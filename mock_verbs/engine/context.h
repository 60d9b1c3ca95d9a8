#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>

#include "mock_verbs/engine/event_queue.h"
#include "mock_verbs/engine/node.h"

namespace cqpoll::mock {

// One opened device. Outlives every object made on it.
class Context {
 public:
  Context(std::shared_ptr<Node> node, std::uint32_t device) : node_(std::move(node)), device_(device) {}

  Node& node() const { return *node_; }
  std::uint32_t device() const { return device_; }
  const DeviceSpec& spec() const { return node_->fabric().header().machine.devices[device_]; }
  const Limits& limits() const { return spec().limits; }

  EventQueue& events() { return events_; }
  void raise(ibv_event_type type, void* subject) { events_.push({subject, type, 0}); }

 private:
  std::shared_ptr<Node> node_;
  const std::uint32_t device_;
  EventQueue events_;
};

}  // namespace cqpoll::mock
