#include "cqpoll/detail/asio_blocking.h"
#include "transport/adapters/asio/error_codes.h"
#include "transport/adapters/stream/accept_queue.h"

namespace cqpoll::detail {

namespace {

using boost::asio::socket_base;

// Parses "HOST:PORT" or "[IPV6]:PORT". Returns an empty endpoint unless the host is numeric.
StreamBase::endpoint_type endpoint_of(std::string_view address) {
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
auto read_from(Pipe* pipe, Read read) -> std::decay_t<std::invoke_result_t<Read, Pipe&>> {
  if (pipe == nullptr) return {};
  const Monitor::Lock lock = pipe->lock();
  return std::invoke(read, *pipe);
}

}  // namespace

StreamBase::Address::Address(const endpoint_type& endpoint) : text(endpoint.address().to_string()) {
  if (endpoint.address().is_v6()) text = '[' + text + ']';
  text += ':' + std::to_string(endpoint.port());
}

Pipe* StreamBase::pipe() const { return static_cast<Pipe*>(monitor()); }

void StreamBase::adopt(AcceptedPipe accepted) {
  if (!accepted) return;
  open(accepted.get_deleter().pipe);
  static_cast<void>(accepted.release());
}

WaitAction StreamBase::make_wait_action(socket_base::wait_type type) {
  WaitAction action(type == socket_base::wait_read ? Action::Direction::in : Action::Direction::out);
  if (type == socket_base::wait_error) action.error = boost::asio::error::operation_not_supported;
  return action;
}

void StreamBase::shutdown(socket_base::shutdown_type what) {
  ErrorCode error;
  shutdown(what, error);
  if (error) throw boost::system::system_error(error);
}

void StreamBase::shutdown(socket_base::shutdown_type what, ErrorCode& error) {
  Pipe* const open_pipe = pipe();  // A deadline may close the stream on another thread at any moment.
  error = open_pipe != nullptr ? ErrorCode() : refusal();
  if (open_pipe == nullptr) return;
  Monitor::Lock lock = open_pipe->lock();
  if (!open_pipe->has_opened()) {
    error = boost::asio::error::not_connected;
    return;
  }
  if (what != shutdown_send) open_pipe->shutdown_read();
  if (what != shutdown_receive) open_pipe->shutdown_write();
  open_pipe->notify_change(std::move(lock));
}

void StreamBase::expires_after(Deadline::duration time) noexcept {
  const Deadline now = Deadline::clock::now();
  set_deadline(time < Deadline::max() - now ? now + time : Deadline::max());
}

std::size_t StreamBase::available() const { return read_from(pipe(), &Pipe::available); }
StreamBase::endpoint_type StreamBase::remote_endpoint() const {
  return endpoint_of(read_from(pipe(), &Pipe::peer_address));
}

std::size_t StreamBase::available(ErrorCode& error) const {
  error = refusal();
  return available();
}

StreamBase::endpoint_type StreamBase::remote_endpoint(ErrorCode& error) const {
  error = refusal();
  if (!error && !read_from(pipe(), &Pipe::has_opened)) error = boost::asio::error::not_connected;
  return remote_endpoint();
}

ConnectionInfo StreamBase::info() const { return read_from(pipe(), &Pipe::info); }
Connection StreamBase::connection() const { return read_from(pipe(), &Pipe::connection); }
Error StreamBase::failure() const { return read_from(pipe(), &Pipe::failure); }

AcceptorBase::AcceptorBase(executor_type executor, const Transport& transport, const StreamBase::Address& address,
                           ListenOptions options, ErrorCode* error)
    : IoObject(std::move(executor), transport) {
  if (error != nullptr) *error = {};
  try {
    open(AcceptQueue::listen(transport, address.text, std::move(options)));
  } catch (const Error& failure) {
    if (error == nullptr) throw boost::system::system_error(as_socket_error(failure.code()), failure.what());
    *error = as_socket_error(failure.code());
  }
}

AcceptorBase::endpoint_type AcceptorBase::local_endpoint() const {
  return endpoint_of(monitor() != nullptr ? static_cast<const AcceptQueue*>(monitor())->address() : "");
}

AcceptorBase::endpoint_type AcceptorBase::local_endpoint(ErrorCode& error) const {
  error = refusal();
  return local_endpoint();
}

void AcceptorBase::accept_into(StreamBase& peer, ErrorCode* error) {
  AcceptInto action(peer);
  perform(action, error);
  action.outcome();  // gives the accepted pipe to `peer`
}

}  // namespace cqpoll::detail
