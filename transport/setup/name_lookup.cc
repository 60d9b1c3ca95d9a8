#include "transport/setup/name_lookup.h"

#include <string>
#include <utility>

namespace cqpoll::detail {

std::shared_ptr<NameLookup> NameLookup::start(const BlockingPool& blocking, std::string_view text) {
  auto lookup = std::make_shared<NameLookup>();
  if (std::vector<SocketAddress> numeric = parse_numeric(text); !numeric.empty()) {
    lookup->finish(std::move(numeric), {});
    return lookup;
  }
  blocking.post([weak = std::weak_ptr(lookup), text = std::string(text), background = blocking.background()] {
    if (weak.expired()) return;
    std::vector<SocketAddress> addresses;
    Error failure;
    try {
      addresses = resolve(text);
    } catch (const Error& error) {
      failure = error;
    }
    if (const auto self = weak.lock()) self->finish(std::move(addresses), failure);
    background.post([weak] {
      if (const auto self = weak.lock(); self && self->on_end_) std::exchange(self->on_end_, nullptr)();
    });
  });
  return lookup;
}

void NameLookup::finish(std::vector<SocketAddress> addresses, const Error& error) {
  const std::lock_guard lock(mutex_);
  has_ended_ = true;
  addresses_ = std::move(addresses);
  error_ = error;
  ended_.notify_all();
}

bool NameLookup::wait_for(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(mutex_);
  return has_ended_ || (timeout.count() > 0 && ended_.wait_for(lock, timeout, [this] { return has_ended_; }));
}

std::vector<SocketAddress> NameLookup::addresses() const {
  const std::lock_guard lock(mutex_);
  if (error_) throw Error(error_);
  return addresses_;
}

void NameLookup::then(std::function<void()> on_end) {
  if (wait_for({})) {
    on_end();
  } else {
    on_end_ = std::move(on_end);
  }
}

}  // namespace cqpoll::detail
