#pragma once

// The functions that Boost.Beast calls to close a cqpoll::asio::Stream. Beast finds them by argument-dependent lookup.
#include <boost/asio/append.hpp>
#include <boost/asio/post.hpp>
#include <boost/beast/core/role.hpp>

#include "cqpoll/asio.h"

namespace cqpoll::asio {

inline void beast_close_socket(detail::StreamBase& stream) { stream.close(); }

// Closing a TCP socket that has unread data can lose what was sent. Closing a Stream cannot, so neither side has to
// wait for the other side.
template <std::derived_from<detail::StreamBase> Socket>
void teardown(boost::beast::role_type /*role*/, Socket& stream, boost::system::error_code& error) {
  stream.close(error);
}

template <std::derived_from<detail::StreamBase> Socket, class Handler>
void async_teardown(boost::beast::role_type /*role*/, Socket& stream, Handler&& handler) {
  stream.close();
  boost::asio::post(stream.get_executor(),
                    boost::asio::append(std::forward<Handler>(handler), boost::system::error_code()));
}

}  // namespace cqpoll::asio
