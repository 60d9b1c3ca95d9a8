#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "mock_verbs/engine/context.h"

namespace cqpoll::mock {

// In strict mode, remembers which memory a send queue's requests name until their completions are polled. Immediate
// execution would otherwise hide a program that reuses or frees it early. Any thread.
class SendAudit {
 public:
  explicit SendAudit(const Context& context) : node_(context.node()), api_(context.api()) {}

  // `count` is the request's place in the queue's sequence.
  void on_post(const ibv_send_wr& request, std::uint32_t count);
  // The completion that covers requests up to `count` is being polled. Reports buffers that have changed.
  void on_retire(std::uint32_t qpn, std::uint32_t count, bool succeeded);
  void clear();

  // Forgets the requests that name `key`, whose memory may go away. Returns the wr_id of one of them.
  std::optional<std::uint64_t> forget_users_of(std::uint32_t key);

 private:
  struct Posted {
    std::uint32_t count;
    std::uint64_t wr_id;
    std::vector<ibv_sge> sges;
    std::optional<std::size_t> digest;  // of the bytes, if the request reads them
  };

  std::optional<std::size_t> digest_of(const std::vector<ibv_sge>& sges) const;

  NodeCore& node_;
  const Api api_;
  std::mutex mutex_;
  std::deque<Posted> posted_;
};

}  // namespace cqpoll::mock
