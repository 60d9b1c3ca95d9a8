#pragma once

// Boost.Asio on cqpoll. The rules are those of Asio's own I/O objects: different threads may use different objects at
// once, only one thread at a time may use each object, and no object may outlive its execution context.
#include <boost/asio/ip/tcp.hpp>

#include "cqpoll/detail/asio_operation.h"

namespace cqpoll::detail {
class ContextPoller;
}

namespace cqpoll::asio {

// A replacement for tcp::socket.
class Stream : public detail::IoObject {
 public:
  using lowest_layer_type = Stream;
  using endpoint_type = boost::asio::ip::tcp::endpoint;
  using ErrorCode = boost::system::error_code;
  // NOLINTBEGIN(readability-identifier-naming): Asio's names
  static constexpr auto shutdown_receive = boost::asio::socket_base::shutdown_receive;
  static constexpr auto shutdown_send = boost::asio::socket_base::shutdown_send;
  static constexpr auto shutdown_both = boost::asio::socket_base::shutdown_both;
  // NOLINTEND(readability-identifier-naming)

  // An endpoint, or "HOST:PORT". An Acceptor's constructor blocks while it looks up a name.
  struct Address {
    Address(std::string host_and_port) : text(std::move(host_and_port)) {}
    Address(const char* host_and_port) : text(host_and_port) {}
    Address(const endpoint_type& endpoint);

    std::string text;
  };

  Stream(executor_type executor, const Transport& transport) : IoObject(std::move(executor), transport) {}
  Stream(boost::asio::io_context& context, const Transport& transport) : Stream(context.get_executor(), transport) {}

  Stream& lowest_layer() noexcept { return *this; }
  const Stream& lowest_layer() const noexcept { return *this; }

  void connect(Address address) { run(detail::ConnectAction(std::move(address.text), {}), nullptr); }
  void connect(Address address, ErrorCode& error) { run(detail::ConnectAction(std::move(address.text), {}), &error); }
  template <class Token>
  auto async_connect(Address address, Token&& token) {
    return async_connect(std::move(address), {}, std::forward<Token>(token));
  }
  template <class Token>
  auto async_connect(Address address, ConnectOptions options, Token&& token) {
    return launch<void(ErrorCode)>(detail::ConnectAction(std::move(address.text), std::move(options)),
                                   std::forward<Token>(token));
  }

  template <class Buffers>
  std::size_t read_some(const Buffers& buffers) {
    return run(detail::ReadAction<Buffers>(buffers), nullptr).transferred;
  }
  template <class Buffers>
  std::size_t read_some(const Buffers& buffers, ErrorCode& error) {
    return run(detail::ReadAction<Buffers>(buffers), &error).transferred;
  }
  template <class Buffers, class Token>
  auto async_read_some(const Buffers& buffers, Token&& token) {
    return launch<void(ErrorCode, std::size_t)>(detail::ReadAction<Buffers>(buffers), std::forward<Token>(token));
  }

  template <class Buffers>
  std::size_t write_some(const Buffers& buffers) {
    return run(detail::WriteAction<Buffers>(buffers), nullptr).transferred;
  }
  template <class Buffers>
  std::size_t write_some(const Buffers& buffers, ErrorCode& error) {
    return run(detail::WriteAction<Buffers>(buffers), &error).transferred;
  }
  template <class Buffers, class Token>
  auto async_write_some(const Buffers& buffers, Token&& token) {
    return launch<void(ErrorCode, std::size_t)>(detail::WriteAction<Buffers>(buffers), std::forward<Token>(token));
  }

  // These send and receive whole messages without copying them. They mix with the calls for bytes: each write is one
  // message, and shutting down the sending side sends an empty message.
  void send_message(Message message) { run(detail::SendAction(std::move(message)), nullptr); }
  void send_message(Message message, ErrorCode& error) { run(detail::SendAction(std::move(message)), &error); }
  template <class Token>
  auto async_send_message(Message message, Token&& token) {
    return launch<void(ErrorCode)>(detail::SendAction(std::move(message)), std::forward<Token>(token));
  }
  Message receive_message() { return run(detail::ReceiveAction(), nullptr).message; }
  Message receive_message(ErrorCode& error) { return run(detail::ReceiveAction(), &error).message; }
  template <class Token>
  auto async_receive_message(Token&& token) {
    return launch<void(ErrorCode, Message)>(detail::ReceiveAction(), std::forward<Token>(token));
  }

