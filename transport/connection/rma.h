#pragma once

#include <deque>
#include <variant>

#include "cqpoll/connection.h"
#include "transport/connection/connection_record.h"
#include "transport/connection/send_gate.h"
#include "transport/connection/tx_queue.h"
#include "transport/lane/lane.h"
#include "transport/memory/exposure.h"

// One-sided reads and writes (remote memory access).
namespace cqpoll::detail {

struct Operation {
  // What an operation counts against TransportOptions::send_queue_bytes until it ends.
  static constexpr std::size_t kCost = 256;

  // Calls `done`, which must not have been called yet.
  void end(const Error& error) noexcept;

  bool is_read = false;
  RemoteKey key;
  std::uint64_t offset = 0;
  std::shared_ptr<const RegisteredMemory> memory;
  std::span<std::byte> bytes;
  Connection::Done done;
};

// The operations that one connection has started, and the messages that wait behind them. An operation is cut into
// chunks. The device transfers a chunk if both sides have a key on the lane's devices; otherwise the chunk is a request
// to the peer's poller. Only the connection's poller may call this class.
class Rma {
 public:
  // Whatever is added must have been reserved in `gate`. This object releases the reservation when an operation ends,
  // and when a message moves on to `tx_queue`.
  Rma(SendGate& gate, TxQueue& tx_queue, ConnectionRecord& record)
      : gate_(gate), tx_queue_(tx_queue), record_(record) {}

  void add(const std::shared_ptr<Operation>& operation) { waiting_.emplace_back(operation); }
  // While this is true, a new message must be added here, so that it stays behind the operations.
  bool holds_back_messages() const { return has_waiting() || is_device_reading(); }
  bool has_waiting() const { return !waiting_.empty(); }
  void add(Message&& message) { waiting_.emplace_back(std::move(message)); }

  // Starts every chunk that can start now. Returns false if the link has failed. Throws std::bad_alloc.
  bool advance(Lane& lane);
  void on_sent(std::uint32_t request_number) noexcept;
  Violation on_reply(const Message& reply);
  bool awaits_reply() const { return !in_flight_.empty() && !in_flight_.front().request_number; }
  bool awaits_device() const { return !in_flight_.empty() && in_flight_.front().request_number; }
  std::uint32_t chunks_done() const { return chunks_done_; }

  // Cancels the operations that have not begun, and drops the messages. Returns how many messages that was.
  std::size_t cancel_waiting();
  // Ends every operation. The memory of the chunks in flight stays registered until this object is destroyed.
  void fail(const Error& error) noexcept;

 private:
  struct Chunk {
    std::shared_ptr<Operation> operation;
    std::span<std::byte> bytes;
    bool is_last = false;
    std::optional<std::uint32_t> request_number;  // set if the device transfers the chunk
  };
  enum class Start : std::uint8_t { started, must_wait, link_failed };

  // A device may carry out a later request before a read has fetched its bytes, or may repeat the read afterwards. So
  // nothing but reads starts meanwhile. A fence would do too, but it would also hold up the grants and the pings.
  bool is_device_reading() const { return awaits_device() && in_flight_.back().operation->is_read; }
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
};

// The responder's side: checks a peer's read or write, carries it out if `exposures` allow it, and makes the reply.
Violation serve_operation(const ExposureTable& exposures, const Message& request, Message& reply);

// The message must be at least as long as the header.
OperationHeader header_of(const Message& message);

}  // namespace cqpoll::detail
