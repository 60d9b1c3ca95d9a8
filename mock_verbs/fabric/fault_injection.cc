#include "mock_verbs/fabric/fault_injection.h"

#include <algorithm>

namespace cqpoll::mock {
namespace {

using Kind = Fault::Kind;
using Trigger = Fault::Trigger;

void publish_link_change(const Fabric& fabric) {
  fabric.link_state().epoch.fetch_add(1);
  fabric.notify_all(Topic::contexts);
}

void begin_outage(const Fabric& fabric, const Fault& fault) {
  const auto begin = [&](Outage& outage) {
    outage.ends_at.store(fault.duration ? Clock::now() + *fault.duration : Clock::time_point::max());
    outage.set_active(true);
  };
  for (std::uint32_t index = 0; index < fabric.machine().device_count; ++index) {
    if (fault.device.value_or(index) != index) continue;
    LinkState::Device& device = fabric.link_state().devices[index];
    if (fault.kind == Kind::remove) begin(device.removed);
    for (std::uint32_t port = 1; port <= fabric.machine().devices[index].port_count; ++port) {
      if (fault.kind == Kind::remove || fault.port.value_or(port) != port) continue;
      begin(fault.kind == Kind::flap ? device.ports[port - 1].down : device.ports[port - 1].black_hole);
    }
  }
  publish_link_change(fabric);
}

void note_firing(const Fabric& fabric, ArmedFault& armed) {
  armed.fired.store(true);
  fabric.launch_state().trace(std::string("fault fires: ") + armed.fault.spec.data());
}

// Counts one occurrence of the fault's trigger, and fires the fault if `nth` and `times` select this occurrence.
void count(const Fabric& fabric, ArmedFault& armed, InjectedFault& injected) {
  const Fault& fault = armed.fault;
  const std::uint64_t occurrence = armed.seen.fetch_add(1) + 1;
  if (armed.disarmed.load() || occurrence < fault.nth || occurrence - fault.nth >= fault.times) return;
  note_firing(fabric, armed);
  switch (fault.kind) {
    case Kind::fail: injected.error = static_cast<int>(fault.value); break;
    case Kind::delay: injected.delay += *fault.duration; break;
    case Kind::status:
      if (fault.trigger == Trigger::message) {
        injected.receive_status = static_cast<std::uint8_t>(fault.value);
      } else {
        injected.status = static_cast<std::uint8_t>(fault.value);
      }
      break;
    default: begin_outage(fabric, fault);
  }
}

template <class Applies>
bool any_armed(const Fabric& fabric, Kind kind, bool firing, Applies applies) {
  for (ArmedFault& armed : fabric.launch_state().faults()) {
    if (armed.fault.kind != kind || armed.disarmed.load() || !applies(armed.fault)) continue;
    if (firing) note_firing(fabric, armed);
    return true;
  }
  return false;
}

}  // namespace

InjectedFault inject_into_call(const Fabric& fabric, Verb verb) {
  InjectedFault injected;
  for (ArmedFault& armed : fabric.launch_state().faults()) {
    const Trigger trigger = armed.fault.trigger;
    if (trigger == Trigger::call ? armed.fault.verb == verb
                                 : trigger == Trigger::control_call && is_control_call(verb)) {
      count(fabric, armed, injected);
    }
  }
  return injected;
}

InjectedFault inject_into_request(const Fabric& fabric, bool is_message) {
  InjectedFault injected;
  for (ArmedFault& armed : fabric.launch_state().faults()) {
    const Trigger trigger = armed.fault.trigger;
    if (trigger == Trigger::request || (trigger == Trigger::message && is_message)) count(fabric, armed, injected);
  }
  return injected;
}

bool exceeds_locked_memory(const Fabric& fabric, std::uint64_t bytes) {
  return any_armed(fabric, Kind::memlock, true, [bytes](const Fault& fault) { return bytes > fault.value; });
}

bool has_exit_hook(const Fabric& fabric, bool firing) {
  return any_armed(fabric, Kind::exithook, firing, [](const Fault&) { return true; });
}

bool has_old_kernel(const Fabric& fabric) {
  return any_armed(fabric, Kind::oldkernel, true, [](const Fault&) { return true; });
}

Clock::time_point advance_outages(const Fabric& fabric) {
  const Clock::time_point now = Clock::now();
  Clock::time_point next = Clock::time_point::max();
  for (ArmedFault& armed : fabric.launch_state().faults()) {
    if (armed.fault.trigger != Trigger::time || armed.seen.load() != 0) continue;
    const Clock::time_point due = armed.armed_at + armed.fault.after;
    if (due <= now) {
      InjectedFault unused;
      count(fabric, armed, unused);
    } else {
      next = std::min(next, due);
    }
  }
  bool changed = false;
  fabric.link_state().for_each_outage([&](Outage& outage) {
    if (!outage.is_active()) return;
    const Clock::time_point end = outage.ends_at.load();
    if (end > now) {
      next = std::min(next, end);
    } else if (outage.set_active(false)) {
      changed = true;
    }
  });
  if (changed) publish_link_change(fabric);
  return next;
}

void heal(const Fabric& fabric) {
  for (ArmedFault& armed : fabric.launch_state().faults()) armed.disarmed.store(true);
  fabric.link_state().for_each_outage([](Outage& outage) { outage.set_active(false); });
  publish_link_change(fabric);
}

}  // namespace cqpoll::mock
