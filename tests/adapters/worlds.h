#pragma once

// A world is an io_context with a way to make connected streams: TCP sockets, cqpoll on a poller thread, or cqpoll on
// a poller that the context drives.
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include "cqpoll/asio.h"
#include "tests/transport/peers.h"

namespace cqpoll::test {

namespace net = boost::asio;
using ErrorCode = boost::system::error_code;

inline const net::ip::tcp::endpoint kAnyEndpoint(net::ip::address_v4::loopback(), 0);

struct OnSockets {
  using Stream = net::ip::tcp::socket;
  using Acceptor = net::ip::tcp::acceptor;

  static Stream stream(const net::any_io_executor& executor) { return Stream(executor); }
  Acceptor listen() { return {*io, kAnyEndpoint}; }
  void destroy_context() { io.reset(); }

  std::optional<net::io_context> io{std::in_place};
};

struct OnCqpoll {
  using Stream = asio::Stream;
  using Acceptor = asio::Acceptor;

  OnCqpoll(Waiting waiting, bool is_driven, const TransportOptions& options = {.send_queue_bytes = 256 * 1024})
      : runtime(is_driven ? RuntimeOptions{{}} : RuntimeOptions{{group_options(waiting)}}),
        driver(is_driven ? std::make_unique<asio::Driver>(*io, group_options(waiting)) : nullptr),
        transport(runtime, driver ? std::vector{driver->poller()} : runtime.group().pollers(),
                  on_path_under_test(options)) {}

  Stream stream(const net::any_io_executor& executor) const { return {executor, transport}; }
  Acceptor listen() { return {*io, transport, kAnyEndpoint}; }
  void destroy_context() {
    driver.reset();
    io.reset();
  }

  Runtime runtime;
  std::optional<net::io_context> io{std::in_place};
  std::unique_ptr<asio::Driver> driver;
  Transport transport;
};

template <class World>
std::pair<typename World::Stream, typename World::Stream> connected(World& world) {
  auto acceptor = world.listen();
  auto client = world.stream(world.io->get_executor());
  client.connect(acceptor.local_endpoint());
  return {std::move(client), acceptor.accept()};
}

// Records what a completion handler was last given, and how often the handler ran.
struct Outcome {
  auto handler() {
    return [this](ErrorCode code, std::size_t bytes = 0) {
      error = code;
      size = bytes;
      ++calls;
    };
  }

  ErrorCode error;
  std::size_t size = 0;
  int calls = 0;
};

inline void run(net::io_context& io) {
  io.restart();
  io.run_for(kPatience);
  EXPECT_TRUE(io.stopped()) << "work is left";
}

// Runs handlers until `condition` holds. Returns false if the condition is still false after kPatience.
template <class Condition>
bool run_until(net::io_context& io, Condition condition) {
  for (const auto deadline = std::chrono::steady_clock::now() + kPatience; !condition();) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    io.restart();
    io.run_one_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace cqpoll::test
