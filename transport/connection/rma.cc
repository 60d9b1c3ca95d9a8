#include "transport/connection/rma.h"

#include "transport/memory/message_parts.h"

namespace cqpoll::detail {
namespace {

using Kind = OperationHeader::Kind;

static_assert(OperationHeader::kMaxOutstanding <= RmaRequest::kMaxOutstanding);

Message message_of(const OperationHeader& header) { return Message(std::as_bytes(std::span(&header, 1))); }

Message request_for(const Operation& operation, std::span<std::byte> bytes, std::uint64_t offset) {
  Message request = message_of({operation.is_read ? Kind::read : Kind::write, static_cast<std::uint32_t>(bytes.size()),
                                operation.key.fixed.token, offset});
  if (!operation.is_read) request.append(MessageBlocks::borrow(bytes, operation.memory, nullptr));
  return request;
}

}  // namespace

OperationHeader header_of(const Message& message) {
  OperationHeader header;
  message.copy_to(std::as_writable_bytes(std::span(&header, 1)));
  return header;
}

bool OneSided::advance(const Route& route) {
  while (!waiting_.empty()) {
    if (Message* message = std::get_if<Message>(&waiting_.front())) {
      const std::size_t cost = Sender::cost_of(*message);
      route.sender.push(std::move(*message));
      admission_.note_backlog(route.sender.backlog_bytes());
      admission_.arrive(cost);
      waiting_.pop_front();
      continue;
    }
    const auto& operation = *std::get_if<std::shared_ptr<Operation>>(&waiting_.front());
    const auto local_key = operation->memory->key_on(route.own_device);
    const auto remote_key = key_in(operation->key.devices, route.peer_device);
    const std::size_t rma_bytes = local_key && remote_key ? route.link.limits().rma_bytes : 0;
    const bool by_device = rma_bytes != 0;
    if (in_flight_.size() == OperationHeader::kMaxOutstanding || (by_device && !route.sender.can_transfer()))
      return true;
    if (!in_flight_.empty() && in_flight_.back().number.has_value() != by_device) return true;

    const std::size_t left = operation->bytes.size() - started_bytes_;
    const std::size_t length = std::min(left, by_device ? rma_bytes : OperationHeader::kMaxBytes);
    const std::uint64_t offset = operation->offset + started_bytes_;
    Chunk& chunk =
        in_flight_.emplace_back(Chunk{operation, operation->bytes.subspan(started_bytes_, length), length == left, {}});
    started_bytes_ = chunk.is_last ? 0 : started_bytes_ + length;
    if (chunk.is_last) waiting_.pop_front();

    const Operation& started = *chunk.operation;
    if (!by_device) {
      route.sender.push_operation(request_for(started, chunk.bytes, offset));
      continue;
    }
    chunk.number = route.sender.number_transfer();
    const RemoteRegion region = started.key.region(*remote_key);
    if (!route.link.post_rma({started.is_read, chunk.bytes, *local_key, region, offset, *chunk.number})) return false;
  }
  return true;
}

void OneSided::on_sent(std::uint32_t number) {
  while (!in_flight_.empty() && in_flight_.front().number &&
         static_cast<std::int32_t>(*in_flight_.front().number - number) <= 0) {
    finish_chunk();
  }
}

Violation OneSided::on_reply(const Message& reply) {
  if (!awaits_reply()) return "it answers a request that was not made";
  const Chunk& chunk = in_flight_.front();
  const std::span<std::byte> wanted = chunk.operation->is_read ? chunk.bytes : std::span<std::byte>();
  if (reply.size() != sizeof(OperationHeader) + wanted.size()) return "an answer has the wrong length";
  reply.copy_to(wanted, sizeof(OperationHeader));
  finish_chunk();
  return nullptr;
}

void OneSided::finish_chunk() {
  const Chunk chunk = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++chunks_done_;
  if (chunk.is_last) finish(*chunk.operation, {});
}

void OneSided::finish(Operation& operation, const Error& error) {
  const Connection::Done done = std::exchange(operation.done, nullptr);
  if (!done) return;
  admission_.arrive(Operation::kCost);
  done(error);
}

std::size_t OneSided::drop_waiting(std::size_t first, const Error& error) {
  const auto start = waiting_.begin() + static_cast<std::ptrdiff_t>(first);
  const decltype(waiting_) dropped(std::make_move_iterator(start), std::make_move_iterator(waiting_.end()));
  waiting_.erase(start, waiting_.end());
  std::size_t messages = 0;
  for (const auto& each : dropped) {
    if (const auto* operation = std::get_if<std::shared_ptr<Operation>>(&each)) {
      finish(**operation, error);
    } else {
      admission_.arrive(Sender::cost_of(*std::get_if<Message>(&each)));
      ++messages;
    }
  }
  return messages;
}

std::size_t OneSided::cancel_waiting() {
  return drop_waiting(started_bytes_ != 0 ? 1 : 0,
                      Error(Errc::cancelled, "the operation was cancelled before it began"));
}

void OneSided::fail(const Error& error) {
  for (const Chunk& chunk : in_flight_) finish(*chunk.operation, error);
  started_bytes_ = 0;
  drop_waiting(0, error);
}

Violation serve_operation(const ExposureTable& exposures, const Message& request, Message& reply) {
  const OperationHeader header = header_of(request);
  if (header.kind != Kind::read && header.kind != Kind::write) return "an operation is of an unknown kind";
  const std::size_t carried = header.kind == Kind::write ? header.length : 0;
  if (header.length > OperationHeader::kMaxBytes || request.size() != sizeof(header) + carried)
    return "an operation has the wrong length";
  reply = message_of({Kind::done});
  const std::shared_ptr<ExposureCore> exposure = exposures.find(header.token);
  if (!exposure || !exposure->serve(header, request, reply)) reply = message_of({Kind::denied});
  return nullptr;
}

}  // namespace cqpoll::detail
