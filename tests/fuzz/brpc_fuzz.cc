// Feeds a brpc peer's bytes, in pieces of any size, to the reader of its hello and to the sink that finds its frames.
// In the input, they follow one byte of options and one byte with the length of the pieces.
#include "tests/fuzz/server.h"
#include "transport/brpc/brpc_hello.h"
#include "transport/connection/unframed_sink.h"

namespace {

using namespace cqpoll;
using namespace cqpoll::detail;

void read_as_hello(std::string_view bytes, std::size_t piece_size) try {
  BrpcHelloReader reader;
  while (reader.bytes_wanted() != 0) {
    if (bytes.empty()) return;
    const std::string_view piece = bytes.substr(0, std::min(reader.bytes_wanted(), piece_size));
    bytes.remove_prefix(piece.size());
    reader.feed(piece);
  }
  if (reader.begins_frame()) return;
  const BrpcHello hello = reader.hello();
  require(!hello.offer || hello.offer->is_valid());
  const std::string again = encode(hello);
  BrpcHelloReader second;
  second.feed(again.substr(0, 8));
  require(second.bytes_wanted() == again.size() - 8);
  second.feed(again.substr(8));
  require(second.hello().offer == hello.offer);
} catch (const Error& error) {
  require(error.code() == Errc::protocol_error);
}

struct SilentObserver final : RxQueue::Observer {
  void on_peer_closing() noexcept override { require(false); }
  void on_peer_end() noexcept override { require(false); }
  Violation on_operation(Message /*operation*/) override { std::abort(); }
  void on_message_dropped() noexcept override { require(false); }
  void on_ready_for_frames() noexcept override {}
};

// Every message must be the next whole frame of the input. A bit of `pauses` pauses the queue for one try.
void read_as_frames(std::string bytes, std::size_t piece_size, std::uint8_t pauses) {
  std::string_view undelivered = bytes;
  const auto on_message = [&](Connection&, const Message& message) {
    const std::string frame = message.to_string();
    require(frame.size() <= kLargestMessage && undelivered.starts_with(frame));
    require(brpc_wire().message_size(reinterpret_cast<const std::byte*>(frame.data())) == frame.size());
    undelivered.remove_prefix(frame.size());
  };
  HandlerSet handlers(nullptr, {.on_message = on_message}, nullptr);
  handlers.add_handle();
  ReassemblyBudget budget(kLargestMessage, kLargestMessage);
  const TimeSlice slice;
  SilentObserver observer;
  Counter bytes_received;
  RxQueue queue({.max_message_size = kLargestMessage}, budget, slice, handlers, observer, bytes_received);
  UnframedSink sink(brpc_wire(), queue, slice, kLargestMessage);
  for (std::size_t offset = 0; offset < bytes.size(); offset += piece_size) {
    Piece piece{nullptr, reinterpret_cast<std::byte*>(&bytes[offset]), std::min(piece_size, bytes.size() - offset)};
    pauses = std::rotl(pauses, 1);
    for (const bool is_paused : {(pauses & 1) != 0, false}) {
      queue.set_paused(is_paused);
      if (piece.size != 0 && sink.on_frames(piece) != nullptr) return;
    }
    require(piece.size == 0);
  }
  require(undelivered.size() < brpc_wire().header_bytes ||
          brpc_wire().message_size(reinterpret_cast<const std::byte*>(undelivered.data())) > undelivered.size());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size < 2) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 2, size - 2);
  read_as_hello(bytes, data[1] + 1U);
  read_as_frames(std::string(bytes), data[1] + 1U, data[0]);
  return 0;
}
