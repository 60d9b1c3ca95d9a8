#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "mock_verbs/fabric/machine.h"

// The messages that travel through mailboxes. They are plain data, because they are stored in shared memory.
namespace cqpoll::mock {

// The sender of a datagram, as the receiver's completion reports it.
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
  std::uint8_t receive_status;  // An injected error for the receive, or IBV_WC_SUCCESS.
  std::uint32_t qpn;
  std::uint32_t qkey;
  std::uint32_t immediate;
  std::uint32_t length;  // The length includes the GRH.
  std::array<std::byte, sizeof(ibv_grh) + 4096> bytes;
};

// An IP address and port on the fabric, and the device port that serves the address.
struct CmAddress {
  static constexpr std::uint32_t kAnyDevice = ~0U;

  sa_family_t family = AF_UNSPEC;
  Gid ip{};  // An IPv4 address is mapped into IPv6. All zeros means the wildcard address.
  std::uint16_t port = 0;
  std::uint32_t device = kAnyDevice;
  std::uint8_t device_port = 0;
  std::uint8_t gid_index = 0;
};

// The parameters that one end of a connection sends to the other end, as in rdma_conn_param.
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

// A communication ID, which names a CmId of any process on the fabric.
struct CmCommId {
  std::uint32_t slot = 0;
  std::uint32_t incarnation = 0;
  std::uint32_t number = 0;  // The number is 0 while the id is not known yet.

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
