#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "cqpoll/transport.h"
#include "transport/connection/connection_record.h"

namespace cqpoll::detail {

// Keeps a transport's statistics about its connections, and logs each opening and ending. Any thread may call it. It
// takes a lock, so pollers call it only when a connection opens or ends.
class ConnectionRegistry {
 public:
  // The lines are logged on `background`, because the log has locks that are held during system calls.
  explicit ConnectionRegistry(PollerHandle background) : background_(std::move(background)) {}

  // Throws std::bad_alloc.
  void note_opening(const std::shared_ptr<const ConnectionRecord>& record);
  // Also for a connection that never opened.
  void note_end(const ConnectionRecord& record) noexcept;
  // Logs a trouble that the connection survives. Throws std::bad_alloc.
  void note_event(const ConnectionRecord& record, const std::string& event);
  // For a client that a listener has turned away, and that never had a connection. Throws std::bad_alloc.
  void note_refusal(const Error& error);
  // Keeps the first error with which a connection has ended before the peer had confirmed its messages.
  void note_possible_loss(const Error& error) noexcept;
  Error take_possible_loss();
  // Fills in everything except the pollers, the pool and the ports.
  TransportStats read() const;

 private:
  const PollerHandle background_;
  mutable std::mutex mutex_;
  Error possible_loss_;
  std::unordered_map<const ConnectionRecord*, std::weak_ptr<const ConnectionRecord>> open_;
  TransportStats totals_;  // the traffic here is that of the connections that have ended
};

}  // namespace cqpoll::detail
