// Beast and asio::ssl as they come. The servers use the asynchronous calls, and the clients the blocking ones.
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/read_until.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/http.hpp>
#include <boost/beast/websocket.hpp>

#include "cqpoll/beast.h"
#include "tests/adapters/framework.h"

namespace cqpoll::test {

namespace {

namespace net = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::Stream;
using net::use_awaitable;

// A key agreement with no certificate, so that the test needs no key file.
net::ssl::context& tls() {
  static net::ssl::context context(net::ssl::context::tlsv12);
  SSL_CTX_set_cipher_list(context.native_handle(), "AECDH-AES128-SHA:@SECLEVEL=0");
  return context;
}

struct Http {
  static net::awaitable<void> serve(Stream stream) {
    for (beast::flat_buffer buffer;;) {
      http::request<http::string_body> request;
      co_await http::async_read(stream, buffer, request, use_awaitable);
      http::response<http::string_body> response(http::status::ok, 11, request.body());
      response.prepare_payload();
      co_await http::async_write(stream, response, use_awaitable);
    }
  }

  explicit Http(Stream connected) : stream(std::move(connected)) {}
  std::string call(const std::string& text) {
    http::request<http::string_body> request(http::verb::post, "/", 11, text);
    request.prepare_payload();
    http::write(stream, request);
    http::response<http::string_body> response;
    http::read(stream, buffer, response);
    return response.body();
  }
  void finish() { stream.shutdown(Stream::shutdown_send); }

  Stream stream;
  beast::flat_buffer buffer;
};

struct WebSocket {
  static net::awaitable<void> serve(Stream stream) {
    beast::websocket::stream<Stream> socket(std::move(stream));
    co_await socket.async_accept(use_awaitable);
    for (beast::flat_buffer buffer;; buffer.clear()) {
      co_await socket.async_read(buffer, use_awaitable);
      co_await socket.async_write(buffer.data(), use_awaitable);
    }
  }

  explicit WebSocket(Stream connected) : socket(std::move(connected)) { socket.handshake("localhost", "/"); }
  std::string call(const std::string& text) {
    beast::flat_buffer buffer;
    socket.write(net::buffer(text));
    socket.read(buffer);
    return {static_cast<const char*>(buffer.data().data()), buffer.size()};
  }
  void finish() { socket.close(beast::websocket::close_code::normal); }

  beast::websocket::stream<Stream> socket;
};

struct Ssl {
  static net::awaitable<void> serve(Stream stream) {
    net::ssl::stream<Stream> secure(std::move(stream), tls());
    co_await secure.async_handshake(net::ssl::stream_base::server, use_awaitable);
    for (std::string line; line != "\n";) {
      line.clear();
      co_await net::async_read_until(secure, net::dynamic_buffer(line), '\n', use_awaitable);
      co_await net::async_write(secure, net::buffer(line), use_awaitable);
    }
    co_await secure.async_shutdown(use_awaitable);
  }

  explicit Ssl(Stream connected) : secure(std::move(connected), tls()) {
    secure.handshake(net::ssl::stream_base::client);
  }
  std::string call(const std::string& text) {
    std::string line = text + '\n';
    net::write(secure, net::buffer(line));
    line.clear();
    return line.substr(0, net::read_until(secure, net::dynamic_buffer(line), '\n') - 1);
  }
  void finish() { secure.shutdown(); }

  net::ssl::stream<Stream> secure;
};

void accept_for_ever(asio::Acceptor& acceptor, net::awaitable<void> (*serve)(Stream)) {
  acceptor.async_accept([&acceptor, serve](boost::system::error_code, Stream peer) {
    net::co_spawn(acceptor.get_executor(), serve(std::move(peer)), net::detached);
    accept_for_ever(acceptor, serve);
  });
}

// An empty text is the last of its connection, which then ends by the protocol's own rules.
template <class Protocol>
struct Client {
  std::string call(const Transport& transport, const std::string& address, const std::string& text) try {
    if (!session) {
      Stream stream(io, transport);
      stream.connect(address);
      session.emplace(std::move(stream));
    }
    std::string reply = session->call(text);
    if (text.empty()) {
      session->finish();
      session.reset();
    }
    return reply;
  } catch (const boost::system::system_error&) {
    session.reset();
    throw;
  }

  net::io_context io;
  std::optional<Protocol> session;
};

template <class Protocol>
Framework framework_of() {
  return {[](const Transport& transport, const std::string& address) {
            net::io_context io;
            asio::Acceptor acceptor(io, transport, address);
            announce(Stream::Address(acceptor.local_endpoint()).text);
            accept_for_ever(acceptor, Protocol::serve);
            io.run();
          },
          [](const Transport& transport, const std::string& address) -> Framework::Call {
            return [transport, address, client = std::make_shared<Client<Protocol>>()](const std::string& text) {
              return client->call(transport, address, text);
            };
          }};
}

}  // namespace

Framework http_framework() { return framework_of<Http>(); }
Framework websocket_framework() { return framework_of<WebSocket>(); }
Framework ssl_framework() { return framework_of<Ssl>(); }

}  // namespace cqpoll::test
