#pragma once

// Boost.Asio on cqpoll. The rules are those of Asio's own I/O objects: different threads may use different objects at
// once, only one thread at a time may use each object, and no object may outlive its execution context.
#include <concepts>
#include <type_traits>

#include "cqpoll/detail/asio_batch.h"
#include "cqpoll/detail/asio_blocking.h"

namespace cqpoll::asio {
class Acceptor;
class Stream;
template <class Executor>
class BasicAcceptor;
template <class Executor>
class BasicStream;
}  // namespace cqpoll::asio

namespace cqpoll::detail {

class ContextPoller;

template <class Executor>
using StreamFor =
    std::conditional_t<std::same_as<Executor, boost::asio::any_io_executor>, asio::Stream, asio::BasicStream<Executor>>;
template <class Executor>
using AcceptorFor = std::conditional_t<std::same_as<Executor, boost::asio::any_io_executor>, asio::Acceptor,
                                       asio::BasicAcceptor<Executor>>;

// Tells a completion token from an argument that may stand in its place when the token is left out.
template <class Token, class Argument>
concept TokenAndNot = !std::is_convertible_v<Token, Argument>;

}  // namespace cqpoll::detail

namespace cqpoll::asio {

// Connection::read_batch() and write_batch(), with the signature void(error_code). The handler is called only once the
// memory is yours again, also after a cancellation through its slot. A full send queue does not refuse the batch.
template <class Token>
auto async_read_batch(const boost::asio::any_io_executor& executor, const Connection& connection, std::string_view key,
                      const Memory& memory, Batch batch, Token&& token) {
  return detail::BatchAction::launch(executor, {connection, Access::read, key, memory, std::move(batch)},
                                     std::forward<Token>(token));
}
template <class Token>
auto async_write_batch(const boost::asio::any_io_executor& executor, const Connection& connection, std::string_view key,
                       const Memory& memory, Batch batch, Token&& token) {
  return detail::BatchAction::launch(executor, {connection, Access::write, key, memory, std::move(batch)},
                                     std::forward<Token>(token));
}

// A Stream with another type of executor, as rebind_executor gives it. The blocking calls, the deadlines and the
// getters are in detail/asio_blocking.h.
template <class Executor>
class BasicStream : public detail::StreamBase {
  using DefaultToken = boost::asio::default_completion_token_t<Executor>;

 public:
  using executor_type = Executor;
  using lowest_layer_type = detail::StreamFor<Executor>;
  template <class Other>
  struct rebind_executor {  // NOLINT(readability-identifier-naming): Asio's name
    using other = detail::StreamFor<Other>;
  };

  BasicStream(executor_type executor, const Transport& transport) : StreamBase(std::move(executor), transport) {}
  BasicStream(boost::asio::io_context& context, const Transport& transport)
      : BasicStream(context.get_executor(), transport) {}
  template <std::convertible_to<Executor> Other>
  BasicStream(BasicStream<Other>&& other) : StreamBase(Executor(other.get_executor()), std::move(other)) {}

  executor_type get_executor() const noexcept { return executor_as<Executor>(); }
  lowest_layer_type& lowest_layer() noexcept { return static_cast<lowest_layer_type&>(*this); }
  const lowest_layer_type& lowest_layer() const noexcept { return static_cast<const lowest_layer_type&>(*this); }

  template <detail::TokenAndNot<ConnectOptions> Token = DefaultToken>
  auto async_connect(Address address, Token&& token = Token()) {
    return async_connect(std::move(address), ConnectOptions(), std::forward<Token>(token));
  }
  template <class Token = DefaultToken>
  auto async_connect(Address address, ConnectOptions options, Token&& token = Token()) {
    return launch<void(ErrorCode)>(detail::ConnectAction(std::move(address.text), std::move(options)),
                                   std::forward<Token>(token));
  }

  template <class Buffers, class Token = DefaultToken>
  auto async_read_some(const Buffers& buffers, Token&& token = Token()) {
    return async_receive(buffers, 0, std::forward<Token>(token));
  }
  template <class Buffers, detail::TokenAndNot<message_flags> Token = DefaultToken>
  auto async_receive(const Buffers& buffers, Token&& token = Token()) {
    return async_receive(buffers, 0, std::forward<Token>(token));
  }
  template <class Buffers, class Token = DefaultToken>
  auto async_receive(const Buffers& buffers, message_flags flags, Token&& token = Token()) {
    return launch<void(ErrorCode, std::size_t)>(detail::ReadAction<Buffers>(buffers, flags),
                                                std::forward<Token>(token));
  }

  template <class Buffers, class Token = DefaultToken>
  auto async_write_some(const Buffers& buffers, Token&& token = Token()) {
    return async_send(buffers, 0, std::forward<Token>(token));
  }
  template <class Buffers, detail::TokenAndNot<message_flags> Token = DefaultToken>
  auto async_send(const Buffers& buffers, Token&& token = Token()) {
    return async_send(buffers, 0, std::forward<Token>(token));
  }
  template <class Buffers, class Token = DefaultToken>
  auto async_send(const Buffers& buffers, message_flags flags, Token&& token = Token()) {
    return launch<void(ErrorCode, std::size_t)>(detail::WriteAction<Buffers>(buffers, flags),
                                                std::forward<Token>(token));
  }

