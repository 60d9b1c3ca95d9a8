#include "tools/cqpoll/perf/batch_flow.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace cqpoll::tool {

BatchFlow::BatchFlow(const PerfSettings& settings, const Transport& transport, Scoreboard& board)
    : workload_(settings.batch_workload()),
      board_(board),
      indices_(workload_.pieces),
      bytes_(workload_.depth * workload_.slot_bytes()),
      memory_(transport.register_memory(bytes_)),
      slots_(workload_.depth) {
  std::iota(indices_.begin(), indices_.end(), 0);
  const std::vector<std::uint32_t> in_a_row = indices_;
  std::ranges::shuffle(indices_, std::minstd_rand(workload_.pieces));
  const std::uint64_t size = workload_.workload.size;
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    const std::uint64_t start = slot * workload_.slot_bytes();
    slots_[slot].pieces.add_pages({in_a_row, size, start}, {indices_, size, start}, size);
  }
}

std::span<std::byte> BatchFlow::page(std::uint32_t slot, std::uint32_t place) {
  const std::size_t size = workload_.workload.size;
  return std::span(bytes_).subspan(slot * workload_.slot_bytes() + place * size, size);
}

void BatchFlow::on_open(const Connection& server) {
  latencies_ = &board_.latencies_of_this_thread();
  server.send(message_of(workload_));
}

void BatchFlow::on_reply(const Connection& server, const Message& reply) {
  if (!is_ready()) {
    key_ = reply.to_string();
    is_ready_.store(true);
    return;
  }
  const auto notice = value_of<BatchWorkload::Notice>(reply);
  if (!notice || notice->slot >= slots_.size() || notice->number != slots_[notice->slot].number) {
    return board_.note_error("a batch's notice arrived twice, or changed", 1);
  }
  on_confirmed(server, notice->slot, notice->wrong_pages);
}

void BatchFlow::start(const Connection& server) {
  slots_in_use_ = slots_.size();
  for (std::uint32_t slot = 0; slot < slots_.size(); ++slot) prepare(server, slot);
}

void BatchFlow::prepare(const Connection& server, std::uint32_t slot) {
  const std::uint64_t number = ++slots_[slot].number;
  if (workload_.workload.verify == 0) return post(server, slot);
  checker_.add([this, server, slot, number] {
    for (std::uint32_t place = 0; place < workload_.pieces; ++place)
      fill_page(page(slot, place), number, indices_[place]);
    server.poller().post([this, server, slot] { post(server, slot); });
  });
}

// A connection that is closing reports its own cause.
void BatchFlow::post(const Connection& server, std::uint32_t slot) {
  slots_[slot].started_at = std::chrono::steady_clock::now();
  Batch batch{slots_[slot].pieces};
  if (!is_read()) batch.notice = message_of(BatchWorkload::Notice{slots_[slot].number, slot});
  const auto done = [this, server, slot](const Error& error) {
    if (error && error.code() != Errc::stopped) board_.note_error(error.what(), 1);
    if (!error && is_read()) on_read(server, slot);
  };
  const std::error_code refusal = is_read() ? server.read_batch(key_, memory_, std::move(batch), done)
                                            : server.write_batch(key_, memory_, std::move(batch), done);
  if (refusal && server.is_open()) board_.note_error("cannot start a batch: " + refusal.message(), 1);
}

// The server's pages have the number 0, and prepare() has filled these with another.
void BatchFlow::on_read(const Connection& server, std::uint32_t slot) {
  if (workload_.workload.verify == 0) return on_confirmed(server, slot, 0);
  checker_.add([this, server, slot] {
    std::uint32_t wrong = 0;
    for (std::uint32_t place = 0; place < workload_.pieces; ++place)
      wrong += is_right_page(page(slot, place), 0, indices_[place]) ? 0 : 1;
    server.poller().post([this, server, slot, wrong] { on_confirmed(server, slot, wrong); });
  });
}

void BatchFlow::on_confirmed(const Connection& server, std::uint32_t slot, std::uint32_t wrong_pages) {
  latencies_->add(std::chrono::steady_clock::now() - slots_[slot].started_at);
  confirmed_ += workload_.pieces;
  if (wrong_pages != 0) board_.note_error("a piece arrived changed", wrong_pages);
  if (!time_is_up.load()) {
    prepare(server, slot);
  } else if (--slots_in_use_ == 0) {
    board_.note_finished();
  }
}

}  // namespace cqpoll::tool
