#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "mock_verbs/fabric/verb.h"

// Describes the devices that a fabric offers. The structures are plain data, because they are stored in shared memory.
namespace cqpoll::mock {

inline constexpr std::uint32_t kMaxDevices = 8;
inline constexpr std::uint32_t kMaxPorts = 4;
inline constexpr std::uint32_t kMaxGids = 32;
inline constexpr std::uint32_t kMaxPkeys = 8;
inline constexpr std::uint32_t kMaxSge = 32;

using Gid = std::array<std::uint8_t, 16>;

// These functions convert between an IPv4 address, in network byte order, and its IPv4-mapped IPv6 form.
Gid gid_of_ipv4(std::uint32_t address);
std::uint32_t ipv4_of(const Gid& gid);
inline bool is_ipv4(const Gid& gid) { return gid == gid_of_ipv4(ipv4_of(gid)); }
std::string text_of(const Gid& gid);

struct GidEntry {
  // URMA only. An EID of no particular kind reaches every other such EID, by either path.
  enum class Kind : std::uint8_t { any, primary, port };

  Gid gid{};  // All zeros marks a gap in the table.
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
  Kind kind = Kind::any;
  std::uint16_t cable = 0;  // A port's EID reaches only the EIDs on the same cable.

  bool present() const { return gid != Gid{}; }
  bool operator==(const GidEntry&) const = default;
};

constexpr std::uint32_t bytes_of(ibv_mtu mtu) { return 128U << mtu; }

struct LinkRate {
  std::uint32_t gbps;
  std::uint8_t lanes;
  std::uint8_t speed;  // The code of a lane's speed, as in ibv_port_attr::active_speed.
  std::array<char, 4> speed_name;

  bool operator==(const LinkRate&) const = default;
};
inline constexpr LinkRate kDefaultRate{100, 4, 32, {"EDR"}};

struct PortSpec {
  bool active = true;
  bool ethernet = true;
  ibv_mtu mtu = IBV_MTU_4096;
  std::uint16_t lid = 0;
  std::array<GidEntry, kMaxGids> gids{};
  std::array<std::uint16_t, kMaxPkeys> pkeys{0xffff};
  std::uint32_t pkey_count = 1;
  std::uint32_t network = 0;          // A port reaches only the ports of its own network.
  ibv_mtu switch_mtu = IBV_MTU_4096;  // The port's switch drops longer packets.
  LinkRate rate = kDefaultRate;       // The rate is only reported. It does not pace the traffic.
  std::uint64_t bandwidth = 0;        // The bytes a second that pass in each direction. 0 is no limit.
  std::array<char, 16> netdev{"lo"};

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
  std::uint32_t max_cqe = 4194303;
  std::uint32_t max_sge = kMaxSge;
  std::uint32_t max_sge_rd = kMaxSge;
  std::uint32_t max_inline = 512;
  std::uint32_t max_rd_atomic = 16;
  std::uint32_t max_message = 1U << 31;

  bool operator==(const Limits&) const = default;
};

// The ways in which one driver differs from another. docs/mock-vendors.md gives the source of each.
struct Quirks {
  // What becomes of a send that is posted in the error state.
  enum class LateSend : std::uint8_t { flushed, lost_behind_unsignalled_sends, refused };

  LateSend late_send = LateSend::flushed;
  bool refuses_inline_size_without_errno = false;
  bool keeps_inline_bytes_in_sges = false;
  bool hides_flushed_shared_receives = false;
  bool purges_completions_at_destroy = false;
  bool refuses_empty_regions = false;
  bool resolves_neighbours = false;  // RTR fails, after a wait, if nobody has the destination GID.
  // These are URMA's.
  bool has_kinds_of_eid = false;  // By default, the device has a primary EID and a port's EID.
  bool ignores_rnr_retry = false;
  bool reports_ports_as_active = false;
  bool frees_removed_devices = false;

  bool operator==(const Quirks&) const = default;
};

// A device that is not `infiniband`, which includes RoCE, can be opened and queried but makes no queue pair.
enum class Transport : std::uint8_t { infiniband, iwarp, efa };

struct DeviceSpec {
  std::array<char, 32> name{};
  std::array<char, 200> sysfs_path{};
  std::array<char, 200> pci_path{};  // The device's folder in /sys/devices.
  std::int32_t numa_node = 0;
  std::uint64_t guid = 0;
  std::uint32_t vendor_id = 0x026371;
  std::uint32_t part_id = 1;
  std::uint32_t comp_vectors = 1;
  Transport transport = Transport::infiniband;
  bool has_distinct_keys = false;  // A region's lkey and rkey differ.
  bool openable = true;
  Api api = Api::verbs;
  bool has_rc = true;  // This and the next two are URMA's. Every device has RM jetties.
  bool has_rtp = true;
  bool has_ctp = false;
  Limits limits;
  Quirks quirks;
  std::uint32_t port_count = 0;
  std::array<PortSpec, kMaxPorts> ports{};

  bool operator==(const DeviceSpec&) const = default;
  bool is_bonding() const { return api == Api::urma && std::string_view(name.data()).starts_with("bonding_dev"); }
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

// Puts the device behind a root port of its own, in a PCI domain that no real host is likely to have.
void fill_default_pci_path(DeviceSpec& device, std::uint32_t index);

// Fills in the GID table of a port that the machine file gave no GIDs: a link-local GID, then 127.0.0.1 if the port is
// RoCE. A URMA port gets a single EID, which is not at index 0, because programs must not assume index 0. If its driver
// has kinds of EID, it gets a primary EID and a port's EID. A bonding device gets only a primary EID.
void fill_default_gids(DeviceSpec& device, std::uint32_t port_number);

}  // namespace cqpoll::mock
