#pragma once

#include <chrono>
#include <cstdint>

#include "mock_verbs/fabric/fabric.h"

// Fires the launch's faults when their triggers occur. Any thread may call these functions, and they take no lock.
namespace cqpoll::mock {

// The combined effect of the faults that fired for one call or one send request.
struct InjectedFault {
  std::chrono::nanoseconds delay{};
  int error = 0;
  std::uint8_t status = IBV_WC_SUCCESS;
  std::uint8_t receive_status = IBV_WC_SUCCESS;
};

InjectedFault inject_into_call(const Fabric& fabric, Verb verb);
// `is_message` is true for a SEND, which consumes a receive at the peer.
InjectedFault inject_into_request(const Fabric& fabric, bool is_message);

// Returns whether a process with `bytes` of locked memory would exceed the cap of a `memlock` fault.
bool exceeds_locked_memory(const Fabric& fabric, std::uint64_t bytes);
// Returns whether an `exithook` fault is armed. Set `firing` when the hook is running, to record that the fault fired.
bool has_exit_hook(const Fabric& fabric, bool firing);
// Returns whether an `oldkernel` fault is armed. The fault counts as fired once a program has depended on the answer.
bool has_old_kernel(const Fabric& fabric);

// Begins and ends the outages whose time has come. Returns the time at which to call again.
Clock::time_point advance_outages(const Fabric& fabric);
// Disarms every fault, and ends every outage.
void heal(const Fabric& fabric);

}  // namespace cqpoll::mock
