#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "cqpoll/transport.h"

namespace cqpoll::detail {

class Endpoint;

// What a transport can tell of its connections, and their lines in the log. Any thread. Pollers come here only when a
// connection opens or ends.
class Ledger {
 public:
  void note_opening(const std::shared_ptr<Endpoint>& endpoint);
  // Also for one that never opened.
  void note_end(const Endpoint& endpoint);
  // All but the pollers and the pool.
  TransportStats read() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<const Endpoint*, std::weak_ptr<Endpoint>> open_;
  TransportStats past_;
};

}  // namespace cqpoll::detail
