#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"

// The handshake's bytes on TCP; docs/protocol.md describes them.
namespace cqpoll::detail {

// What each side tells the other.
struct Hello {
  static constexpr std::size_t kMinBufferSize = 128;
  static constexpr std::size_t kMaxWindow = 4096;

  Backend backend = Backend::verbs;
  std::uint16_t window = 0;       // packets with frames that the other side may send before it gets credits
  std::uint32_t buffer_size = 0;  // the longest packet that it may send
  std::uint64_t max_message_size = 0;
  std::string link_address;  // the back end's own
};

// The only byte that may follow a hello: "your end-of-stream has arrived".
inline constexpr char kGoodbye = 'G';

std::string encode(const Hello& hello);
std::string encode_refusal(std::string_view reason);

// Collects a hello as it arrives, never asking for a byte beyond it.
class HelloReader {
 public:
  std::size_t bytes_wanted() const;
  // At most bytes_wanted(). Returns the hello once it is whole. Throws Error for a refusal, and for anything foreign.
  std::optional<Hello> feed(std::string_view bytes);

 private:
  std::string received_;
};

}  // namespace cqpoll::detail
