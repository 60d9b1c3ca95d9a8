#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "transport/backend_api/path.h"
#include "transport/wire/foreign_wire.h"

// The bytes of brpc's RDMA handshake, and of a baidu_std frame's header; docs/protocol.md describes them.
namespace cqpoll::detail {

const ForeignWire& brpc_wire();

struct BrpcHello {
  static constexpr std::uint32_t kLeastBlockSize = 1024;
  static constexpr std::uint32_t kLeastDepth = 16;
  static constexpr std::uint32_t kGreatestDepth = 4096;
  enum class Version : std::uint8_t { fixed_fields = 2, protobuf = 3 };

  // What the receiver needs in order to connect its QP to the sender's.
  struct Offer {
    std::uint32_t block_size = 0;  // of the sender's receive buffers
    std::uint32_t send_depth = 0;
    std::uint32_t receive_depth = 0;
    std::uint16_t lid = 0;
    IpAddress gid{};
    std::uint32_t qp_number = 0;

    bool is_valid() const;
    bool operator==(const Offer&) const = default;
  };

  Version version = Version::fixed_fields;
  std::optional<Offer> offer;  // empty if the sender declines, or offers what the protocol does not allow
};

std::string encode(const BrpcHello& hello);

// The word with which a client ends the handshake.
inline constexpr std::size_t kBrpcWordBytes = 4;
inline std::string encode_brpc_word(bool uses_rdma) { return {0, 0, 0, static_cast<char>(uses_rdma)}; }
inline bool says_rdma(std::string_view word) { return (word.back() & 1) != 0; }

// Collects the first bytes of a brpc peer, and never asks for a byte beyond a hello's end.
class BrpcHelloReader {
 public:
  // Whether a hello or a frame may begin with these bytes, of which there may be any number but 0.
  static bool may_begin_with(std::string_view bytes);

  // 0 once the hello is whole, or the bytes have turned out to begin a frame. Throws Error for an impossible length.
  std::size_t bytes_wanted() const;
  // Takes at most bytes_wanted() bytes. Throws Error if they begin neither a hello nor a frame.
  void feed(std::string_view bytes);

  const std::string& received() const { return received_; }
  bool has_magic() const;
  // These two need all the bytes that were wanted. The second throws Error for a malformed hello.
  bool begins_frame() const;
  BrpcHello hello() const;

 private:
  std::string received_;
};

}  // namespace cqpoll::detail
