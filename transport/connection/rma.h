#pragma once

#include <deque>
#include <variant>

#include "cqpoll/connection.h"
#include "transport/bulk/batch_run.h"
#include "transport/connection/connection_record.h"
#include "transport/connection/send_gate.h"
#include "transport/connection/tx_queue.h"
#include "transport/lane/lane.h"

// One-sided reads and writes (remote memory access).
namespace cqpoll::detail {

struct Operation {
  // What an operation counts against TransportOptions::send_queue_bytes until it ends.
  static constexpr std::size_t kCost = 256;

  // Calls `done`, which must not have been called yet.
  void end(const Error& error) noexcept;
  std::size_t cost() const { return batch != nullptr ? 0 : kCost; }

  bool is_read = false;
  RemoteKey key;
  std::uint64_t offset = 0;
  std::shared_ptr<const RegisteredMemory> memory;
  std::span<std::byte> bytes;
  Connection::Done done;
  bool may_be_emulated = true;
  const BatchRun* batch =
      nullptr;  // if it is a batch's, `done` is not the user's, and the batch has been counted against the send queue
  bool has_begun = false;
};

// Calls a user's `done`, and leaves it empty.
void call_done(Connection::Done& done, const Error& error) noexcept;

// The operations that one connection has started, and the messages that wait behind them. An operation is cut into
// chunks. The device transfers a chunk if both sides have a key on the lane's devices; otherwise the chunk is a request
// to the peer's poller. Only the connection's poller may call this class.
class Rma {
 public:
  enum class Start : std::uint8_t { started, must_wait, link_failed, needs_device };

  // Whatever is added must have been reserved in `gate`. This object releases the reservation when an operation ends,
  // and when a message moves on to `tx_queue`.
  Rma(SendGate& gate, TxQueue& tx_queue, ConnectionRecord& record)
      : gate_(gate), tx_queue_(tx_queue), record_(record) {}

  void add(const std::shared_ptr<Operation>& operation) { waiting_.emplace_back(operation); }
  // While this is true, a new message must be added here, so that it stays behind the operations.
  bool holds_back_messages() const { return has_waiting() || must_messages_wait(); }
  bool has_waiting() const { return !waiting_.empty(); }
  void add(Message&& message) { waiting_.emplace_back(std::move(message)); }

  // Starts every chunk that can start now. Returns why the next one cannot, or `started`. Throws std::bad_alloc.
  Start advance(Lane& lane);
  // The lane has been replaced. What the device had not finished will start again, and advance() must not be called
  // before the earlier lane has gone. Throws std::bad_alloc.
  void restart_device_chunks();
  void on_sent(std::uint32_t request_number) noexcept;
  Violation on_reply(const Message& reply);
  bool awaits_reply() const { return !in_flight_.empty() && !in_flight_.front().request_number; }
  bool awaits_device() const { return !in_flight_.empty() && in_flight_.front().request_number; }
  std::uint32_t chunks_done() const { return chunks_done_; }

  // Cancels the operations that have not begun, and drops the messages. Returns how many messages that was.
  std::size_t cancel_waiting();
  // Drops that batch's operations that have not begun, without a call of their `done`. Returns how many.
  std::size_t withdraw(const BatchRun& batch) noexcept;
  // Ends every operation. The memory of the chunks in flight stays registered until this object is destroyed.
  void fail(const Error& error) noexcept;

 private:
  struct Chunk {
    std::shared_ptr<Operation> operation;
    std::span<std::byte> bytes;
    bool is_last = false;
    std::optional<std::uint32_t> request_number;  // set if the device transfers the chunk
  };

  // A device may carry out a later request before a read has fetched its bytes, or may repeat the read afterwards. So
  // nothing but reads starts meanwhile. A fence would do too, but it would also hold up the grants and the pings.
  bool is_device_reading() const { return awaits_device() && in_flight_.back().operation->is_read; }
  // With failover a write may be done again too, which must be before any later message.
  bool must_messages_wait() const { return is_device_reading() || (has_failover_ && awaits_device()); }
  Start start_chunk(const std::shared_ptr<Operation>& operation, Lane& lane);
  void finish_chunk();
  void finish(Operation& operation, const Error& error);
  std::size_t drop_waiting(std::size_t first, const Error& error);

  SendGate& gate_;
  TxQueue& tx_queue_;
  ConnectionRecord& record_;
  std::deque<std::variant<std::shared_ptr<Operation>, Message>> waiting_;
  std::size_t started_bytes_ = 0;  // of the first waiting operation
  std::deque<Chunk> in_flight_;    // all through the device or all through the peer's poller, so they end in order
  std::uint32_t chunks_done_ = 0;
  bool has_failover_ = false;
};

}  // namespace cqpoll::detail
