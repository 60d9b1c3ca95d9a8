#pragma once

// The functions that Boost.Beast calls to close a cqpoll::asio::Stream. Beast finds them by argument-dependent lookup.
#include <boost/asio/append.hpp>
#include <boost/asio/post.hpp>
#include <boost/beast/core/role.hpp>

#include "cqpoll/asio.h"

namespace cqpoll::asio {

inline void beast_close_socket(Stream& stream) { stream.close(); }

// Closing a TCP socket that has unread data can lose what was sent. Closing a Stream cannot, so neither side has to
// wait for the other side.
inline void teardown(boost::beast::role_type /*role*/, Stream& stream, boost::system::error_code& error) {
  stream.close(error);
}

template <class Handler>
void async_teardown(boost::beast::role_type /*role*/, Stream& stream, Handler&& handler) {
  stream.close();
  boost::asio::post(stream.get_executor(),
                    boost::asio::append(std::forward<Handler>(handler), boost::system::error_code()));
}

}  // namespace cqpoll::asio
