#include "transport/connection/connection_registry.h"

#include "runtime/log.h"
#include "transport/connection/endpoint.h"

namespace cqpoll::detail {
namespace {

constexpr std::size_t kMostReasons = 32;  // a peer can make up any number

void add(Traffic& total, const Traffic& more) {
  total.bytes_sent += more.bytes_sent;
  total.bytes_received += more.bytes_received;
  total.credit_waits += more.credit_waits;
}

}  // namespace

void Ledger::note_opening(const std::shared_ptr<Endpoint>& endpoint) {
  const ConnectionInfo info = endpoint->info();
  const std::string& reason = info.fallback_reason;
  if (wants_details()) log_detail("the connection with " + endpoint->peer_address() + " is open, on " + info.device);
  std::unique_lock lock(mutex_);
  open_.emplace(endpoint.get(), endpoint);
  if (reason.empty()) return;
  const bool is_listed = past_.fallbacks.size() < kMostReasons || past_.fallbacks.contains(reason);
  if (++past_.fallbacks[is_listed ? reason : "other"] > 1) return;
  lock.unlock();
  log_traffic_warning("using TCP with " + endpoint->peer_address() + ": " + reason);
}

void Ledger::note_end(const Endpoint& endpoint) {
  const ConnectionStats last = endpoint.stats();
  const Error& error = last.first_error;
  if (wants_details())
    log_detail("the connection with " + last.peer_address +
               (error ? std::string(" has failed: ") + error.what() : " has closed"));
  const std::lock_guard lock(mutex_);
  open_.erase(&endpoint);
  add(past_.traffic, last.traffic);
  if (error) ++past_.failures[error.code().message()];
}

TransportStats Ledger::read() const {
  std::vector<std::shared_ptr<Endpoint>> endpoints;
  std::unique_lock lock(mutex_);
  TransportStats stats = past_;
  endpoints.reserve(open_.size());
  for (const auto& entry : open_) endpoints.push_back(entry.second.lock());
  lock.unlock();
  for (const auto& endpoint : endpoints) {
    if (endpoint) add(stats.traffic, stats.connections.emplace_back(endpoint->stats()).traffic);
  }
  return stats;
}

}  // namespace cqpoll::detail
