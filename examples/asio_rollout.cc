// A service in the middle of its move from TCP to cqpoll: each kind of client calls each kind of server.
// Run it with: cqpoll mock -- example_asio_rollout
#include <cqpoll/asio.h>
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/read_until.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <iostream>

namespace {

namespace net = boost::asio;
using net::use_awaitable;
using net::ip::tcp;
using namespace std::chrono_literals;

// The service's own code is written once, for both kinds of stream. `line` starts with what has been read already.
template <class Stream>
net::awaitable<void> serve(Stream stream, std::string line) {
  // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the analyser does not know how a coroutine starts
  co_await net::async_read_until(stream, net::dynamic_buffer(line), '\n', use_awaitable);
  const std::string reply = line == "ping\n" ? "pong\n" : "unknown request\n";
  co_await net::async_write(stream, net::buffer(reply), use_awaitable);
}

template <class Stream>
net::awaitable<void> ping(Stream stream) {
  std::string line = "ping\n";
  co_await net::async_write(stream, net::buffer(line), use_awaitable);
  line.clear();
  co_await net::async_read_until(stream, net::dynamic_buffer(line), '\n', use_awaitable);
  if (line != "pong\n") throw std::runtime_error("the reply is " + line);
}

template <class Acceptor>
net::awaitable<void> accept_all(Acceptor& acceptor) {
  for (;;) {
    auto stream = co_await acceptor.async_accept(use_awaitable);
    net::co_spawn(acceptor.get_executor(), serve(std::move(stream), ""), net::detached);
  }
}

// Step 1: the server's port takes cqpoll clients and plain TCP clients.
cqpoll::asio::Acceptor listen_for_both(net::io_context& io, const cqpoll::Transport& transport,
                                       const tcp::endpoint& at) {
  cqpoll::ListenOptions options;
  options.on_foreign = [&io, protocol = at.protocol()](cqpoll::OpenSocket plain) {
    net::co_spawn(io, serve(tcp::socket(io, protocol, plain.fd), std::move(plain.bytes_read)), net::detached);
  };
  return {io, transport, at, options};
}

net::awaitable<std::string> ping_over_tcp(net::io_context& io, tcp::endpoint server) {
  tcp::socket socket(io);
  co_await socket.async_connect(server, use_awaitable);
  co_await ping(std::move(socket));
  co_return "plain TCP";
}

// A server that has not moved answers cqpoll's hello with other bytes, hangs up, or waits for more.
bool has_not_moved(const boost::system::error_code& error) {
  return error == make_error_code(cqpoll::Errc::protocol_error) || error == net::error::connection_reset ||
         error == net::error::timed_out;
}

// Step 2: the client tries cqpoll first.
net::awaitable<std::string> ping_over_either(net::io_context& io, const cqpoll::Transport& transport,
                                             tcp::endpoint server) {
  cqpoll::asio::Stream stream(io, transport);
  cqpoll::ConnectOptions options;
  options.timeout = 2s;
  boost::system::error_code error;
  co_await stream.async_connect(server, options, net::redirect_error(use_awaitable, error));
  if (has_not_moved(error)) co_return co_await ping_over_tcp(io, server);
  if (error) throw boost::system::system_error(error);
  const std::string backend = stream.info().backend;
  co_await ping(std::move(stream));
  co_return backend;
}

net::awaitable<void> call_both(net::io_context& io, const cqpoll::Transport& transport, tcp::endpoint old_server,
                               tcp::endpoint new_server) {
  for (const tcp::endpoint& server : {old_server, new_server}) {
    const std::string by_old_client = co_await ping_over_tcp(io, server);
    const std::string by_new_client = co_await ping_over_either(io, transport, server);
    std::cout << (server == old_server ? "old" : "new") << " server: old client over " << by_old_client
              << ", new client over " << by_new_client << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  net::io_context io;
  const tcp::endpoint any_port(net::ip::address_v4::loopback(), 0);
  tcp::acceptor old_server(io, any_port);
  cqpoll::asio::Acceptor new_server = listen_for_both(io, transport, any_port);
  net::co_spawn(io, accept_all(old_server), net::detached);
  net::co_spawn(io, accept_all(new_server), net::detached);
  net::co_spawn(io, call_both(io, transport, old_server.local_endpoint(), new_server.local_endpoint()),
                [&io](const std::exception_ptr& failure) {
                  if (failure) std::rethrow_exception(failure);
                  io.stop();
                });
  io.run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
