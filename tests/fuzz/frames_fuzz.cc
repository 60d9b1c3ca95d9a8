// Feeds a peer's packets to a lane and its RxQueue, and so covers headers, flags, credits, the backlog, frames,
// reassembly, and the serving of reads and writes. In the input, each packet follows one byte of options and one byte
// of length.
#include "tests/fuzz/server.h"

namespace {

using namespace cqpoll::detail;

// A block of the exact size on the heap, so that reading one byte too far shows.
BlockRef make_exact_block(std::size_t size) {
  auto* block = new BorrowedBlock;
  auto* bytes = new std::byte[size];
  block->data = bytes;
  block->on_release = [bytes] { delete[] bytes; };
  return BlockRef(block);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Server server;
  std::span input(data, size);
  while (input.size() >= 2) {
    const auto bytes = input.subspan(2, std::min<std::size_t>(input[1], input.size() - 2));
    const BlockRef block = make_exact_block(bytes.size());
    std::ranges::copy(std::as_bytes(bytes), block->data);
    if (!server.take({block->data, bytes.size()}, (input[0] & 1) != 0 ? block.get() : nullptr, input[0])) break;
    input = input.subspan(2 + bytes.size());
  }
  return 0;
}
