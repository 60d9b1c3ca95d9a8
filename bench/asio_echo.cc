// The same Asio echo on our stream, driven by its io_context or by a poller thread, and on tcp::socket.
#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include "bench/two_sides.h"
#include "cqpoll/asio.h"

namespace cqpoll::bench {
namespace {

namespace net = boost::asio;
using net::ip::tcp;

template <class Stream>
struct Echo {
  void write() {
    if (client != nullptr && !client->goes_on()) return io.stop();
    net::async_write(stream, net::buffer(bytes), [this](boost::system::error_code error, std::size_t) {
      if (error) throw boost::system::system_error(error);
      read();
    });
  }
  void read() {
    net::async_read(stream, net::buffer(bytes), [this](boost::system::error_code error, std::size_t) {
      if (error && client != nullptr) throw boost::system::system_error(error);
      if (!error) write();
    });
  }
  void run(bool spins) {
    client != nullptr ? write() : read();
    while (spins && !io.stopped()) io.poll();
    io.run();
  }

  net::io_context& io;
  Stream stream;
  Side* client = nullptr;
  std::array<char, kSize> bytes{};
};

template <bool spins, bool is_client>
void on_tcp(Side& side) {
  net::io_context io(1);
  Echo<tcp::socket> echo{io, tcp::socket(io), is_client ? &side : nullptr};
  if (is_client) {
    echo.stream.connect({net::ip::address_v4::loopback(), side.port()});
  } else {
    tcp::acceptor acceptor(io, {net::ip::address_v4::loopback(), 0});
    side.announce(acceptor.local_endpoint().port());
    acceptor.accept(echo.stream);
  }
  echo.stream.set_option(tcp::no_delay(true));
  echo.run(spins);
}

enum class Way { driven, driven_beside_a_timer, poller_thread };

template <Way way, Backend backend, bool is_client>
void on_cqpoll(Side& side) {
  const Runtime runtime(
      {way == Way::poller_thread ? std::vector{side.sleeping_poller()} : std::vector<PollerGroupOptions>()});
  net::io_context io(1);
  std::optional<asio::Driver> driver;
  if (way != Way::poller_thread) driver.emplace(io, side.poller());
  // With one, Asio calls epoll_wait between its handlers.
  std::optional<net::steady_timer> timer;
  if (way == Way::driven_beside_a_timer) timer.emplace(io);
  const Transport transport(runtime, driver ? std::vector{driver->poller()} : runtime.group().pollers(),
                            {.backend = backend});
  Echo<asio::Stream> echo{io, {io, transport}, is_client ? &side : nullptr};
  if (is_client) {
    echo.stream.connect(side.address());
  } else {
    asio::Acceptor acceptor(io, transport, "127.0.0.1:0");
    side.announce(acceptor.local_endpoint().port());
    acceptor.accept(echo.stream);
  }
  echo.run(false);
  if (!is_client) ::pause();
}

template <Way way, Backend backend = Backend::verbs>
constexpr Variant kOnCqpoll{on_cqpoll<way, backend, false>, on_cqpoll<way, backend, true>};

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  return run(argc, argv,
             {{"driven", kOnCqpoll<Way::driven>},
              {"driven_with_timer", kOnCqpoll<Way::driven_beside_a_timer>},
              {"driven_on_shm", kOnCqpoll<Way::driven, cqpoll::Backend::shm>},
              {"thread_on_shm", kOnCqpoll<Way::poller_thread, cqpoll::Backend::shm>},
              {"tcp", {on_tcp<false, false>, on_tcp<false, true>}},
              {"tcp_spinning", {on_tcp<true, false>, on_tcp<true, true>}}});
}
