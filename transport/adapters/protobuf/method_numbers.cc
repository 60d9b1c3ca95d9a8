#include "transport/adapters/protobuf/method_numbers.h"

#include "transport/adapters/protobuf/envelope.h"

namespace cqpoll::detail {
namespace {

Message message_of(Envelope envelope, std::string_view name) {
  envelope.text_size = static_cast<std::uint16_t>(name.size());
  MessageWriter writer(sizeof(envelope) + name.size());
  writer.write_value(envelope);
  writer.write(name);
  return writer.take();
}

}  // namespace

// Another thread may have added the name since the caller looked.
std::uint8_t MethodNumbers::add(std::string_view name) {
  if (count_.load() == kMostMethods || name.size() > kLongestName) return 0;
  const std::lock_guard lock(adding_);
  const std::size_t index = std::min(index_of(name), count_.load());
  if (index == kMostMethods) return 0;
  if (index == count_.load()) {
    names_[index] = name;
    ++count_;
  }
  return static_cast<std::uint8_t>(index + 1);
}

Message MethodNumbers::announcement_of(std::uint8_t number) const {
  Envelope envelope = Envelope::of(Header::Kind::method_number, 0);
  envelope.code = number;
  return message_of(envelope, names_[number - 1]);
}

Message MethodNumbers::with_name(const Message& request, std::uint8_t number) const {
  Envelope envelope;
  request.copy_to(std::as_writable_bytes(std::span(&envelope, 1)));
  envelope.code = 0;
  Message named = message_of(envelope, names_[number - 1]);
  named.append(request.slice(sizeof(envelope)));
  return named;
}

}  // namespace cqpoll::detail
