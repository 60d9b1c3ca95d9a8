#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

// The bytes of a packet; docs/protocol.md describes them. Every field is little-endian.
namespace cqpoll::detail {

static_assert(std::endian::native == std::endian::little, "structures are copied to the wire as they are");

inline constexpr std::uint8_t kWireVersion = 1;

struct PacketHeader {
  enum Flag : std::uint8_t {
    ping = 1,  // asks for a pong; a side has at most one ping outstanding
    pong = 2,
    open = 4,      // the client has seen the link work, and will not fall back
    end_seen = 8,  // the other side's end-of-stream has arrived
    busy = 16,     // with a ping or a pong: the other side's frames are waiting for this side's handlers
    dropped = 32,  // in place of `end_seen`, if a message before that end-of-stream has reached no handler
    padded = 64,   // with the ping or the pong of a probe: the bytes after the header mean nothing
    note = 128,    // with a ping: the bytes after the header are a RailNote
  };

  std::uint8_t version = kWireVersion;
  std::uint8_t flags = 0;
  std::uint16_t credits = 0;   // how many more packets with frames the other side may send
  std::uint32_t sequence = 0;  // checked on arrival, because not every back end promises order
};
static_assert(sizeof(PacketHeader) == 8);

enum class FrameKind : std::uint8_t {
  last = 1,       // a whole message, or the last part of a message
  part = 2,       // a part of a message or an operation; more follows
  end = 3,        // no more messages follow
  operation = 4,  // like `last`, but for an OperationHeader and its bytes
  loan = 5,       // like `part`, but it holds a Loan in place of the bytes
  stream = 16,    // plus a stream's number: the frames from here on belong to that stream
};

// The user's streams, and one more for the operations of batches.
inline constexpr unsigned kUserStreams = 8;
inline constexpr unsigned kBatchStream = kUserStreams;
inline constexpr unsigned kAllStreams = kUserStreams + 1;

// Names the first bytes of a block in shared memory, which the receiver may read until it returns the block.
struct Loan {
  std::uint32_t block = 0;
  std::uint32_t length = 0;
};

class FrameHeader {
 public:
  FrameHeader() = default;
  FrameHeader(FrameKind kind, std::size_t length)
      : bits_(std::uint32_t{static_cast<std::uint8_t>(kind)} << 24 | static_cast<std::uint32_t>(length)) {}

  FrameKind kind() const { return static_cast<FrameKind>(bits_ >> 24); }
  std::size_t length() const { return bits_ & 0xff'ffff; }

 private:
  std::uint32_t bits_ = 0;
};

// A read or write that the peer's CPU carries out, where the device cannot. The kinds from `read_pieces` on are those
// of batches: a request's `offset` is the number of RemotePieces that follow, and a denial does not end the connection.
struct OperationHeader {
  enum class Kind : std::uint32_t {
    read = 1,
    write,
    done,
    denied,
    read_pieces,
    write_pieces,
    pieces_done,
    pieces_denied
  };
  static constexpr std::size_t kMaxPieces = 256;
  static constexpr std::size_t kMaxBytes = 256 * 1024;
  static constexpr std::size_t kMaxOutstanding = 16;

  Kind kind{};
  std::uint32_t length = 0;
  std::uint64_t token = 0;
  std::uint64_t offset = 0;
};
static_assert(sizeof(OperationHeader) == 24);

// A longer message is large: while it is unfinished, it needs room in its receiver's reassembly_bytes.
inline constexpr std::size_t kLargeAbove = sizeof(OperationHeader) + OperationHeader::kMaxBytes;

struct RemotePiece {
  std::uint64_t offset;
  std::uint64_t length;
};

// Says how the peer broke the protocol. Null if the peer did not.
using Violation = const char*;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <class T>
T load(const void* bytes) {
  T value{};
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

// For bytes that a peer may be changing. The compiler may not read them again in place of keeping what has been
// checked.
template <class T>
T load_once(const void* bytes) {
  auto bits = load<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>(bytes);
  asm("" : "+r"(bits));
  return std::bit_cast<T>(bits);
}

template <class T>
void store(void* bytes, const T& value) {
  std::memcpy(bytes, &value, sizeof(value));
}

}  // namespace cqpoll::detail