  template <class Token = DefaultToken>
  auto async_send_message(Message message, Token&& token = Token()) {
    return launch<void(ErrorCode)>(detail::SendAction(std::move(message)), std::forward<Token>(token));
  }
  template <class Token = DefaultToken>
  auto async_receive_message(Token&& token = Token()) {
    return launch<void(ErrorCode, Message)>(detail::ReceiveAction(), std::forward<Token>(token));
  }

  // As the functions above. The stream's cancel(), close() and deadline do not end a batch.
  template <class Token = DefaultToken>
  auto async_read_batch(std::string_view key, const Memory& memory, Batch batch, Token&& token = Token()) {
    return asio::async_read_batch(get_executor(), connection(), key, memory, std::move(batch),
                                  std::forward<Token>(token));
  }
  template <class Token = DefaultToken>
  auto async_write_batch(std::string_view key, const Memory& memory, Batch batch, Token&& token = Token()) {
    return asio::async_write_batch(get_executor(), connection(), key, memory, std::move(batch),
                                   std::forward<Token>(token));
  }

  template <class Token = DefaultToken>
  auto async_wait(wait_type type, Token&& token = Token()) {
    return launch<void(ErrorCode)>(make_wait_action(type), std::forward<Token>(token));
  }
};

// A replacement for tcp::socket, and for Beast's tcp_stream.
class Stream : public BasicStream<boost::asio::any_io_executor> {
 public:
  using BasicStream::BasicStream;
};

// An Acceptor with another type of executor, as rebind_executor gives it. Its streams have that type too.
template <class Executor>
class BasicAcceptor : public detail::AcceptorBase {
  using DefaultToken = boost::asio::default_completion_token_t<Executor>;
  using Address = detail::StreamBase::Address;
  using Peer = detail::StreamFor<Executor>;

 public:
  using executor_type = Executor;
  template <class Other>
  struct rebind_executor {  // NOLINT(readability-identifier-naming): Asio's name
    using other = detail::AcceptorFor<Other>;
  };

  // These start to listen. If they cannot, they throw boost::system::system_error, or set `error` and leave the
  // acceptor closed.
  BasicAcceptor(executor_type executor, const Transport& transport, const Address& address, ListenOptions options = {})
      : AcceptorBase(std::move(executor), transport, address, std::move(options), nullptr) {}
  BasicAcceptor(executor_type executor, const Transport& transport, const Address& address, ListenOptions options,
                ErrorCode& error)
      : AcceptorBase(std::move(executor), transport, address, std::move(options), &error) {}
  BasicAcceptor(boost::asio::io_context& context, const Transport& transport, const Address& address,
                ListenOptions options = {})
      : BasicAcceptor(context.get_executor(), transport, address, std::move(options)) {}
  BasicAcceptor(boost::asio::io_context& context, const Transport& transport, const Address& address,
                ListenOptions options, ErrorCode& error)
      : BasicAcceptor(context.get_executor(), transport, address, std::move(options), error) {}
  template <std::convertible_to<Executor> Other>
  BasicAcceptor(BasicAcceptor<Other>&& other) : AcceptorBase(Executor(other.get_executor()), std::move(other)) {}

  executor_type get_executor() const noexcept { return executor_as<Executor>(); }

  // The accepted stream uses `executor`, if one is given, and otherwise the acceptor's.
  Peer accept() { return accept_new(get_executor(), nullptr); }
  Peer accept(ErrorCode& error) { return accept_new(get_executor(), &error); }
  Peer accept(const executor_type& executor) { return accept_new(executor, nullptr); }
  Peer accept(const executor_type& executor, ErrorCode& error) { return accept_new(executor, &error); }
  void accept(detail::StreamBase& peer) { accept_into(peer, nullptr); }
  void accept(detail::StreamBase& peer, ErrorCode& error) { accept_into(peer, &error); }

  template <detail::TokenAndNot<executor_type> Token = DefaultToken>
  requires detail::TokenAndNot<Token, detail::StreamBase&>
  auto async_accept(Token&& token = Token()) { return async_accept(get_executor(), std::forward<Token>(token)); }
  template <class Token = DefaultToken>
  auto async_accept(const executor_type& executor, Token&& token = Token()) {
    return launch<void(ErrorCode, Peer)>(AcceptNew<Peer>(Peer(executor, transport())), std::forward<Token>(token));
  }
  template <class Token = DefaultToken>
  auto async_accept(detail::StreamBase& peer, Token&& token = Token()) {
    return launch<void(ErrorCode)>(AcceptInto(peer), std::forward<Token>(token));
  }

 private:
  Peer accept_new(const executor_type& executor, ErrorCode* error) {
    Peer peer(executor, transport());
    accept_into(peer, error);
    return peer;
  }
};

// A replacement for tcp::acceptor.
class Acceptor : public BasicAcceptor<boost::asio::any_io_executor> {
 public:
  using BasicAcceptor::BasicAcceptor;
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
