#include "transport/transport_core.h"

#include <sys/epoll.h>

#include <algorithm>

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "transport/endpoint.h"
#include "transport/shard.h"

namespace cqpoll::detail {
namespace {

void check_range(const char* name, std::size_t value, std::size_t least, std::size_t most) {
  if (value >= least && value <= most) return;
  throw Error(Errc::invalid_option, std::string(name) + " must be from " + std::to_string(least) + " to " +
                                        std::to_string(most) + ", not " + std::to_string(static_cast<long>(value)));
}

TransportOptions checked(TransportOptions options) {
  check_range("sq_size", options.sq_size, 1, Hello::kMaxWindow);
  check_range("rq_size", options.rq_size, 1, Hello::kMaxWindow);
  check_range("buffer_size", options.buffer_size, Hello::kMinBufferSize, kLargestBlock);
  check_range("max_message_size", options.max_message_size, 0, std::size_t{1} << 30);
  check_range("send_queue_bytes", options.send_queue_bytes, 1, std::size_t{1} << 40);
  check_range("peer_timeout (ms)", static_cast<std::size_t>(options.peer_timeout.count()), 1, 86'400'000);
  return options;
}

}  // namespace

TransportCore::TransportCore(PollerHandle background, const std::vector<PollerHandle>& pollers,
                             TransportOptions options)
    : options_(checked(std::move(options))),
      background_(std::move(background)),
      device_(open_device(options_)),
      reactor_(std::make_shared<Reactor>()) {
  if (pollers.empty()) throw Error(Errc::invalid_option, "a transport needs at least one poller");
  const OutsideAnyScope parts_of_the_transport;
  reactor_->watch(device_->event_descriptor(), EPOLLIN, [device = device_, reactor = reactor_.get()] {
    if (!device->handle_events()) reactor->unwatch(device->event_descriptor());
  });
  registrations_.push_back(background_.add(reactor_));
  for (const PollerHandle& poller : pollers) {
    shards_.push_back(std::make_shared<Shard>(poller, device_->make_queue(poller)));
    registrations_.push_back(poller.add(shards_.back()));
  }
}

void TransportCore::require_running(const char* what) const {
  if (background_.state() != RunState::running) throw PollerCore::refusal_of(background_, what);
  for (const auto& shard : shards_) {
    if (shard->poller().state() != RunState::running) throw PollerCore::refusal_of(shard->poller(), what);
  }
}

Hello TransportCore::hello_for(const Link& link) const {
  return {device_->backend(), static_cast<std::uint16_t>(options_.rq_size),
          static_cast<std::uint32_t>(options_.buffer_size), options_.max_message_size, link.local_address()};
}

std::string TransportCore::describe_timeout() const { return std::to_string(options_.peer_timeout.count()) + " ms"; }

void TransportCore::call_later(std::chrono::nanoseconds delay, std::weak_ptr<Endpoint> endpoint,
                               std::function<void(Endpoint&)> action) const {
  auto when_due = [endpoint = std::move(endpoint), action = std::move(action)] {
    if (const auto alive = endpoint.lock()) alive->post(action);
  };
  background_.post(
      [reactor = reactor_, delay, when_due = std::move(when_due)] { reactor->call_after(delay, when_due); });
}

void TransportCore::dispose(std::shared_ptr<void> remains) const {
  background_.post([remains = std::move(remains)] {});
}

}  // namespace cqpoll::detail
