#pragma once

#include <atomic>
#include <string>

#include "cqpoll/connection.h"
#include "runtime/counter.h"
#include "transport/bulk/rail_records.h"
#include "transport/connection/send_gate.h"

namespace cqpoll::detail {

// What a connection tells about itself. Its poller writes the record, and any thread may read it without a lock.
class ConnectionRecord {
 public:
  explicit ConnectionRecord(std::string peer_address) : peer_address_(std::move(peer_address)) {}
  // For the sender's constructor. The gate must be a part of the same connection.
  void watch_queue_of(const SendGate& gate) { gate_ = &gate; }

  // Any thread.
  const std::string& peer_address() const { return peer_address_; }
  bool has_opened() const { return has_opened_.load(); }
  ConnectionInfo info() const { return has_opened() ? info_ : ConnectionInfo(); }
  Traffic traffic() const {
    Traffic traffic{bytes_sent.get(),    bytes_received.get(),      credit_waits.get(),  bytes_read.get(),
                    bytes_written.get(), emulated_operations.get(), refused_sends.load()};
    if (const RailRecords* rails = rails_.load()) {
      traffic.rail_failures = rails->rail_failures.get();
      traffic.message_failovers = rails->message_failovers.get();
    }
    return traffic;
  }
  ConnectionStats stats() const {
    ConnectionStats stats{.id = id_, .peer_address = peer_address_, .traffic = traffic()};
    if (has_opened()) {
      stats.backend = info_.backend;
      stats.device = info_.device;
    }
    stats.round_trip = round_trip_.load();
    if (has_ended_.load()) stats.first_error = first_error_;
    stats.queued_bytes = queued_bytes();
    if (const RailRecords* rails = rails_.load()) stats.rails = rails->stats();
    return stats;
  }
  std::size_t queued_bytes() const { return has_ended_.load() ? 0 : gate_->queued_bytes(); }

  // Only the poller may make the remaining calls. Other threads see the info after mark_opened(), and the error after
  // mark_ended(); neither may change from then on.
  void set_info(ConnectionInfo info) { info_ = std::move(info); }
  const std::string& path() const { return info_.path; }
  // The records must be a part of the same connection.
  void watch_rails(const RailRecords& rails) { rails_.store(&rails); }
  void set_round_trip(std::chrono::nanoseconds time) { round_trip_.store(time); }
  void mark_opened() { has_opened_.store(true); }
  const Error& first_error() const { return first_error_; }
  void note_error(const Error& error) {
    if (!first_error_) first_error_ = error;
  }
  void mark_ended() { has_ended_.store(true); }

  Counter bytes_sent;
  Counter bytes_received;
  Counter credit_waits;
  Counter bytes_read;
  Counter bytes_written;
  Counter emulated_operations;
  std::atomic<std::uint64_t> refused_sends{0};  // any thread may add to this one

 private:
  static inline constinit std::atomic<std::uint64_t> records_made_{0};

  const std::uint64_t id_ = ++records_made_;
  const std::string peer_address_;
  const SendGate* gate_ = nullptr;
  std::atomic<const RailRecords*> rails_{nullptr};
  std::atomic<std::chrono::nanoseconds> round_trip_{};
  ConnectionInfo info_;
  Error first_error_;
  std::atomic<bool> has_opened_{false};
  std::atomic<bool> has_ended_{false};
};

}  // namespace cqpoll::detail
