#pragma once

// Boost.Asio on cqpoll. As with Asio's own objects, different ones may be used at once, but one by only one thread at a
// time, and none may outlive its execution context.
#include <boost/asio/ip/tcp.hpp>

#include "cqpoll/detail/asio_operation.h"

namespace cqpoll::detail {
class Drive;
}

namespace cqpoll::asio {

// Stands wherever tcp::socket does.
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

  // "HOST:PORT", for which looking up a name blocks; or an endpoint.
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

  // Whole messages, with no copy. Each write is one, and shutting down the sending side is an empty one.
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
    return launch<void(ErrorCode)>(waiting_for(type), std::forward<Token>(token));
  }

  void shutdown(boost::asio::socket_base::shutdown_type what);
  void shutdown(boost::asio::socket_base::shutdown_type what, ErrorCode& error);

  std::size_t available() const;
  // That of the handshake's socket. Empty before it has connected, or if it was reached by name.
  endpoint_type remote_endpoint() const;
  ConnectionInfo info() const;
  // The cause behind the error code of a connection that has failed.
  Error failure() const;

 private:
  friend class Acceptor;
  friend detail::ConnectAction;

  template <class SomeAction>
  SomeAction run(SomeAction action, ErrorCode* error) {
    perform(action, error);
    return action;
  }
  static detail::WaitAction waiting_for(boost::asio::socket_base::wait_type type);
  detail::Pipe* pipe() const;
  void adopt(detail::AcceptedPipe accepted);
};

// Stands wherever tcp::acceptor does.
class Acceptor : public detail::IoObject {
 public:
  using ErrorCode = boost::system::error_code;

  // Both listen at once, or throw boost::system::system_error.
  Acceptor(executor_type executor, const Transport& transport, const Stream::Address& address,
           ListenOptions options = {});
  Acceptor(boost::asio::io_context& context, const Transport& transport, const Stream::Address& address,
           ListenOptions options = {})
      : Acceptor(context.get_executor(), transport, address, std::move(options)) {}

  // With the port that the system chose, if 0 was asked for.
  Stream::endpoint_type local_endpoint() const;

  Stream accept() { return accept_new(nullptr); }
  Stream accept(ErrorCode& error) { return accept_new(&error); }
  void accept(Stream& peer) { accept_into(peer, nullptr); }
  void accept(Stream& peer, ErrorCode& error) { accept_into(peer, &error); }

  template <class Token>
  auto async_accept(Token&& token) {
    return async_accept(get_executor(), std::forward<Token>(token));
  }
  // The new stream gets `executor`.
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

// A poller that an io_context drives, so that data reaches its handlers with no other thread and no hop. It is no
// outstanding work of its own: run() returns as it would without it. Its connections are served only while the context
// runs, or a blocking call is made on one of that context's streams or acceptors. While it spins it always has a
// handler ready, so use poll_one() or run_for() in place of poll().
class Driver {
 public:
  // Of the options it heeds `poller`, `spin_for` and `yield`. Throws Error if the context has a driver already.
  explicit Driver(boost::asio::io_context& context, const PollerGroupOptions& options = {});
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  // Gives closed streams up to a second to deliver, and then stops the poller, which aborts the rest. Not in a callback
  // of that poller.
  ~Driver();

  // For a Transport.
  PollerHandle poller() const;

 private:
  std::shared_ptr<detail::Drive> drive_;
};

}  // namespace cqpoll::asio
