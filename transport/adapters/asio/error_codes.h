#pragma once

#include <boost/asio/error.hpp>

#include "cqpoll/error.h"

namespace cqpoll::detail {

// Returns the error that a socket would report in the same situation, because Asio's users test for those errors. A
// code with no such equivalent is returned unchanged.
inline boost::system::error_code as_socket_error(const std::error_code& code) {
  namespace error = boost::asio::error;
  if (code.category() == std::generic_category() || code.category() == std::system_category()) {
    return {code.value(), boost::system::system_category()};
  }
  if (code.category() != error_category()) return code;
  switch (static_cast<Errc>(code.value())) {
    case Errc::invalid_option: return error::invalid_argument;
    case Errc::timed_out: return error::timed_out;
    case Errc::refused: return error::connection_refused;
    case Errc::peer_lost: return error::connection_reset;
    case Errc::closed: return error::broken_pipe;
    case Errc::stopped:
    case Errc::aborted: return error::connection_aborted;
    case Errc::message_too_large: return error::message_size;
    default: return code;
  }
}

}  // namespace cqpoll::detail
