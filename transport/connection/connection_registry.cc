#include "transport/connection/connection_registry.h"

#include <utility>

#include "runtime/log.h"
#include "runtime/out_of_memory.h"

namespace cqpoll::detail {
namespace {

constexpr std::size_t kMaxFallbackReasons = 32;  // a peer can make up any number of reasons

void add(Traffic& total, const Traffic& more) {
  total.bytes_sent += more.bytes_sent;
  total.bytes_received += more.bytes_received;
  total.credit_waits += more.credit_waits;
  total.bytes_read += more.bytes_read;
  total.bytes_written += more.bytes_written;
  total.emulated_operations += more.emulated_operations;
  total.refused_sends += more.refused_sends;
  total.rail_failures += more.rail_failures;
  total.message_failovers += more.message_failovers;
}

// A runtime that is stopping has no background poller to ask, and no traffic to hold up.
void log_on(const PollerHandle& background, void (*log)(const std::string&), const std::string& line) {
  if (!try_post(background, [log, line] { log(line); })) log(line);
}

}  // namespace

void ConnectionRegistry::note_opening(const std::shared_ptr<const ConnectionRecord>& record) {
  const ConnectionInfo info = record->info();
  const std::string& reason = info.fallback_reason;
  if (wants_details()) {
    log_on(background_, log_detail,
           "the connection with " + record->peer_address() + " is open, on " + info.device +
               (info.path.empty() ? "" : ", " + info.path));
  }
  std::unique_lock lock(mutex_);
  open_.emplace(record.get(), record);
  if (reason.empty()) return;
  const bool is_listed = totals_.fallbacks.size() < kMaxFallbackReasons || totals_.fallbacks.contains(reason);
  const std::uint64_t count = ++totals_.fallbacks[is_listed ? reason : "other"];
  lock.unlock();
  if (count == 1) log_on(background_, log_traffic_warning, "using TCP with " + record->peer_address() + ": " + reason);
}

void ConnectionRegistry::note_end(const ConnectionRecord& record) noexcept {
  const Error& error = record.first_error();
  std::unique_lock lock(mutex_);
  open_.erase(&record);
  add(totals_.traffic, record.traffic());
  unless_out_of_memory([&] {
    if (error) ++totals_.failures[error.code().message()];
    lock.unlock();
    if (!wants_details()) return;
    log_on(background_, log_detail,
           "the connection with " + record.peer_address() +
               (error ? std::string(" has failed: ") + error.what() : " has closed"));
  });
}

void ConnectionRegistry::note_event(const ConnectionRecord& record, const std::string& event) {
  log_on(background_, log_traffic_warning, "on the connection with " + record.peer_address() + ", " + event);
}

void ConnectionRegistry::note_refusal(const Error& error) {
  const std::lock_guard lock(mutex_);
  ++totals_.refusals[error.code().message()];
}

void ConnectionRegistry::note_possible_loss(const Error& error) noexcept {
  const std::lock_guard lock(mutex_);
  if (!possible_loss_) possible_loss_ = error;
}

Error ConnectionRegistry::take_possible_loss() {
  const std::lock_guard lock(mutex_);
  return std::exchange(possible_loss_, {});
}

TransportStats ConnectionRegistry::read() const {
  // Declared first, because this may become the last owner of a connection, which must not end under the lock.
  std::vector<std::shared_ptr<const ConnectionRecord>> records;
  std::unique_lock lock(mutex_);
  TransportStats stats = totals_;
  records.reserve(open_.size());
  for (const auto& entry : open_) records.push_back(entry.second.lock());
  lock.unlock();
  for (const auto& record : records) {
    if (!record) continue;
    stats.connections.push_back(record->stats());
    add(stats.traffic, stats.connections.back().traffic);
  }
  return stats;
}

}  // namespace cqpoll::detail
