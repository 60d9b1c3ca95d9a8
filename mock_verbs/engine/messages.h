#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"

// What travels through mailboxes. Plain data, as it is stored in shared memory.
namespace cqpoll::mock {

// The sender of a datagram, as the receiver's completion names it.
struct DatagramSource {
  std::uint32_t qpn;
  std::uint16_t lid;
  std::uint8_t service_level;
  bool has_grh;
};

struct Datagram {
  DatagramSource source;
  ibv_ah_attr address;
  bool is_ethernet;
  bool has_immediate;
  bool is_solicited;
  std::uint8_t receive_status;  // a fault
  std::uint32_t qpn;
  std::uint32_t qkey;
  std::uint32_t immediate;
  std::uint32_t length;  // with the header
  std::array<std::byte, sizeof(ibv_grh) + 4096> bytes;
};

// A place on the fabric, by its IP address and by the device behind that.
struct CmAddress {
  static constexpr std::uint32_t kAnyDevice = ~0U;

  sa_family_t family = AF_UNSPEC;
  Gid ip{};  // IPv4 is mapped into IPv6; all zero for any
  std::uint16_t port = 0;
  std::uint32_t device = kAnyDevice;
  std::uint8_t device_port = 0;
  std::uint8_t gid_index = 0;
};

// What one end of a connection tells the other about itself.
struct CmConnParams {
  std::uint32_t qpn = 0;
  std::uint32_t psn = 0;
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::uint8_t flow_control = 0;
  std::uint8_t retry_count = 0;
  std::uint8_t rnr_retry_count = 0;
  std::uint8_t srq = 0;
  std::uint8_t data_length = 0;
  std::array<std::byte, 196> data{};
};

// An id of some process.
struct CmCommId {
  std::uint32_t slot = 0;
  std::uint32_t incarnation = 0;
  std::uint32_t number = 0;  // 0 while it is unknown

  bool operator==(const CmCommId&) const = default;
};

struct CmMessage {
  enum class Kind : std::uint8_t { request, reply, ready_to_use, reject, disconnect, disconnected };

  Kind kind = Kind::request;
  bool for_datagrams = false;
  int reason = 0;
  CmCommId from;
  CmCommId to;
  CmAddress source;
  CmAddress destination;
  CmConnParams params;
};

// Returns the message that rejects `message`, addressed to its sender.
inline CmMessage rejection_of(const CmMessage& message, int reason) {
  return {CmMessage::Kind::reject, message.for_datagrams, reason, message.to, message.from,
          message.destination,     message.source};
}

}  // namespace cqpoll::mock
