#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cqpoll/memory.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// The name that one device has for registered memory: a local key for its own use, or a remote key for its peers.
using MemoryKey = std::uint64_t;

// Memory that a peer has exposed, as one of the peer's devices knows it.
struct RemoteRegion {
  std::uint64_t address = 0;
  std::uint64_t length = 0;
  Access access = Access::read;
  MemoryKey key = 0;

  bool operator==(const RemoteRegion&) const = default;
};

// Pairs of a device's id and the key that the memory has on that device.
using DeviceKeys = std::vector<std::pair<std::uint64_t, MemoryKey>>;

inline std::optional<MemoryKey> key_in(const DeviceKeys& keys, std::uint64_t device_id) {
  for (const auto& [id, key] : keys) {
    if (id == device_id) return key;
  }
  return std::nullopt;
}

// The contents of Exposure::key(); docs/protocol.md describes the bytes.
struct RemoteKey {
  struct Fixed {
    std::uint64_t token = 0;
    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint32_t access = 0;
    std::uint32_t device_count = 0;

    bool operator==(const Fixed&) const = default;
  };
  static constexpr std::size_t kDeviceBytes = 16;
  static constexpr std::uint32_t kOnGpu = 4;  // beside the rights in `access`

  static std::optional<RemoteKey> parse(std::string_view bytes) {
    if (bytes.size() < sizeof(Fixed)) return std::nullopt;
    RemoteKey key{load<Fixed>(bytes.data()), {}};
    bytes.remove_prefix(sizeof(Fixed));
    if (bytes.size() / kDeviceBytes < key.fixed.device_count) return std::nullopt;
    while (key.devices.size() < key.fixed.device_count) {
      key.devices.emplace_back(load<std::uint64_t>(bytes.data()), load<MemoryKey>(&bytes[8]));
      bytes.remove_prefix(kDeviceBytes);
    }
    return key;
  }

  std::string encode() const {
    std::string bytes = bytes_of(fixed);
    for (const auto& [id, key] : devices) bytes.append(bytes_of(id)).append(bytes_of(key));
    return bytes;
  }

  bool allows(Access wanted, std::uint64_t offset, std::uint64_t length) const {
    return (fixed.access & static_cast<std::uint32_t>(wanted)) != 0 && offset <= fixed.length &&
           length <= fixed.length - offset;
  }

  bool operator==(const RemoteKey&) const = default;
  bool is_on_gpu() const { return (fixed.access & kOnGpu) != 0; }

  RemoteRegion region(MemoryKey key) const {
    return {fixed.address, fixed.length, static_cast<Access>(fixed.access & ~kOnGpu), key};
  }

  Fixed fixed;
  DeviceKeys devices;
};

}  // namespace cqpoll::detail
