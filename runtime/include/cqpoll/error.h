#pragma once

#include <memory>
#include <string>
#include <system_error>
#include <type_traits>
#include <utility>

namespace cqpoll {

// The numeric values never change. New codes are only ever added at the end.
enum class Errc {
  stopped = 1,        // the poller is stopping or has stopped
  invalid_option,     // an option, flag or address makes no sense
  cannot_sleep,       // a source with no descriptor was given to a poller that sleeps
  would_deadlock,     // a blocking call was made on the thread that would have to finish it
  no_device,          // no usable device, port or back end
  device_failure,     // the device refused a call or failed a work request
  timed_out,          // the peer, or a callback, did not finish in time
  refused,            // the peer would not take the connection
  protocol_error,     // the peer sent something that the protocol does not allow
  peer_lost,          // the peer died, aborted or became unreachable
  closed,             // the connection is closing or closed
  aborted,            // this side aborted the connection
  message_too_large,  // the message is above the size limit of either side
  would_block,        // the connection's send queue is full
  forked,             // the handle was made by the parent of this process
  cancelled,          // the caller withdrew the operation
  access_denied,      // the exposed memory does not allow this access, or has been revoked
  no_such_method,     // the RPC server does not have the method
  call_failed,        // the RPC's handler reported a failure
  needs_device,       // no device can carry out the read or write, and the CPU may not
  overloaded,         // the RPC server has shed the call without running it, so a retry is safe
  draining,           // the RPC server is leaving and has not run the call, so a retry is safe
  unavailable,        // none of the RPC channel's replicas is up; the call was not sent, so a retry is safe
};

const std::error_category& error_category() noexcept;

inline std::error_code make_error_code(Errc code) noexcept { return {static_cast<int>(code), error_category()}; }

// An error code to act on, and one line of text that names the cause and, where there is one, the remedy. Set-up calls
// throw an Error. Connections report an Error as a value, which converts to false if nothing went wrong.
class Error : public std::system_error {
 public:
  Error() : std::system_error(no_error()) {}
  Error(std::error_code code, std::string line)
      : std::system_error(code), line_(std::make_shared<const std::string>(std::move(line))) {}

  const char* what() const noexcept override { return line_ ? line_->c_str() : "no error"; }
  explicit operator bool() const noexcept { return static_cast<bool>(code()); }

 private:
  // Making a system_error allocates, and copying one does not.
  static const std::system_error& no_error() {
    static const auto* const shared = new std::system_error(std::error_code());
    return *shared;
  }

  std::shared_ptr<const std::string> line_;  // shared, so that copying an Error cannot throw
};

}  // namespace cqpoll

template <>
struct std::is_error_code_enum<cqpoll::Errc> : std::true_type {};
