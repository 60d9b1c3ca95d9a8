#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"

// The handshake's bytes on TCP; docs/protocol.md describes them.
namespace cqpoll::detail {

// A link that a side has made ready for the other.
struct LinkOffer {
  Backend backend = Backend::verbs;
  std::uint64_t device_id = 0;
  std::string address;  // the back end's own
};

// What each side tells the other.
struct Hello {
  static constexpr std::size_t kMinBufferSize = 128;
  static constexpr std::size_t kMaxWindow = 4096;

  std::uint16_t window = 0;       // the most credits that the other side will ever hold
  std::uint32_t buffer_size = 0;  // the longest packet that it may send through a device
  std::uint64_t max_message_size = 0;
  std::optional<LinkOffer> link;
  // A client's: it would offer a link of another kind. A server's: it asks for one of this kind.
  std::optional<Backend> other_kind;
  bool takes_tcp = false;
  std::string why_no_link;
  std::string data;  // the user's
};

// The only byte that may follow a hello that led to a device: the client's "that does not work; packets follow here".
inline constexpr char kFallBack = 'T';

std::string encode(const Hello& hello);
std::string encode_refusal(std::string_view reason);

// Collects a hello as it arrives, never asking for a byte beyond it.
class HelloReader {
 public:
  std::size_t bytes_wanted() const;
  // At most bytes_wanted(). Returns the hello once it is whole. Throws Error for a refusal, and for anything foreign.
  std::optional<Hello> feed(std::string_view bytes);

  const std::string& received() const { return received_; }
  // Whether that begins as a hello does.
  bool is_ours() const;

 private:
  std::string received_;
};

}  // namespace cqpoll::detail
