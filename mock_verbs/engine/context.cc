#include "mock_verbs/engine/context.h"

#include "mock_verbs/fabric/fault_injection.h"

namespace cqpoll::mock {

Context::Context(std::shared_ptr<NodeCore> node, std::uint32_t device)
    : node_(std::move(node)), device_(device), removals_at_opening_(link_state().removed.changes.load()) {
  if (removals_at_opening_ % 2 != 0) refuse(ENODEV, "the device has been removed");
  if (!spec().openable) refuse(EACCES, "the device is described as one that cannot be opened");
  for (std::uint32_t port = 0; port < kMaxPorts; ++port) {
    port_changes_reported_[port] = link_state().ports[port].down.changes.load();
  }
  const std::lock_guard lock(node_->control_mutex());
  chaos_ = node_->new_chaos();
  node_->agent().subscribe(Topic::contexts, *this);
  node_->agent().wake_at(*this, Clock::now());  // The first service() sets the timers of faults that are not due yet.
}

Context::~Context() {
  const std::lock_guard lock(node_->control_mutex());
  node_->agent().unsubscribe(Topic::contexts, *this);
}

void Context::deliver(EventQueue& queue, Event event) {
  if (!chaos_) {
    queue.push(event);
    return;
  }
  const std::lock_guard lock(late_mutex_);
  const std::chrono::microseconds delay = chaos_->delay();
  if (delay.count() == 0 && late_.empty()) {
    queue.push(event);
    return;
  }
  late_.push_back({Clock::now() + delay, &queue, event});
  node_->agent().wake_at(*this, late_.front().due);
}

void Context::forget(void* subject) {
  const std::lock_guard lock(late_mutex_);
  std::erase_if(late_, [subject](const LateEvent& late) { return late.event.subject == subject; });
}

void Context::service() {
  node_->agent().wake_at(*this, advance_outages(node_->fabric()));
  report_link_changes();
  const std::lock_guard lock(late_mutex_);
  while (!late_.empty() && (late_.front().due <= Clock::now() || removal_reported_)) {
    late_.front().queue->push(late_.front().event);
    late_.pop_front();
  }
  if (!late_.empty()) node_->agent().wake_at(*this, late_.front().due);
}

void Context::report_link_changes() {
  if (removal_reported_) return;
  if (is_removed()) {
    removal_reported_ = true;
    for (RemovalListener* listener : listeners_) listener->on_device_removed();
    events_.push({nullptr, IBV_EVENT_DEVICE_FATAL, 0});
    events_.hang_up();
    return;
  }
  for (std::uint32_t port = 1; port <= spec().port_count; ++port) {
    std::uint32_t& reported = port_changes_reported_[port - 1];
    while (reported != link_state().ports[port - 1].down.changes.load()) {
      ++reported;
      const ibv_event_type type = reported % 2 != 0 ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE;
      if (spec().port(port)->active) deliver(events_, {nullptr, type, static_cast<int>(port)});
    }
  }
}

}  // namespace cqpoll::mock
