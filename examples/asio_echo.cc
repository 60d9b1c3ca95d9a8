// An Asio echo server and its client. Run it with: cqpoll mock -- example_asio_echo [--driven]
#include <cqpoll/asio.h>
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <iostream>

DEFINE_bool(driven, false, "The io_context drives the poller, in place of a thread");

namespace {

namespace net = boost::asio;

net::awaitable<void> serve(cqpoll::asio::Acceptor acceptor) {
  cqpoll::asio::Stream peer = co_await acceptor.async_accept(net::use_awaitable);
  cqpoll::Message request = co_await peer.async_receive_message(net::use_awaitable);
  co_await peer.async_send_message(std::move(request), net::use_awaitable);  // no copy
}

net::awaitable<void> greet(net::io_context& io, const cqpoll::Transport& transport, net::ip::tcp::endpoint server) {
  std::string text = "hello";
  cqpoll::asio::Stream stream(io, transport);  // was: tcp::socket stream(io);
  co_await stream.async_connect(server, net::use_awaitable);
  co_await net::async_write(stream, net::buffer(text), net::use_awaitable);
  text.assign(text.size(), ' ');
  co_await net::async_read(stream, net::buffer(text), net::use_awaitable);
  if (text != "hello") throw std::runtime_error("the echo differs");
  std::cout << text << " over " << stream.info().backend << '\n';
}

void echo(net::io_context& io, const cqpoll::Transport& transport) {
  const auto rethrow = [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  };
  cqpoll::asio::Acceptor acceptor(io, transport, "127.0.0.1:0");
  net::co_spawn(io, greet(io, transport, acceptor.local_endpoint()), rethrow);
  net::co_spawn(io, serve(std::move(acceptor)), rethrow);
  io.run();
}

void with_poller_threads() {
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  net::io_context io;
  echo(io, transport);
}

void driven_by_the_context() {
  const cqpoll::Runtime runtime({.groups = {}});
  net::io_context io;
  const cqpoll::asio::Driver driver(io, cqpoll::options_from_flags().groups[0]);
  const cqpoll::Transport transport(runtime, {driver.poller()}, cqpoll::transport_options_from_flags());
  echo(io, transport);
}

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  FLAGS_driven ? driven_by_the_context() : with_poller_threads();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
