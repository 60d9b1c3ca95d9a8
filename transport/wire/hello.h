#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cqpoll/transport.h"

// The bytes of the handshake on the TCP socket; docs/protocol.md describes them.
namespace cqpoll::detail {

// A back end's number in a hello. The numbers are given out in backends/providers.cc.
enum class BackendCode : std::uint8_t {};

// One bit for each addition to the wire that a version 1 peer would take for a violation, such as a new kind of frame.
// A side may use an addition only if both hellos have its bit.
using Features = std::uint64_t;

// The client may go on offering links until one works, a probe may be padded, and a side may say why it hangs up.
inline constexpr Features kPathSearch = 1;
// Streams, operations of several pieces, and rail notes.
inline constexpr Features kBulk = 2;
// The connection may have several rails, and its messages move to another when theirs fails. A server grants it only
// if one of the two sides has several NICs.
inline constexpr Features kFailover = 4;
// From a client: it has several NICs.
inline constexpr Features kSeveralNics = 8;
// The bits from this one on are the application's: ConnectOptions::features and ListenOptions::features.
inline constexpr int kFirstApplicationFeature = 32;

// A link that one side has prepared for the other side.
struct LinkOffer {
  BackendCode backend{};
  std::uint64_t device_id = 0;
  std::string address;  // in the back end's own format
};

// What a side says about its search for a path. It counts only if both hellos have kPathSearch.
struct PathNote {
  enum Flag : std::uint8_t {
    has_other = 1,      // the sender has another path to try if this one fails
    provisional = 2,    // from a client: the link is only for a server without the search
    wants_another = 4,  // from a server: it offers no link, and waits for another hello
    mismatch = 8,       // with that: none of its paths agrees with the client's
    is_trial = 16,      // from a client: the server is to take its path number `trial`, whatever it knows of that path
  };

  bool has(Flag flag) const { return (flags & flag) != 0; }
  void set_if(Flag flag, bool condition) { flags = static_cast<std::uint8_t>(condition ? flags | flag : flags); }
  void clear(Flag flag) { flags = static_cast<std::uint8_t>(flags & ~flag); }

  std::uint8_t flags = 0;
  std::uint8_t trial = 0;
  std::string name;  // "DEVICE:PORT:INDEX" of the sender's path, for people
};

struct Hello {
  static constexpr std::size_t kMinBufferSize = 128;
  static constexpr std::size_t kMaxWindow = 4096;
  static constexpr unsigned kMostInOneHandshake = 256;  // from one side

  std::uint16_t window = 0;       // the most credits that the other side will ever hold
  std::uint32_t buffer_size = 0;  // the longest packet that the other side may send through a device
  std::uint64_t max_message_size = 0;
  Features features = 0;
  std::optional<LinkOffer> link;
  // From a client: a back end that it could offer in place of `link`. From a server: a request for that offer.
  std::optional<BackendCode> other_backend;
  bool takes_tcp = false;  // packets may follow on the socket of the hello
  std::string why_no_link;
  std::string data;  // the user's; only that of a side's first hello counts
  PathNote path{};
};

// The bytes that may follow hellos that chose a device. With the first two, the client says that the device's link does
// not work. The last two need kPathSearch.
inline constexpr char kFallBack = 'T';      // packets follow on the socket
inline constexpr char kAnotherHello = 'R';  // another hello follows
// The sender is alive, and hangs up because its link has failed or fallen silent. Its reason follows, as text.
inline constexpr char kGivesUp = 'F';

std::string encode(const Hello& hello);
std::string encode_refusal(std::string_view reason);

// Collects a hello as it arrives, and never asks for a byte beyond the hello's end.
class HelloReader {
 public:
  // The reader ignores links of other back ends, which only a later release knows.
  explicit HelloReader(std::vector<BackendCode> known_backends) : known_backends_(std::move(known_backends)) {}

  std::size_t bytes_wanted() const;
  // Takes at most bytes_wanted() bytes, and returns the hello once it is whole. Throws Error if the peer sent a
  // refusal, or anything that is not a hello.
  std::optional<Hello> feed(std::string_view bytes);
  // Prepares for another hello.
  void reset() { std::string().swap(received_); }

  const std::string& received() const { return received_; }
  // Whether the received bytes begin as a hello does.
  bool has_magic() const;

 private:
  std::vector<BackendCode> known_backends_;
  std::string received_;
};

}  // namespace cqpoll::detail
