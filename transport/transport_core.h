#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cqpoll/transport.h"
#include "transport/backend.h"
#include "transport/hello.h"
#include "transport/reactor.h"

namespace cqpoll::detail {

class Shard;

// The state behind a Transport, shared by its listeners and connections. Any thread, unless noted.
class TransportCore {
 public:
  TransportCore(PollerHandle background, const std::vector<PollerHandle>& pollers, TransportOptions options);

  const TransportOptions& options() const { return options_; }
  Device& device() const { return *device_; }
  const PollerHandle& background() const { return background_; }
  // On the background poller only.
  Reactor& reactor() const { return *reactor_; }

  const std::vector<std::shared_ptr<Shard>>& shards() const { return shards_; }
  Shard& next_shard() { return *shards_[next_shard_.fetch_add(1) % shards_.size()]; }
  // Throws Error, which begins with `what`, unless every poller is running.
  void require_running(const char* what) const;

  Hello hello_for(const Link& link) const;
  std::string describe_timeout() const;

  // Runs `action` on the endpoint's poller after `delay`, if the endpoint is still there.
  void call_later(std::chrono::nanoseconds delay, std::weak_ptr<Endpoint> endpoint,
                  std::function<void(Endpoint&)> action) const;
  // Lets go of it on the background poller, as destroying device objects is slow.
  void dispose(std::shared_ptr<void> remains) const;

 private:
  const TransportOptions options_;
  const PollerHandle background_;
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<Reactor> reactor_;
  std::vector<std::shared_ptr<Shard>> shards_;
  std::atomic<std::size_t> next_shard_{0};
  std::vector<Registration> registrations_;
};

}  // namespace cqpoll::detail
