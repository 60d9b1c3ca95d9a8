#pragma once

#include "transport/memory/exposure.h"

// The reads and writes that a poller carries out for its peer, where no device can.
namespace cqpoll::detail {

// Both throw std::bad_alloc.
inline Message message_of(const OperationHeader& header) { return Message(std::as_bytes(std::span(&header, 1))); }
// Checks the request, carries it out if `exposures` allow it, and makes the reply.
Violation serve_operation(const ExposureTable& exposures, Message request, Message& reply);

// The message must be at least as long as the header.
inline OperationHeader header_of(const Message& message) {
  OperationHeader header;
  message.copy_to(std::as_writable_bytes(std::span(&header, 1)));
  return header;
}

}  // namespace cqpoll::detail
