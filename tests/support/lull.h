#pragma once

#include <deque>
#include <filesystem>
#include <fstream>

#include "tests/transport/peers.h"

namespace cqpoll::test {

// A sanitizer's allocator has locks that it does not take around a fork. So there, and only there, the load is paused.
class Lull {
 public:
  Lull([[maybe_unused]] std::initializer_list<const Host*> hosts) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    for (const Host* host : hosts) {
      for (const PollerHandle& poller : host->runtime.group().pollers()) blockades_.emplace_back(poller);
      blockades_.emplace_back(host->runtime.background());
    }
    int calm_looks = 0;
    comes_true([&] { return (calm_looks = running_threads() == 1 ? calm_looks + 1 : 0) == 20; });
#endif
  }

 private:
  static int running_threads() {
    int count = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string line;
      std::getline(std::ifstream(task.path() / "stat"), line);
      count += line.find(") S") == std::string::npos ? 1 : 0;
    }
    return count;
  }

  std::deque<Blockade> blockades_;
};

}  // namespace cqpoll::test
