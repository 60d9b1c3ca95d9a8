#pragma once

#include <vector>

#include "tools/cqpoll/perf/job_thread.h"
#include "tools/cqpoll/perf/scoreboard.h"

namespace cqpoll::tool {

// Keeps one batch in flight for each slot of one connection. A slot's pages lie in a row here, and are shuffled at the
// server. The connection's poller calls it, except for the constructor, is_ready() and confirmed().
class BatchFlow {
 public:
  // Throws Error.
  BatchFlow(const PerfSettings& settings, const Transport& transport, Scoreboard& board);

  void on_open(const Connection& server);
  void on_reply(const Connection& server, const Message& reply);
  void start(const Connection& server);
  bool is_ready() const { return is_ready_.load(); }
  // In pieces.
  std::uint64_t confirmed() const { return confirmed_.load(); }

 private:
  struct Slot {
    PieceList pieces;
    std::uint64_t number = 0;
    std::chrono::steady_clock::time_point started_at;
  };

  bool is_read() const { return workload_.workload.pattern == Workload::Pattern::read; }
  std::span<std::byte> page(std::uint32_t slot, std::uint32_t place);
  void prepare(const Connection& server, std::uint32_t slot);
  void post(const Connection& server, std::uint32_t slot);
  void on_read(const Connection& server, std::uint32_t slot);
  void on_confirmed(const Connection& server, std::uint32_t slot, std::uint32_t wrong_pages);

  const BatchWorkload workload_;
  Scoreboard& board_;
  std::vector<std::uint32_t> indices_;  // at the server
  std::vector<std::byte> bytes_;
  const Memory memory_;
  std::vector<Slot> slots_;
  std::string key_;
  std::size_t slots_in_use_ = 0;
  Latencies* latencies_ = nullptr;
  std::atomic<bool> is_ready_{false};
  std::atomic<std::uint64_t> confirmed_{0};
  JobThread checker_;  // declared last, because its jobs use the rest
};

}  // namespace cqpoll::tool
