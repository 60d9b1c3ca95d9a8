#pragma once

// What Boost.Beast needs to know in order to close a cqpoll::asio::Stream. It finds these by itself.
#include <boost/asio/append.hpp>
#include <boost/asio/post.hpp>
#include <boost/beast/core/role.hpp>

#include "cqpoll/asio.h"

namespace cqpoll::asio {

inline void beast_close_socket(Stream& stream) { stream.close(); }

// Unlike TCP's, a close loses nothing for having unread data, so neither side need wait for the other.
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
