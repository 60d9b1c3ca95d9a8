// Feeds a peer's message to each RPC codec, and checks that what a codec has read survives being written and read
// again. In the input, the message follows one byte with the length of its pieces.
#include <google/protobuf/wrappers.pb.h>

#include <cstdlib>

#include "transport/adapters/protobuf/codec.h"

namespace {

using namespace cqpoll;
using namespace cqpoll::detail;

void require(bool holds) {
  if (!holds) std::abort();
}

// Each piece has a block of the exact size on the heap, so that reading one byte too far shows.
Message in_pieces(std::span<const std::byte> bytes, std::size_t piece_size) {
  Message message;
  for (; !bytes.empty(); bytes = bytes.subspan(std::min(piece_size, bytes.size()))) {
    const auto piece = std::make_shared<std::vector<std::byte>>(
        bytes.begin(), bytes.begin() + std::ssize(bytes.first(std::min(piece_size, bytes.size()))));
    message.append(Message::borrow(*piece, [piece] {}));
  }
  return message;
}

void read_and_write(const Codec& codec, const Message& message) {
  Header header;
  std::string storage;
  if (!codec.decode(message, header, storage)) return;
  require(header.body.start <= header.body.end() && header.body.end() <= message.size());
  require(header.text.size() <= kMaxTextSize);
  google::protobuf::BytesValue body;
  if (!read_body(message, header.body, body)) body.Clear();
  const Message attachment = message.slice(header.body.end());
  require(codec.has_extensions() || (attachment.empty() && header.metadata.empty()));

  const Message reply =
      codec.encode_reply(header.call, {body, unless_empty(header.metadata), unless_empty(attachment)});
  Header again;
  std::string other_storage;
  google::protobuf::BytesValue body_again;
  require(codec.decode(reply, again, other_storage) && read_body(reply, again.body, body_again));
  require(again.kind == Header::Kind::reply && again.call == header.call && again.metadata == header.metadata);
  require(body_again.value() == body.value() && reply.slice(again.body.end()).to_string() == attachment.to_string());

  const Message failure = codec.encode_failure(header.call, {Status::failed, header.text, header.application_code});
  again = {};
  require(codec.decode(failure, again, other_storage) && again.kind == Header::Kind::failure &&
          again.text == header.text);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const Message message = in_pieces(std::as_bytes(std::span(data + 1, size - 1)), data[0] + 1U);
  for (const Codec* codec : {&envelope_codec(false), &envelope_codec(true), &baidu_std_codec()})
    read_and_write(*codec, message);
  return 0;
}
