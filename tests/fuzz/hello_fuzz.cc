// Feeds a peer's hello to the reader in pieces of any size, and parses the addresses and keys that a peer can send.
#include <cstdlib>

#include "transport/backends/rdma/urma/urma_address.h"
#include "transport/backends/rdma/verbs/verbs_queue_pair.h"
#include "transport/wire/hello.h"
#include "transport/wire/remote_key.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  using namespace cqpoll::detail;
  if (size == 0) return 0;
  std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  if (const auto key = RemoteKey::parse(bytes); key && !bytes.starts_with(key->encode())) std::abort();

  const std::vector known_backends{BackendCode{1}, BackendCode{2}};
  HelloReader reader(known_backends);
  std::optional<Hello> hello;
  while (!hello && !bytes.empty()) {
    const std::string_view piece = bytes.substr(0, std::min<std::size_t>(reader.bytes_wanted(), data[0] + 1U));
    bytes.remove_prefix(piece.size());
    hello = reader.feed(piece);
  }
  if (!hello) return 0;
  if (hello->window == 0 || hello->window > Hello::kMaxWindow || hello->buffer_size < Hello::kMinBufferSize)
    std::abort();

  const std::string again = encode(*hello);
  HelloReader second(known_backends);
  second.feed(again.substr(0, 8));
  if (encode(second.feed(again.substr(8)).value()) != again) std::abort();
  if (!hello->link) return 0;
  UrmaAddress::parse(UrmaErrors(cqpoll::error_category()), hello->link->address).describe();
  VerbsAddress::parse(hello->link->address).describe();
  return 0;
} catch (const cqpoll::Error&) {
  return 0;
}
