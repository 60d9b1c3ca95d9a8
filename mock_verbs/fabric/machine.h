#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>

#include "mock_verbs/fabric/verb.h"

// Describes the devices that a fabric offers. The structures are plain data, because they are stored in shared memory.
namespace cqpoll::mock {

inline constexpr std::uint32_t kMaxDevices = 8;
inline constexpr std::uint32_t kMaxPorts = 4;
inline constexpr std::uint32_t kMaxGids = 32;
inline constexpr std::uint32_t kMaxSge = 32;

using Gid = std::array<std::uint8_t, 16>;

// These functions convert between an IPv4 address, in network byte order, and its IPv4-mapped IPv6 form.
Gid gid_of_ipv4(std::uint32_t address);
std::uint32_t ipv4_of(const Gid& gid);
inline bool is_ipv4(const Gid& gid) { return gid == gid_of_ipv4(ipv4_of(gid)); }

struct GidEntry {
  Gid gid{};  // All zeros marks a gap in the table.
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;

  bool present() const { return gid != Gid{}; }
  bool operator==(const GidEntry&) const = default;
};

constexpr std::uint32_t bytes_of(ibv_mtu mtu) { return 128U << mtu; }

struct PortSpec {
  bool active = true;
  bool ethernet = true;
  ibv_mtu mtu = IBV_MTU_4096;
  std::uint16_t lid = 0;
  std::array<GidEntry, kMaxGids> gids{};

  // Returns whether a packet that is sent to `address` arrives at this port.
  bool answers_to(const ibv_ah_attr& address) const;
  bool operator==(const PortSpec&) const = default;
};

// The defaults are also the largest values that the engine supports. The object counts apply to each process.
struct Limits {
  std::uint32_t max_qp = 65536;
  std::uint32_t max_cq = 65536;
  std::uint32_t max_srq = 65536;
  std::uint32_t max_pd = 65536;
  std::uint32_t max_mr = 262144;
  std::uint32_t max_qp_wr = 32768;
  std::uint32_t max_srq_wr = 65536;
  std::uint32_t max_cqe = 262143;
  std::uint32_t max_sge = kMaxSge;
  std::uint32_t max_inline = 512;
  std::uint32_t max_rd_atomic = 16;
  std::uint32_t max_message = 1U << 31;

  bool operator==(const Limits&) const = default;
};

struct DeviceSpec {
  std::array<char, 32> name{};
  std::array<char, 200> sysfs_path{};
  std::uint64_t guid = 0;
  std::uint32_t part_id = 1;
  bool openable = true;
  Api api = Api::verbs;
  bool has_rc = true;     // URMA only: the device has RC jetties as well as RM jetties.
  bool uses_ctp = false;  // URMA only: the device uses CTP instead of RTP.
  Limits limits;
  std::uint32_t port_count = 0;
  std::array<PortSpec, kMaxPorts> ports{};

  bool operator==(const DeviceSpec&) const = default;
  // Ports are numbered from 1. Returns null if there is no such port.
  const PortSpec* port(std::uint32_t number) const {
    return number >= 1 && number <= port_count ? &ports[number - 1] : nullptr;
  }
};

struct Machine {
  std::uint32_t device_count = 0;
  std::array<DeviceSpec, kMaxDevices> devices{};

  bool operator==(const Machine&) const = default;
};

std::uint64_t guid_of_device(std::uint32_t index);

// Fills in the GID table of a port that the machine file gave no GIDs: a link-local GID, then 127.0.0.1 if the port is
// RoCE. A URMA port gets a single EID. That EID is not at index 0, because programs must not assume index 0.
void fill_default_gids(DeviceSpec& device, std::uint32_t port_number);

// Returns a machine with two devices: mock0, which has one active RoCE port, and mockub0, which is for URMA.
Machine default_machine();

}  // namespace cqpoll::mock
