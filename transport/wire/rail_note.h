#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "transport/wire/hello.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// Each side numbers its own NICs. A set has one bit for each number.
using NicNumber = std::uint8_t;
using NicSet = std::uint64_t;
inline constexpr NicNumber kMaxNics = 64;
inline constexpr NicSet kAnyNic = ~NicSet{0};

constexpr NicSet only(NicNumber nic) { return nic < kMaxNics ? NicSet{1} << nic : 0; }

// What the two sides of a connection tell each other about its lanes; docs/protocol.md describes the bytes.
struct RailNote {
  enum class Kind : std::uint8_t {
    want_rails = 1,  // from the server, which has a batch
    offer,           // from the client: a link on `nic`, for which the server is to make one on a NIC in `nics`
    answer,     // the server's link, on `nic`; `nics` are the NICs that its options name, and `count` is its max_rails
    refusal,    // the server has no such link; if it has tried one, that was on `nic`
    lost,       // from the server: the messages need another lane
    destroyed,  // the sender has destroyed its link of that lane, which had received `count` packets with frames
  };
  enum Flag : std::uint8_t {
    for_messages = 1,     // with `offer`
    is_rail_healthy = 2,  // with `destroyed`: the lane was not needed, or a stale key has ended it
  };
  struct Fixed {
    std::uint32_t number = 0;  // counts the sender's notes
    Kind kind{};
    std::uint8_t flags = 0;
    NicNumber nic = kMaxNics;
    std::uint8_t address_length = 0;
    std::uint32_t lane = 0;  // the client counts the lanes, and the handshake's is number 0
    std::uint32_t count = 0;
    NicSet nics = 0;
    std::uint64_t device_id = 0;
  };
  static_assert(sizeof(Fixed) == 32);
  static constexpr std::size_t kMaxBytes = Hello::kMinBufferSize - sizeof(PacketHeader);

  static std::optional<RailNote> parse(std::string_view bytes) {
    if (bytes.size() < sizeof(Fixed) || bytes.size() > kMaxBytes) return std::nullopt;
    const auto fixed = load<Fixed>(bytes.data());
    bytes.remove_prefix(sizeof(Fixed));
    if (bytes.size() < fixed.address_length) return std::nullopt;
    return RailNote{fixed, std::string(bytes.substr(0, fixed.address_length)),
                    std::string(bytes.substr(fixed.address_length))};
  }

  std::string encode() const {
    Fixed with_length = fixed;
    with_length.address_length = static_cast<std::uint8_t>(address.size());
    return (bytes_of(with_length) + address + nic_name).substr(0, kMaxBytes);
  }

  bool has(Flag flag) const { return (fixed.flags & flag) != 0; }

  Fixed fixed;
  std::string address{};   // of the link, in its back end's format
  std::string nic_name{};  // for people
};

}  // namespace cqpoll::detail
