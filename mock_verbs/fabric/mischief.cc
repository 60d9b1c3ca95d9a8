#include "mock_verbs/fabric/mischief.h"

#include <algorithm>

namespace cqpoll::mock {
namespace {

using Kind = Fault::Kind;
using Trigger = Fault::Trigger;

void announce_weather(const Fabric& fabric) {
  fabric.weather().epoch.fetch_add(1);
  fabric.ring_everyone(Topic::contexts);
}

void begin_outage(const Fabric& fabric, const Fault& fault) {
  const auto begin = [&](Outage& outage) {
    outage.ends_at.store(fault.duration ? Clock::now() + *fault.duration : Clock::time_point::max());
    outage.turn(true);
  };
  for (std::uint32_t index = 0; index < fabric.machine().device_count; ++index) {
    if (fault.device.value_or(index) != index) continue;
    Weather::Device& device = fabric.weather().devices[index];
    if (fault.kind == Kind::remove) begin(device.removed);
    for (std::uint32_t port = 1; port <= fabric.machine().devices[index].port_count; ++port) {
      if (fault.kind == Kind::remove || fault.port.value_or(port) != port) continue;
      begin(fault.kind == Kind::flap ? device.ports[port - 1].down : device.ports[port - 1].black_hole);
    }
  }
  announce_weather(fabric);
}

void note_firing(const Fabric& fabric, ArmedFault& armed) {
  armed.fired.store(true);
  fabric.instruments().trace(std::string("fault fires: ") + armed.fault.spec.data());
}

// Counts one occasion for the fault, and fires it if that is one of its own.
void count(const Fabric& fabric, ArmedFault& armed, Mischief& mischief) {
  const Fault& fault = armed.fault;
  const std::uint64_t occasion = armed.seen.fetch_add(1) + 1;
  if (armed.disarmed.load() || occasion < fault.nth || occasion - fault.nth >= fault.times) return;
  note_firing(fabric, armed);
  switch (fault.kind) {
    case Kind::fail: mischief.error = static_cast<int>(fault.value); break;
    case Kind::delay: mischief.delay += *fault.duration; break;
    case Kind::status:
      if (fault.trigger == Trigger::message) {
        mischief.receive_status = static_cast<std::uint8_t>(fault.value);
      } else {
        mischief.status = static_cast<std::uint8_t>(fault.value);
      }
      break;
    default: begin_outage(fabric, fault);
  }
}

template <class Applies>
bool any_armed(const Fabric& fabric, Kind kind, bool firing, Applies applies) {
  for (ArmedFault& armed : fabric.instruments().faults()) {
    if (armed.fault.kind != kind || armed.disarmed.load() || !applies(armed.fault)) continue;
    if (firing) note_firing(fabric, armed);
    return true;
  }
  return false;
}

}  // namespace

Mischief mischief_for_call(const Fabric& fabric, Verb verb) {
  Mischief mischief;
  for (ArmedFault& armed : fabric.instruments().faults()) {
    if (armed.fault.trigger == Trigger::call && armed.fault.verb == verb) count(fabric, armed, mischief);
  }
  return mischief;
}

Mischief mischief_for_request(const Fabric& fabric, bool is_message) {
  Mischief mischief;
  for (ArmedFault& armed : fabric.instruments().faults()) {
    const Trigger trigger = armed.fault.trigger;
    if (trigger == Trigger::request || (trigger == Trigger::message && is_message)) count(fabric, armed, mischief);
  }
  return mischief;
}

bool exceeds_locked_memory(const Fabric& fabric, std::uint64_t bytes) {
  return any_armed(fabric, Kind::memlock, true, [bytes](const Fault& fault) { return bytes > fault.value; });
}

bool has_exit_hook(const Fabric& fabric, bool firing) {
  return any_armed(fabric, Kind::exithook, firing, [](const Fault&) { return true; });
}

Clock::time_point tend_weather(const Fabric& fabric) {
  const Clock::time_point now = Clock::now();
  Clock::time_point next = Clock::time_point::max();
  for (ArmedFault& armed : fabric.instruments().faults()) {
    if (armed.fault.trigger != Trigger::time || armed.seen.load() != 0) continue;
    const Clock::time_point due = armed.armed_at + armed.fault.after;
    if (due <= now) {
      Mischief unused;
      count(fabric, armed, unused);
    } else {
      next = std::min(next, due);
    }
  }
  bool changed = false;
  fabric.weather().for_each_outage([&](Outage& outage) {
    if (!outage.is_on()) return;
    const Clock::time_point end = outage.ends_at.load();
    if (end > now) {
      next = std::min(next, end);
    } else if (outage.turn(false)) {
      changed = true;
    }
  });
  if (changed) announce_weather(fabric);
  return next;
}

void heal(const Fabric& fabric) {
  for (ArmedFault& armed : fabric.instruments().faults()) armed.disarmed.store(true);
  fabric.weather().for_each_outage([](Outage& outage) { outage.turn(false); });
  announce_weather(fabric);
}

}  // namespace cqpoll::mock
