#pragma once

// This header is private, but the members of its classes are public, as members of Stream and Acceptor. They are the
// calls that do not depend on the type of the executor.
#include <boost/asio/ip/tcp.hpp>

#include "cqpoll/detail/asio_operation.h"

namespace cqpoll::detail {

class StreamBase : public IoObject {
 public:
  using endpoint_type = boost::asio::ip::tcp::endpoint;
  using ErrorCode = boost::system::error_code;
  // NOLINTBEGIN(readability-identifier-naming): Asio's names
  using message_flags = boost::asio::socket_base::message_flags;
  using wait_type = boost::asio::socket_base::wait_type;
  static constexpr auto shutdown_receive = boost::asio::socket_base::shutdown_receive;
  static constexpr auto shutdown_send = boost::asio::socket_base::shutdown_send;
  static constexpr auto shutdown_both = boost::asio::socket_base::shutdown_both;
  static constexpr auto wait_read = boost::asio::socket_base::wait_read;
  static constexpr auto wait_write = boost::asio::socket_base::wait_write;
  // NOLINTEND(readability-identifier-naming)

  // An endpoint, or "HOST:PORT". An Acceptor's constructor blocks while it looks up a name.
  struct Address {
    Address(std::string host_and_port) : text(std::move(host_and_port)) {}
    Address(const char* host_and_port) : text(host_and_port) {}
    Address(const endpoint_type& endpoint);

    std::string text;
  };

  void connect(Address address) { run(ConnectAction(std::move(address.text), {}), nullptr); }
  void connect(Address address, ErrorCode& error) { run(ConnectAction(std::move(address.text), {}), &error); }

  template <class Buffers>
  std::size_t read_some(const Buffers& buffers) {
    return receive(buffers);
  }
  template <class Buffers>
  std::size_t read_some(const Buffers& buffers, ErrorCode& error) {
    return receive(buffers, 0, error);
  }
  template <class Buffers>
  std::size_t write_some(const Buffers& buffers) {
    return send(buffers);
  }
  template <class Buffers>
  std::size_t write_some(const Buffers& buffers, ErrorCode& error) {
    return send(buffers, 0, error);
  }

  // Any flag but MSG_NOSIGNAL makes these fail with operation_not_supported.
  template <class Buffers>
  std::size_t receive(const Buffers& buffers, message_flags flags = 0) {
    return run(ReadAction<Buffers>(buffers, flags), nullptr).transferred;
  }
  template <class Buffers>
  std::size_t receive(const Buffers& buffers, message_flags flags, ErrorCode& error) {
    return run(ReadAction<Buffers>(buffers, flags), &error).transferred;
  }
  template <class Buffers>
  std::size_t send(const Buffers& buffers, message_flags flags = 0) {
    return run(WriteAction<Buffers>(buffers, flags), nullptr).transferred;
  }
  template <class Buffers>
  std::size_t send(const Buffers& buffers, message_flags flags, ErrorCode& error) {
    return run(WriteAction<Buffers>(buffers, flags), &error).transferred;
  }

  // These send and receive whole messages without copying them. They mix with the calls for bytes: each write is one
  // message, and shutting down the sending side sends an empty message.
  void send_message(Message message) { run(SendAction(std::move(message)), nullptr); }
  void send_message(Message message, ErrorCode& error) { run(SendAction(std::move(message)), &error); }
  Message receive_message() { return run(ReceiveAction(), nullptr).message; }
  Message receive_message(ErrorCode& error) { return run(ReceiveAction(), &error).message; }

  // There is no urgent data, so wait_error fails with operation_not_supported.
  void wait(wait_type type) { run(make_wait_action(type), nullptr); }
  void wait(wait_type type, ErrorCode& error) { run(make_wait_action(type), &error); }

  void shutdown(boost::asio::socket_base::shutdown_type what);
  void shutdown(boost::asio::socket_base::shutdown_type what, ErrorCode& error);

  // As on Beast's tcp_stream, these set the deadline of the asynchronous operations that start from now on. One that
  // misses its deadline ends with beast::error::timeout, and closes the stream.
  void expires_at(Deadline deadline) noexcept { set_deadline(deadline); }
  void expires_after(Deadline::duration time) noexcept;
  void expires_never() noexcept { set_deadline(Deadline::max()); }

  // The number of bytes that can be read without waiting.
  std::size_t available() const;
  std::size_t available(ErrorCode& error) const;
  // The peer's endpoint on the socket that carried the handshake. The endpoint is empty before the stream has
  // connected, and if the stream connected to a host name.
  endpoint_type remote_endpoint() const;
  endpoint_type remote_endpoint(ErrorCode& error) const;
  ConnectionInfo info() const;
  // After the connection has failed, this gives the cause behind the error code that the operations report.
  Error failure() const;

 protected:
  StreamBase(executor_type executor, const Transport& transport) : IoObject(std::move(executor), transport) {}
  StreamBase(executor_type executor, StreamBase&& other) noexcept : IoObject(std::move(executor), std::move(other)) {}

  static WaitAction make_wait_action(wait_type type);
  // Empty unless the stream is connected or connecting.
  Connection connection() const;

 private:
  friend class AcceptorBase;
  friend ConnectAction;

  template <class SomeAction>
  SomeAction run(SomeAction action, ErrorCode* error) {
    perform(action, error);
    return action;
  }
  Pipe* pipe() const;
  void adopt(AcceptedPipe accepted);
};

class AcceptorBase : public IoObject {
 public:
  using ErrorCode = boost::system::error_code;
  using endpoint_type = StreamBase::endpoint_type;

  // If you asked for port 0, the endpoint has the port that the system chose.
  endpoint_type local_endpoint() const;
  endpoint_type local_endpoint(ErrorCode& error) const;

 protected:
  // If `error` is null, a failure is thrown.
  AcceptorBase(executor_type executor, const Transport& transport, const StreamBase::Address& address,
               ListenOptions options, ErrorCode* error);
  AcceptorBase(executor_type executor, AcceptorBase&& other) noexcept
      : IoObject(std::move(executor), std::move(other)) {}

  template <class Stream>
  struct AcceptNew final : AcceptAction {
    explicit AcceptNew(Stream&& closed) : stream(std::move(closed)) {}
    auto outcome() {
      stream.adopt(std::move(accepted));
      return std::tuple(error, std::move(stream));
    }

    Stream stream;
  };

  struct AcceptInto final : AcceptAction {
    explicit AcceptInto(StreamBase& closed) : stream(closed) {}
    void begin(IoObject& /*object*/) override {
      if (stream.is_open()) error = boost::asio::error::already_open;
    }
    auto outcome() {
      if (accepted) stream.adopt(std::move(accepted));
      return std::tuple(error);
    }

    StreamBase& stream;
  };

  void accept_into(StreamBase& peer, ErrorCode* error);
};

}  // namespace cqpoll::detail
