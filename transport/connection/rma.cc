#include "transport/connection/rma.h"

#include "runtime/poller_access.h"
#include "transport/connection/served_operations.h"

namespace cqpoll::detail {
namespace {

using Kind = OperationHeader::Kind;

static_assert(OperationHeader::kMaxOutstanding <= RmaChain::kMaxOutstanding);

Message request_for(const Operation& operation, std::span<std::byte> bytes, std::uint64_t offset) {
  Message request = message_of({operation.is_read ? Kind::read : Kind::write, static_cast<std::uint32_t>(bytes.size()),
                                operation.key.fixed.token, offset});
  if (!operation.is_read) request.append(MessageBlocks::borrow(bytes, operation.memory, nullptr));
  return request;
}

}  // namespace

void call_done(Connection::Done& done, const Error& error) noexcept {
  if (is_lingering_at_exit()) {
    unless_out_of_memory([&] { leak(std::make_shared<Connection::Done>(std::exchange(done, nullptr))); });
    return;
  }
  const Connection::Done called = std::exchange(done, nullptr);
  unless_out_of_memory([&] { called(error); });
}

void Operation::end(const Error& error) noexcept {
  if (batch != nullptr) {
    std::exchange(done, nullptr)(error);
  } else {
    call_done(done, error);
  }
}

Rma::Start Rma::advance(Lane& lane) {
  has_failover_ = lane.config().has_failover;
  while (!waiting_.empty()) {
    if (Message* message = std::get_if<Message>(&waiting_.front())) {
      if (must_messages_wait()) return Start::must_wait;
      const std::size_t cost = TxQueue::cost_of(*message);
      tx_queue_.push(std::move(*message));
      gate_.add_queued_bytes(cost);
      gate_.unreserve(cost);
      waiting_.pop_front();
      continue;
    }
    const std::shared_ptr<Operation> operation = *std::get_if<std::shared_ptr<Operation>>(&waiting_.front());
    const Start result = start_chunk(operation, lane);
    if (result != Start::started) return result;
  }
  return Start::started;
}

// The last operation is still waiting if it has further chunks.
void Rma::restart_device_chunks() {
  for (; awaits_device(); in_flight_.pop_back()) {
    const Chunk& chunk = in_flight_.back();
    if (chunk.is_last) waiting_.emplace_front(chunk.operation);
    started_bytes_ = static_cast<std::size_t>(chunk.bytes.data() - chunk.operation->bytes.data());
  }
}

Rma::Start Rma::start_chunk(const std::shared_ptr<Operation>& operation, Lane& lane) {
  const std::optional<RmaKeys> keys = RmaKeys::on(lane, *operation->memory, operation->key);
  const bool by_device = keys.has_value();
  if (!by_device && !operation->may_be_emulated) return Start::needs_device;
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
  operation->has_begun = true;
  if (chunk.is_last) waiting_.pop_front();

  if (!keys) {
    tx_queue_.push_operation(request_for(*operation, chunk.bytes, offset));
    return Start::started;
  }
  const RmaRequest request{chunk.bytes.data(), offset, static_cast<std::uint32_t>(length)};
  RmaChain chain{operation->is_read, keys->local, keys->remote, {&request, 1}};
  const bool is_posted = lane.post_rma(chain);
  chunk.request_number = chain.first_number;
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
  gate_.unreserve(operation.cost());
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
  const auto has_begun = [](const auto& each) {
    const auto* operation = std::get_if<std::shared_ptr<Operation>>(&each);
    return operation != nullptr && (*operation)->has_begun;
  };
  return drop_waiting(static_cast<std::size_t>(std::ranges::find_if_not(waiting_, has_begun) - waiting_.begin()),
                      Error(Errc::cancelled, "the operation was cancelled before it began"));
}

std::size_t Rma::withdraw(const BatchRun& batch) noexcept {
  return std::erase_if(waiting_, [&](const auto& each) {
    const auto* operation = std::get_if<std::shared_ptr<Operation>>(&each);
    return operation != nullptr && (*operation)->batch == &batch && !(*operation)->has_begun;
  });
}

void Rma::fail(const Error& error) noexcept {
  for (const Chunk& chunk : in_flight_) finish(*chunk.operation, error);
  started_bytes_ = 0;
  drop_waiting(0, error);
}

}  // namespace cqpoll::detail
