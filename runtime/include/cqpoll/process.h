#pragma once

#include <cstdint>

// What an adapter needs in order to be safe at exit and in a forked child. Any thread may call, and nothing here takes
// a lock.
namespace cqpoll {

// Remembers in which process an object was made.
class ForkGeneration {
 public:
  ForkGeneration() noexcept;
  // True in a forked child, where the object is only a copy of the parent's object. The fork may have copied the
  // object's locks while they were held, and the threads that the object would wait for do not exist.
  bool is_inherited() const noexcept;

 private:
  std::uint32_t forks_;
};

// True from the moment that exit() reaches cqpoll's handler.
bool is_exiting() noexcept;

}  // namespace cqpoll