  // There is no urgent data, so wait_error fails with operation_not_supported.
  template <class Token>
  auto async_wait(boost::asio::socket_base::wait_type type, Token&& token) {
    return launch<void(ErrorCode)>(make_wait_action(type), std::forward<Token>(token));
  }

  void shutdown(boost::asio::socket_base::shutdown_type what);
  void shutdown(boost::asio::socket_base::shutdown_type what, ErrorCode& error);

  // The number of bytes that can be read without waiting.
  std::size_t available() const;
  // The peer's endpoint on the socket that carried the handshake. The endpoint is empty before the stream has
  // connected, and if the stream connected to a host name.
  endpoint_type remote_endpoint() const;
  ConnectionInfo info() const;
  // After the connection has failed, this gives the cause behind the error code that the operations report.
  Error failure() const;

 private:
  friend class Acceptor;
  friend detail::ConnectAction;

  template <class SomeAction>
  SomeAction run(SomeAction action, ErrorCode* error) {
    perform(action, error);
    return action;
  }
  static detail::WaitAction make_wait_action(boost::asio::socket_base::wait_type type);
  detail::Pipe* pipe() const;
  void adopt(detail::AcceptedPipe accepted);
};

// A replacement for tcp::acceptor.
class Acceptor : public detail::IoObject {
 public:
  using ErrorCode = boost::system::error_code;

  // Both constructors start to listen, and throw boost::system::system_error if they cannot.
  Acceptor(executor_type executor, const Transport& transport, const Stream::Address& address,
           ListenOptions options = {});
  Acceptor(boost::asio::io_context& context, const Transport& transport, const Stream::Address& address,
           ListenOptions options = {})
      : Acceptor(context.get_executor(), transport, address, std::move(options)) {}

  // If you asked for port 0, the endpoint has the port that the system chose.
  Stream::endpoint_type local_endpoint() const;

  Stream accept() { return accept_new(nullptr); }
  Stream accept(ErrorCode& error) { return accept_new(&error); }
  void accept(Stream& peer) { accept_into(peer, nullptr); }
  void accept(Stream& peer, ErrorCode& error) { accept_into(peer, &error); }

  template <class Token>
  auto async_accept(Token&& token) {
    return async_accept(get_executor(), std::forward<Token>(token));
  }
  // The accepted stream uses `executor`.
  template <class Token>
  auto async_accept(const executor_type& executor, Token&& token) {
    return launch<void(ErrorCode, Stream)>(AcceptNew(Stream(executor, transport())), std::forward<Token>(token));
  }
  template <class Token>
  auto async_accept(Stream& peer, Token&& token) {
    return launch<void(ErrorCode)>(AcceptInto(peer), std::forward<Token>(token));
  }

 private:
  struct AcceptNew final : detail::AcceptAction {
    explicit AcceptNew(Stream&& closed) : stream(std::move(closed)) {}
    auto outcome() {
      stream.adopt(std::move(accepted));
      return std::tuple(error, std::move(stream));
    }

    Stream stream;
  };

  struct AcceptInto final : detail::AcceptAction {
    explicit AcceptInto(Stream& closed) : stream(closed) {}
    void begin(IoObject& /*object*/) override {
      if (stream.is_open()) error = boost::asio::error::already_open;
    }
    auto outcome() {
      if (accepted) stream.adopt(std::move(accepted));
      return std::tuple(error);
    }

    Stream& stream;
  };

  Stream accept_new(ErrorCode* error);
  void accept_into(Stream& peer, ErrorCode* error);
};

// A poller that an io_context drives, so that data reaches the context's handlers without passing through another
// thread. The driver does not count as outstanding work, so run() returns when it would have returned without a driver.
//
// The poller's connections are served only while the context runs, or while a blocking call is made on one of the
// context's streams or acceptors. While the poller spins, the context always has a handler ready and poll() does not
// return, so use poll_one() or run_for().
class Driver {
 public:
  // Only the options `poller`, `spin_for` and `yield` are used. Throws Error if the context has a driver already.
  explicit Driver(boost::asio::io_context& context, const PollerGroupOptions& options = {});
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  // Stops the poller. What has been written gets TransportOptions::linger to leave, and the connections then end.
  ~Driver();

  // Pass this handle to a Transport's constructor.
  PollerHandle poller() const;

 private:
  std::shared_ptr<detail::ContextPoller> poller_;
};

}  // namespace cqpoll::asio
