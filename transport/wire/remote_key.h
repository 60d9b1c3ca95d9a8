#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/backend_api/work_request.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// By the device's id.
using DeviceKeys = std::vector<std::pair<std::uint64_t, MemoryKey>>;

inline std::optional<MemoryKey> key_in(const DeviceKeys& keys, std::uint64_t device_id) {
  for (const auto& [id, key] : keys) {
    if (id == device_id) return key;
  }
  return std::nullopt;
}

// What Exposure::key() says; docs/protocol.md describes the bytes.
struct RemoteKey {
  struct Fixed {
    std::uint64_t token = 0;
    std::uint64_t address = 0;
    std::uint64_t length = 0;
    std::uint32_t access = 0;
    std::uint32_t device_count = 0;
  };
  static constexpr std::size_t kDeviceBytes = 16;

  static std::optional<RemoteKey> parse(std::string_view bytes) {
    if (bytes.size() < sizeof(Fixed)) return std::nullopt;
    RemoteKey key{load<Fixed>(bytes.data()), {}};
    bytes.remove_prefix(sizeof(Fixed));
    if (bytes.size() / kDeviceBytes < key.fixed.device_count) return std::nullopt;
    for (; key.devices.size() < key.fixed.device_count; bytes.remove_prefix(kDeviceBytes)) {
      key.devices.emplace_back(load<std::uint64_t>(bytes.data()), load<MemoryKey>(&bytes[8]));
    }
    return key;
  }

  std::string encode() const {
    std::string bytes = bytes_of(fixed);
    for (const auto& [id, key] : devices) bytes += bytes_of(id) + bytes_of(key);
    return bytes;
  }

  bool allows(Access wanted, std::uint64_t offset, std::uint64_t length) const {
    return (fixed.access & static_cast<std::uint32_t>(wanted)) != 0 && offset <= fixed.length &&
           length <= fixed.length - offset;
  }

  RemoteRegion region(MemoryKey key) const {
    return {fixed.address, fixed.length, static_cast<Access>(fixed.access), key};
  }

  Fixed fixed;
  DeviceKeys devices;
};

}  // namespace cqpoll::detail
