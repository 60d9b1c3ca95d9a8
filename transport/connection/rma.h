#pragma once

#include <deque>
#include <variant>

#include "cqpoll/connection.h"
#include "transport/connection/send_gate.h"
#include "transport/lane/lane.h"
#include "transport/memory/exposure.h"

namespace cqpoll::detail {

struct Operation {
  // What one counts against the send queue's limit until it ends.
  static constexpr std::size_t kCost = 256;

  bool is_read = false;
  RemoteKey key;
  std::uint64_t offset = 0;
  std::shared_ptr<const RegisteredMemory> memory;
  std::span<std::byte> bytes;
  Connection::Done done;
};

// A connection's reads and writes, and the messages that wait behind them. Each is cut into chunks, which the device
// transfers where it has both keys, and the peer's poller otherwise. The poller's alone.
class OneSided {
 public:
  struct Route {
    Link& link;
    Sender& sender;
    std::uint64_t own_device;
    std::uint64_t peer_device;
  };

  // It calls `admission.arrive()` for what it is given, once that has left its hands.
  explicit OneSided(Admission& admission) : admission_(admission) {}

  void add(Operation operation) { waiting_.emplace_back(std::make_shared<Operation>(std::move(operation))); }
  bool holds_back_messages() const { return !waiting_.empty(); }
  void add(Message&& message) { waiting_.emplace_back(std::move(message)); }

  // Starts what can start. Returns false if the link failed. Throws std::bad_alloc.
  bool advance(const Route& route);
  void on_sent(std::uint32_t number);
  Violation on_reply(const Message& reply);
  bool awaits_reply() const { return !in_flight_.empty() && !in_flight_.front().number; }
  bool awaits_device() const { return !in_flight_.empty() && in_flight_.front().number; }
  std::uint32_t chunks_done() const { return chunks_done_; }

  // Returns how many messages it dropped.
  std::size_t cancel_waiting();
  // The memory stays registered until this object goes.
  void fail(const Error& error);

 private:
  struct Chunk {
    std::shared_ptr<Operation> operation;
    std::span<std::byte> bytes;
    bool is_last = false;
    std::optional<std::uint32_t> number;  // on the link, if the device transfers it
  };

  void finish(Operation& operation, const Error& error);
  void finish_chunk();
  std::size_t drop_waiting(std::size_t first, const Error& error);

  Admission& admission_;
  std::deque<std::variant<std::shared_ptr<Operation>, Message>> waiting_;
  std::size_t started_bytes_ = 0;  // of the first that waits
  std::deque<Chunk> in_flight_;    // all by the same path, and so in order
  std::uint32_t chunks_done_ = 0;
};

// The other end: checks a peer's read or write, carries it out if `exposures` allow it, and makes the reply.
Violation serve_operation(const ExposureTable& exposures, const Message& request, Message& reply);

// Of a message that is at least that long.
OperationHeader header_of(const Message& message);

}  // namespace cqpoll::detail
