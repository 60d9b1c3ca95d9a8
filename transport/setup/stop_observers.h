#pragma once

#include <functional>
#include <map>

namespace cqpoll::detail {

// Callbacks that want to know when one of a transport's pollers stops. Only the background poller may call this class.
class StopObservers {
 public:
  void add(const void* key, std::function<void()> on_stop) { observers_.emplace(key, std::move(on_stop)); }
  void remove(const void* key) { observers_.erase(key); }

  // It calls copies of the callbacks, because a callback may remove itself or others.
  void notify() const {
    const auto observers = observers_;
    for (const auto& [key, on_stop] : observers) on_stop();
  }

 private:
  std::map<const void*, std::function<void()>> observers_;
};

}  // namespace cqpoll::detail
