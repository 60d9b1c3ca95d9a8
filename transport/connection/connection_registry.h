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
  void note_opening(const std::shared_ptr<const ConnectionRecord>& record);
  // Also for a connection that never opened.
  void note_end(const ConnectionRecord& record);
  // Fills in everything except the pollers and the pool.
  TransportStats read() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<const ConnectionRecord*, std::weak_ptr<const ConnectionRecord>> open_;
  TransportStats totals_;  // the traffic here is that of the connections that have ended
};

}  // namespace cqpoll::detail
