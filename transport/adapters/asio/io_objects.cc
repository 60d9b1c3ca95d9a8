#include "cqpoll/asio.h"
#include "transport/adapters/asio/error_codes.h"
#include "transport/adapters/asio/pending_operations.h"
#include "transport/adapters/stream/accept_queue.h"

namespace cqpoll::detail {

IoObject::IoObject(IoObject&& other) noexcept
    : executor_(other.executor_),  // NOLINT(performance-move-constructor-init): `other` may be opened again
      transport_(other.transport_),
      pending_(std::move(other.pending_)) {}

IoObject& IoObject::operator=(IoObject&& other) noexcept {
  pending_ = std::move(other.pending_);
  executor_ = other.executor_;
  transport_ = other.transport_;
  return *this;
}

void IoObject::cancel() noexcept {  // NOLINT(bugprone-exception-escape): see PendingOperations
  if (pending_) pending_->cancel(nullptr);
}

void IoObject::cancel(boost::system::error_code& error) noexcept {  // NOLINT(bugprone-exception-escape)
  error = {};
  cancel();
}

// A forked child does not destroy the operations' owner, but they must not keep the child's context running.
void IoObject::close() noexcept {  // NOLINT(bugprone-exception-escape): see PendingOperations
  if (pending_ && monitor() == nullptr) cancel();
  pending_.reset();
}

void IoObject::close(boost::system::error_code& error) noexcept {  // NOLINT(bugprone-exception-escape)
  error = {};
  close();
}

Monitor* IoObject::monitor() const {
  return pending_ && !pending_->monitor().is_inherited() ? &pending_->monitor() : nullptr;
}

boost::system::error_code IoObject::refusal() const {
  if (!pending_) return boost::asio::error::bad_descriptor;
  return monitor() == nullptr ? as_socket_error(Errc::forked) : boost::system::error_code();
}

void IoObject::open(std::shared_ptr<Monitor> monitor) {
  pending_ = make_uninherited<PendingOperations>(std::move(monitor), executor_);
}

void IoObject::perform(Action& action, boost::system::error_code* error) {
  if (PollerHandle::is_any_current()) action.error = make_error_code(Errc::would_deadlock);
  if (!action.error) action.begin(*this);
  if (!action.error) action.error = refusal();
  if (!action.error) pending_->perform(action);
  if (error != nullptr) {
    *error = action.error;
  } else if (action.error) {
    throw boost::system::system_error(action.error);
  }
}

void IoObject::start(AsyncOperation& operation) {
  boost::system::error_code& error = operation.action().error;
  if (!error) error = refusal();
  if (error) {
    PendingOperations::post(OperationPtr(&operation), executor_);
  } else {
    pending_->start(OperationPtr(&operation), executor_);
  }
}

void IoObject::CancellationHandler::operator()(boost::asio::cancellation_type type) const {
  if (type == boost::asio::cancellation_type::none) return;
  if (const auto operations = pending.lock()) operations->cancel(this);
}

}  // namespace cqpoll::detail

namespace cqpoll::asio {

namespace {

using boost::asio::socket_base;

// Parses "HOST:PORT" or "[IPV6]:PORT". Returns an empty endpoint unless the host is numeric.
Stream::endpoint_type endpoint_of(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  if (colon == std::string_view::npos) return {};
  const std::string_view host = address.starts_with('[') ? address.substr(1, colon - 2) : address.substr(0, colon);
  boost::system::error_code is_a_name;
  const auto numeric = boost::asio::ip::make_address(host, is_a_name);
  if (is_a_name) return {};
  return {numeric, static_cast<std::uint16_t>(std::stoul(std::string(address.substr(colon + 1))))};
}

// Calls a getter of the pipe with the pipe's lock. A closed stream has no pipe, and gets a default value.
template <class Read>
auto read_from(detail::Pipe* pipe, Read read) -> std::decay_t<std::invoke_result_t<Read, detail::Pipe&>> {
  if (pipe == nullptr) return {};
  const detail::Monitor::Lock lock = pipe->lock();
  return std::invoke(read, *pipe);
}

}  // namespace

Stream::Address::Address(const endpoint_type& endpoint) : text(endpoint.address().to_string()) {
  if (endpoint.address().is_v6()) text = '[' + text + ']';
  text += ':' + std::to_string(endpoint.port());
}

detail::Pipe* Stream::pipe() const { return static_cast<detail::Pipe*>(monitor()); }

void Stream::adopt(detail::AcceptedPipe accepted) {
  if (!accepted) return;
  open(accepted.get_deleter().pipe);
  static_cast<void>(accepted.release());
}

detail::WaitAction Stream::make_wait_action(socket_base::wait_type type) {
  detail::WaitAction action(type == socket_base::wait_read ? detail::Action::Direction::in
                                                           : detail::Action::Direction::out);
  if (type == socket_base::wait_error) action.error = boost::asio::error::operation_not_supported;
  return action;
}

void Stream::shutdown(socket_base::shutdown_type what) {
  ErrorCode error;
  shutdown(what, error);
  if (error) throw boost::system::system_error(error);
}

void Stream::shutdown(socket_base::shutdown_type what, ErrorCode& error) {
  error = refusal();
  if (error) return;
  detail::Monitor::Lock lock = pipe()->lock();
  if (!pipe()->has_opened()) {
    error = boost::asio::error::not_connected;
    return;
  }
  if (what != shutdown_send) pipe()->shutdown_read();
  if (what != shutdown_receive) pipe()->shutdown_write();
  pipe()->notify_change(std::move(lock));
}

std::size_t Stream::available() const { return read_from(pipe(), &detail::Pipe::available); }
Stream::endpoint_type Stream::remote_endpoint() const {
  return endpoint_of(read_from(pipe(), &detail::Pipe::peer_address));
}
ConnectionInfo Stream::info() const { return read_from(pipe(), &detail::Pipe::info); }
Error Stream::failure() const { return read_from(pipe(), &detail::Pipe::failure); }

Acceptor::Acceptor(executor_type executor, const Transport& transport, const Stream::Address& address,
                   ListenOptions options)
    : IoObject(std::move(executor), transport) {
  try {
    open(detail::AcceptQueue::listen(transport, address.text, std::move(options)));
  } catch (const Error& error) {
    throw boost::system::system_error(detail::as_socket_error(error.code()), error.what());
  }
}

Stream::endpoint_type Acceptor::local_endpoint() const {
  return endpoint_of(monitor() != nullptr ? static_cast<const detail::AcceptQueue*>(monitor())->address() : "");
}

Stream Acceptor::accept_new(ErrorCode* error) {
  Stream peer(get_executor(), transport());
  accept_into(peer, error);
  return peer;
}

void Acceptor::accept_into(Stream& peer, ErrorCode* error) {
  AcceptInto action(peer);
  perform(action, error);
  action.outcome();  // gives the accepted pipe to `peer`
}

}  // namespace cqpoll::asio
