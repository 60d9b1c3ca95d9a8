#include "transport/connection/rma.h"

#include "runtime/poller_access.h"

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

void Operation::end(const Error& error) noexcept {
  if (is_lingering_at_exit()) {
    unless_out_of_memory([this] { leak(std::make_shared<Connection::Done>(std::exchange(done, nullptr))); });
    return;
  }
  const Connection::Done called = std::exchange(done, nullptr);
  unless_out_of_memory([&] { called(error); });
}

bool Rma::advance(Lane& lane) {
  while (!waiting_.empty()) {
    if (Message* message = std::get_if<Message>(&waiting_.front())) {
      if (is_device_reading()) return true;
      const std::size_t cost = TxQueue::cost_of(*message);
      tx_queue_.push(std::move(*message));
      gate_.note_queued_bytes(tx_queue_.bytes());
      gate_.unreserve(cost);
      waiting_.pop_front();
      continue;
    }
    const std::shared_ptr<Operation> operation = *std::get_if<std::shared_ptr<Operation>>(&waiting_.front());
    const Start result = start_chunk(operation, lane);
    if (result != Start::started) return result == Start::must_wait;
  }
  return true;
}

Rma::Start Rma::start_chunk(const std::shared_ptr<Operation>& operation, Lane& lane) {
  const std::optional<MemoryKey> local_key = operation->memory->key_on(lane.config().own_device);
  const std::optional<MemoryKey> remote_key = key_in(operation->key.devices, lane.config().peer_device);
  const bool by_device = local_key && remote_key && lane.limits().rma_bytes != 0;
  if (in_flight_.size() == OperationHeader::kMaxOutstanding) return Start::must_wait;
  if (!in_flight_.empty() && awaits_device() != by_device) return Start::must_wait;
  if (is_device_reading() && !operation->is_read) return Start::must_wait;
  // The device's request must go behind every earlier message in the send queue.
  if (by_device && !(tx_queue_.empty() && lane.has_free_slot())) return Start::must_wait;

  const std::size_t left = operation->bytes.size() - started_bytes_;
  const std::size_t length = std::min(left, by_device ? lane.limits().rma_bytes : OperationHeader::kMaxBytes);
  const std::uint64_t offset = operation->offset + started_bytes_;
  in_flight_.push_back({operation, operation->bytes.subspan(started_bytes_, length), length == left, {}});
  Chunk& chunk = in_flight_.back();
  started_bytes_ = chunk.is_last ? 0 : started_bytes_ + length;
  if (chunk.is_last) waiting_.pop_front();

  if (!by_device) {
    tx_queue_.push_operation(request_for(*operation, chunk.bytes, offset));
    return Start::started;
  }
  RmaRequest request{operation->is_read, chunk.bytes, *local_key, operation->key.region(*remote_key), offset};
  const bool is_posted = lane.post_rma(request);
  chunk.request_number = request.number;
  return is_posted ? Start::started : Start::link_failed;
}

void Rma::on_sent(std::uint32_t request_number) noexcept {
  while (awaits_device() && is_at_or_before(*in_flight_.front().request_number, request_number)) finish_chunk();
}

Violation Rma::on_reply(const Message& reply) {
  if (!awaits_reply()) return "it answers a request that was not made";
  const Chunk& chunk = in_flight_.front();
  const std::span<std::byte> wanted = chunk.operation->is_read ? chunk.bytes : std::span<std::byte>();
  if (reply.size() != sizeof(OperationHeader) + wanted.size()) return "an answer has the wrong length";
  reply.copy_to(wanted, sizeof(OperationHeader));
  finish_chunk();
  return nullptr;
}

void Rma::finish_chunk() {
  const Chunk chunk = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++chunks_done_;
  (chunk.operation->is_read ? record_.bytes_read : record_.bytes_written).add(chunk.bytes.size());
  if (chunk.is_last && !chunk.request_number) record_.emulated_operations.add(1);
  if (chunk.is_last) finish(*chunk.operation, {});
}

void Rma::finish(Operation& operation, const Error& error) {
  if (!operation.done) return;
  gate_.unreserve(Operation::kCost);
  operation.end(error);
}

// A callback cannot add to the list meanwhile, because whatever it starts arrives in a later task.
std::size_t Rma::drop_waiting(std::size_t first, const Error& error) {
  std::size_t messages = 0;
  while (waiting_.size() > first) {
    const auto each = std::move(waiting_[first]);
    waiting_.erase(waiting_.begin() + static_cast<std::ptrdiff_t>(first));
    if (const auto* operation = std::get_if<std::shared_ptr<Operation>>(&each)) {
      finish(**operation, error);
    } else {
      const Message& entry = *std::get_if<Message>(&each);
      gate_.unreserve(TxQueue::cost_of(entry));
      messages += count_user_messages(entry);
    }
  }
  return messages;
}

std::size_t Rma::cancel_waiting() {
  return drop_waiting(started_bytes_ != 0 ? 1 : 0,
                      Error(Errc::cancelled, "the operation was cancelled before it began"));
}

void Rma::fail(const Error& error) noexcept {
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
