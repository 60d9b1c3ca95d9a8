#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

namespace cqpoll::detail {

// A first-in, first-out queue. Unlike std::deque, it allocates nothing until it is used, and nothing more once it has
// grown, unless its owner shrinks it. bench/parts.cc compares the two.
template <class T>
class Ring {
 public:
  Ring() = default;
  Ring(Ring&& other) noexcept { swap(other); }
  Ring& operator=(Ring other) noexcept {
    swap(other);
    return *this;
  }
  ~Ring() {
    while (!empty()) pop();
    std::allocator<T>().deallocate(items_, capacity_);
  }

  bool empty() const { return head_ == tail_; }
  std::size_t size() const { return tail_ - head_; }
  const T& operator[](std::size_t index) const { return items_[(head_ + index) & (capacity_ - 1)]; }
  T& operator[](std::size_t index) { return items_[(head_ + index) & (capacity_ - 1)]; }
  T& front() { return items_[head_ & (capacity_ - 1)]; }
  T& back() { return items_[(tail_ - 1) & (capacity_ - 1)]; }
  void pop() { std::destroy_at(&items_[head_++ & (capacity_ - 1)]); }

  void push(T&& item) {
    if (tail_ - head_ == capacity_) [[unlikely]] {
      grow();
    }
    std::construct_at(&items_[tail_++ & (capacity_ - 1)], std::move(item));
  }

  void reserve(std::size_t capacity) {
    while (capacity_ < capacity) grow();
  }
  // Frees the space of an empty ring, if there is room for more than that many items.
  void shrink_above(std::size_t capacity) {
    if (capacity_ > capacity && empty()) [[unlikely]] {
      *this = Ring();
    }
  }

 private:
  [[gnu::noinline]] void grow() {
    Ring larger;
    larger.items_ = std::allocator<T>().allocate(std::max<std::size_t>(4, 2 * capacity_));
    larger.capacity_ = std::max<std::size_t>(4, 2 * capacity_);
    for (; !empty(); pop()) std::construct_at(&larger.items_[larger.tail_++], std::move(front()));
    swap(larger);
  }

  void swap(Ring& other) noexcept {
    std::swap(items_, other.items_);
    std::swap(capacity_, other.capacity_);
    std::swap(head_, other.head_);
    std::swap(tail_, other.tail_);
  }

  T* items_ = nullptr;
  std::size_t capacity_ = 0;  // a power of two
  std::size_t head_ = 0;
  std::size_t tail_ = 0;
};

}  // namespace cqpoll::detail
