#pragma once

#include <algorithm>
#include <boost/circular_buffer.hpp>
#include <cstddef>
#include <utility>

namespace cqpoll::detail {

// A circular buffer that grows when it is full. Unlike std::deque, it owns no memory before the first push, and
// allocates again only after a burst, whose room it frees when it runs empty. Unlike boost::container::devector, it
// reuses its space without moving any element.
template <class T>
class Fifo {
 public:
  bool empty() const { return items_.empty(); }
  std::size_t size() const { return items_.size(); }
  T& front() { return items_.front(); }
  void pop() noexcept {
    items_.pop_front();
    if (items_.capacity() > kRoomToKeep && items_.empty()) [[unlikely]] {
      items_ = boost::circular_buffer<T>();
    }
  }

  void push(T&& item) {
    if (items_.full()) [[unlikely]] {
      grow();
    }
    items_.push_back(std::move(item));
  }

 private:
  static constexpr std::size_t kRoomToKeep = 1024;

  [[gnu::noinline]] void grow() { items_.set_capacity(std::max<std::size_t>(4, 2 * items_.capacity())); }

  boost::circular_buffer<T> items_;
};

}  // namespace cqpoll::detail
