// A peer's packets, each behind a byte of options and a byte of length: frames, reassembly, and reads and writes.
#include <cstdlib>

#include "transport/connection/rma.h"
#include "transport/connection/rx_queue.h"

namespace {

using namespace cqpoll;
using namespace cqpoll::detail;

constexpr std::size_t kLargestMessage = 600;
constexpr std::size_t kRoom = 2000;

struct Exposed {
  Exposed() { table->add(core); }

  std::vector<std::byte> memory{300};
  std::shared_ptr<ExposureTable> table = std::make_shared<ExposureTable>();
  std::shared_ptr<ExposureCore> core = std::make_shared<ExposureCore>(table, Devices(), memory, Access::read_write);
};

// The real token is random, so 0 stands for it.
Violation operate(const Message& request) {
  static const Exposed exposed;
  if (request.size() < sizeof(OperationHeader)) return "short";
  OperationHeader header = header_of(request);
  if (header.token == 0) header.token = exposed.core->key().fixed.token;
  Message reply;
  return serve_operation(*exposed.table, Message(bytes_of(header) + request.to_string().substr(sizeof(header))), reply);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::size_t room = kRoom;
  Receiver receiver({.zerocopy_min_size = 16, .max_message_size = kLargestMessage}, room);
  const auto deliver = [&](const Message& message) {
    if (message.to_string().size() > kLargestMessage || receiver.has_ended()) std::abort();
  };
  Violation violation = nullptr;
  for (std::span input(data, size); input.size() >= 2 && violation == nullptr;) {
    const auto bytes = input.subspan(2, std::min<std::size_t>(input[1], input.size() - 2));
    const BlockRef block(make_heap_block(bytes.size()));  // exactly, so that a byte too far shows
    std::ranges::copy(std::as_bytes(bytes), block->data);
    const LinkEvent packet{LinkEvent::Kind::received, block->capacity, nullptr, block->data,
                           input[0] % 2 != 0 ? block.get() : nullptr};
    input = input.subspan(2 + bytes.size());
    PacketHeader header;
    violation = receiver.read_header(packet, header);
    if (violation == nullptr) violation = receiver.read_frames(packet, deliver, operate);
  }
  receiver.take_message();
  if (room != kRoom) std::abort();
  return 0;
}
