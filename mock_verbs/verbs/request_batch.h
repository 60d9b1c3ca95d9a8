#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace cqpoll::mock::verbs {

// What a program builds between ibv_wr_start and ibv_wr_complete.
struct RequestBatch {
  struct Request {
    ibv_send_wr wr{};
    std::vector<ibv_sge> sges;
    std::vector<std::byte> inline_bytes;
  };

  std::uint64_t opcodes = 0;  // that the queue pair was made for
  std::mutex building;
  std::vector<Request> requests;  // kept beyond `count`, for their memory
  std::size_t count = 0;
  const char* broken_rule = nullptr;
};

}  // namespace cqpoll::mock::verbs
