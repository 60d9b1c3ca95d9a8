#include "transport/setup/transport_core.h"

#include "runtime/poller_core.h"
#include "transport/backends/tcp/tcp_poller.h"
#include "transport/connection/endpoint.h"
#include "transport/lane/shard.h"
#include "transport/lane/watchdog.h"

namespace cqpoll::detail {
namespace {

TransportOptions checked(TransportOptions options, const std::vector<PollerHandle>& pollers) {
  constexpr std::size_t kDayMs = 86'400'000;
  constexpr std::size_t kTebibyte = std::size_t{1} << 40;
  if (pollers.empty()) throw Error(Errc::invalid_option, "a transport needs at least one poller");
  check_range("sq_size", options.sq_size, 1, Hello::kMaxWindow);
  check_range("rq_size", options.rq_size, 1, Hello::kMaxWindow);
  check_range("buffer_size", options.buffer_size, Hello::kMinBufferSize, kLargestBlock);
  check_range("max_message_size", options.max_message_size, 0, kTebibyte);
  check_range("send_queue_bytes", options.send_queue_bytes, 1, kTebibyte);
  check_range("peer_timeout (ms)", static_cast<std::size_t>(options.peer_timeout.count()), 1, kDayMs);
  check_range("stall_after (ms)", static_cast<std::size_t>(options.stall_after.count()), 1, kDayMs);
  options.reassembly_bytes = std::max(options.reassembly_bytes, options.max_message_size);
  return options;
}

}  // namespace

void check_range(const char* name, std::size_t value, std::size_t least, std::size_t most) {
  if (value >= least && value <= most) return;
  throw Error(Errc::invalid_option, std::string(name) + " must be from " + std::to_string(least) + " to " +
                                        std::to_string(most) + ", not " + std::to_string(static_cast<long>(value)));
}

TransportCore::TransportCore(PollerHandle background, const std::vector<PollerHandle>& pollers,
                             TransportOptions options)
    : options_(checked(std::move(options), pollers)),
      background_(std::move(background)),
      pool_grower_(background_),
      reactor_(std::make_shared<Reactor>()),
      devices_(options_, background_, *reactor_, pollers.front()),
      tcp_queues_(pollers.size()) {
  if (const Devices devices = devices_.devices(); !devices.empty()) {
    first_backend_ = devices.front()->backend();
    first_device_ = devices.front()->name();
  }
  const OutsideAnyScope parts_of_the_transport;
  for (const PollerHandle& poller : pollers) {
    shards_.push_back(std::make_shared<Shard>(shards_.size(), poller, options_));
    registrations_.push_back(poller.add(shards_.back()));
  }
  start_watchdog(*reactor_, shards_, options_);
  registrations_.push_back(background_.add(reactor_));
}

std::shared_ptr<TcpQueue> TransportCore::tcp_queue(std::size_t shard) {
  if (!tcp_queues_[shard]) tcp_queues_[shard] = std::make_shared<TcpQueue>();
  return tcp_queues_[shard];
}

TransportStats TransportCore::stats() const {
  if (generation_.is_inherited()) return {};  // a lock may have been copied while it was held
  TransportStats stats = ledger_.read();
  for (const auto& shard : shards_) stats.pollers.push_back(shard->poller().stats());
  stats.pool = pool_usage();
  return stats;
}

void TransportCore::require_running(const char* what) const {
  if (background_.state() != RunState::running) throw PollerCore::refusal_of(background_, what);
  for (const auto& shard : shards_) {
    if (shard->poller().state() != RunState::running) throw PollerCore::refusal_of(shard->poller(), what);
  }
}

std::string TransportCore::describe_timeout() const { return std::to_string(options_.peer_timeout.count()) + " ms"; }

void TransportCore::call_later(std::chrono::nanoseconds delay, std::weak_ptr<Endpoint> endpoint,
                               std::function<void(Endpoint&)> action) const {
  call_after(delay, [endpoint = std::move(endpoint), action = std::move(action)] {
    if (const auto alive = endpoint.lock()) alive->post(action);
  });
}

void TransportCore::call_after(std::chrono::nanoseconds delay, std::function<void()> action) const {
  background_.post([reactor = reactor_, delay, action = std::move(action)] { reactor->call_after(delay, action); });
}

void TransportCore::dispose(std::shared_ptr<void> remains) const {
  background_.post([remains = std::move(remains)] {});
}

}  // namespace cqpoll::detail
