#pragma once

#include <chrono>
#include <cstdint>

#include "mock_verbs/fabric/fabric.h"

// Sets off the launch's faults when their moment comes. Any thread; no lock is taken.
namespace cqpoll::mock {

// What is to befall one call or request.
struct InjectedFault {
  std::chrono::nanoseconds delay{};
  int error = 0;
  std::uint8_t status = IBV_WC_SUCCESS;
  std::uint8_t receive_status = IBV_WC_SUCCESS;
};

InjectedFault inject_into_call(const Fabric& fabric, Verb verb);
// `is_message`: a SEND, which takes a receive.
InjectedFault inject_into_request(const Fabric& fabric, bool is_message);

// Whether a process that would have `bytes` locked is over a cap.
bool exceeds_locked_memory(const Fabric& fabric, std::uint64_t bytes);
// Whether an exit hook is asked for. `firing` says that it is running now.
bool has_exit_hook(const Fabric& fabric, bool firing);

// Begins and ends the outages whose time has come. Returns when to call again.
Clock::time_point advance_outages(const Fabric& fabric);
// Disarms every fault, and ends every outage.
void heal(const Fabric& fabric);

}  // namespace cqpoll::mock
