#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "mock_verbs/engine/context.h"

namespace cqpoll::mock {

// Strict mode uses this class to remember which memory the requests of a send queue name, until their completions are
// polled. The mock usually executes a request at once, which would otherwise hide a program that reuses or frees the
// memory too early. Any thread may call it.
class SendAudit {
 public:
  explicit SendAudit(const Context& context) : node_(context.node()), api_(context.api()) {}

  // `count` is the request's ordinal among the requests that were posted to the queue.
  void on_post(const ibv_send_wr& request, std::uint32_t count);
  // Call this when the completion that covers the requests up to `count` is polled. Reports each buffer that has
  // changed since it was posted.
  void on_retire(std::uint32_t qpn, std::uint32_t count, bool succeeded);
  void clear();

  // Forgets the requests that name `key`, because their memory may be unmapped next. Returns the wr_id of the oldest
  // such request.
  std::optional<std::uint64_t> forget_users_of(std::uint32_t key);

 private:
  struct Posted {
    std::uint32_t count;
    std::uint64_t wr_id;
    std::vector<ibv_sge> sges;
    std::optional<std::size_t> digest;  // A hash of the buffer, if the request reads the buffer.
  };

  std::optional<std::size_t> digest_of(const std::vector<ibv_sge>& sges) const;

  NodeCore& node_;
  const Api api_;
  std::mutex mutex_;
  std::deque<Posted> posted_;
};

}  // namespace cqpoll::mock
