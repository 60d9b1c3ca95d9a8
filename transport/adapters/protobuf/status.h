#pragma once

#include <cstddef>
#include <cstdint>

namespace cqpoll::detail {

// How a server has ended a call. Each codec tells the client in its own wire's terms.
enum class Status : std::uint8_t {
  ok,
  failed,           // the handler has said so, or its reply cannot be encoded
  reply_too_large,  // for either side's max_message_size
  replies_unread,   // the reply was dropped, because the connection has max_bytes of them
  // The rest are refusals, after which no handler has run.
  no_such_service,
  no_such_method,
  bad_request,
  expired,          // while it waited for the executor
  connection_full,  // by max_calls or max_bytes
  out_of_memory,
  overloaded,
  draining,
  dropped,   // by the executor
  stopping,  // the server is being destroyed
};
inline constexpr std::size_t kStatuses = static_cast<std::size_t>(Status::stopping) + 1;

inline bool is_refusal(Status status) { return status >= Status::no_such_service; }

}  // namespace cqpoll::detail
