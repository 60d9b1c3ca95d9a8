#pragma once

#include <absl/status/status.h>
#include <grpc/event_engine/event_engine.h>

#include <string>
#include <system_error>

namespace cqpoll::detail {

using grpc_event_engine::experimental::EndpointConfig;
using grpc_event_engine::experimental::EventEngine;
using grpc_event_engine::experimental::MemoryAllocator;
using grpc_event_engine::experimental::MemoryAllocatorFactory;
using grpc_event_engine::experimental::SliceBuffer;
using ResolvedAddress = EventEngine::ResolvedAddress;
using StatusCallback = absl::AnyInvocable<void(absl::Status)>;

// Whatever ends a connection is UNAVAILABLE, which tells gRPC and its callers that another connection may work.
inline absl::Status unavailable(const std::string& cause) { return absl::UnavailableError("cqpoll: " + cause); }

inline absl::Status unavailable(const std::string& action, int error_number) {
  return unavailable(action + ": " + std::system_category().message(error_number));
}

}  // namespace cqpoll::detail
