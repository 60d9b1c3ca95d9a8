#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace cqpoll::mock::verbs {

// The work requests that a program builds between ibv_wr_start() and ibv_wr_complete(). The building thread holds
// `building` for that time.
struct RequestBatch {
  struct Request {
    ibv_send_wr wr{};
    std::vector<ibv_sge> sges;
    std::vector<std::byte> inline_bytes;
  };

  std::uint64_t opcodes = 0;  // The send_ops_flags that the queue pair was created with.
  std::mutex building;
  std::vector<Request> requests;  // The elements beyond `count` are kept, so that their memory is reused.
  std::size_t count = 0;
  const char* broken_rule = nullptr;
};

}  // namespace cqpoll::mock::verbs
